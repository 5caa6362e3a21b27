// The quantised elements: reading their codes in registers, and rounding to them.
#pragma once
#include "convert.h"

typedef int16_t shorts __attribute__((vector_size(LANES * 2)));
typedef int8_t bytes __attribute__((vector_size(LANES)));

#if LANES == 16
INLINE shorts load_bytes(const void *from) {
    return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}
INLINE vec load_byte_pairs(const void *from) {
    return (vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
}
INLINE mask pair_products(vec a, vec b) { return (mask)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#elif LANES == 8
INLINE shorts load_bytes(const void *from) {
    return (shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
}
INLINE vec load_byte_pairs(const void *from) {
    return (vec)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}
INLINE mask pair_products(vec a, vec b) { return (mask)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#else
INLINE shorts load_bytes(const void *from) {
    bytes narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, shorts);
}
INLINE vec load_byte_pairs(const void *from) {
    shorts both[2] = {load_bytes(from), load_bytes((const char *)from + LANES)};
    return load(both);
}
INLINE mask pair_products(vec a, vec b) {
    mask low_a = (mask)((words)a << 16) >> 16, low_b = (mask)((words)b << 16) >> 16;
    return low_a * low_b + ((mask)a >> 16) * ((mask)b >> 16);
}
#endif

// It gives the same integers in one instruction, so it needs no tier of its own.
INLINE bool has_vnni(void) {
#if LANES == 16
    return __builtin_cpu_supports("avx512vnni");
#else
    return false;
#endif
}

// Each word of `a` and `b` is two int16 numbers. Adds both products to the int32 in `sum`.
INLINE vec int16_dot(const bool vnni, vec a, vec b, vec sum) {
#if LANES == 16 && !defined(EMULATE_AVX512)
    if (vnni) {
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#elif LANES == 8
    // Left to itself, gcc does all of a tile's products first, and runs out of registers.
    __asm__("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(sum), "=x"(b) : "x"(a), "x"(b));
    return sum;
#endif
    (void)vnni;
    return (vec)((mask)sum + pair_products(a, b));
}

// A small float's bits, moved into an fp16's, are its value divided by this. Subnormals too.
INLINE float decoding_gain(i64 element) { return element == FP8 ? 0x1p8f : 0x1p14f; }

// It reads NaN as 480.
INLINE vec decode_fp8(shorts codes) { return from_f16((halves)codes << 7 & 0xbf80); }

INLINE vec decode_fp4(shorts codes, bool high) {
    shorts moved = high ? (shorts)((halves)codes << 5) : (shorts)((halves)codes << 12) >> 3;
    return from_f16((halves)moved & 0x8e00);
}

INLINE vec decode_e8m0(shorts codes) {
    words exponent = extend((halves)codes & 0xff);
    return (vec)(exponent << 23 | ((words)((exponent == 0) | (exponent == 255)) & 1 << 22));
}

typedef struct {
    float lowest, highest, normal, step;
} Grid;

INLINE Grid grid_of(i64 element) {
    if (element == FP8) return (Grid){-448, 448, 0x1p-6f, 0x1p-3f};
    return element == FP4 ? (Grid){-6, 6, 1, 0.5f} : (Grid){-128, 127, 128, 0x1p-7f};
}

// The power of two at or below |v|, once `carry` has been added to its bits.
INLINE vec exponent_of(vec v, uint32_t carry) { return (vec)(((words)v + carry) & 0x7f800000); }
INLINE vec magnitude(vec v) { return (vec)((words)v & 0x7fffffff); }

// Saturating, with ties to even. NaN stays NaN.
INLINE vec nearest(Grid grid, vec v) {
    v = smaller(splat(grid.highest), larger(splat(grid.lowest), v));
    vec rounder = larger(splat(grid.normal), exponent_of(v, 0)) * (grid.step * 0x1.8p23f);
    return (vec)((words)(v + rounder - rounder) | ((words)v & 0x80000000));
}

static void encode_fp8_row(char *to, i64 dtype, const char *from, i64 count, float scale) {
    for (i64 i = 0; i < count; i += LANES) {
        vec v = nearest(grid_of(FP8), get(dtype, from, i, count) / scale);
        halves h = to_f16(choose(v != v, splat(480), v) / decoding_gain(FP8));
        bytes codes = __builtin_convertvector((h >> 8 & 0x80) | (h >> 7 & 0x7f), bytes);
        memcpy(to + i, &codes, min(LANES, count - i));
    }
}

// Every dtype holds every code exactly.
INLINE void decode_fp8_row(const int dtype, char *to, const char *from, i64 count) {
    for (i64 i = 0; i < count; i += LANES) {
        vec tail, v;
        if (i + LANES > count) tail = load_start(from + i, count - i);
        v = decode_fp8(load_bytes(i + LANES > count ? (char *)&tail : from + i));
        v *= decoding_gain(FP8);
        put(dtype, to, i, count, choose(magnitude(v) == 480, splat(NAN), v));
    }
}
