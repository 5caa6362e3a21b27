// The quantised elements: reading their codes in registers, and rounding to them.
#pragma once
#include "convert.h"

typedef int16_t shorts __attribute__((vector_size(LANES * 2)));
typedef int8_t bytes __attribute__((vector_size(LANES)));

INLINE shorts load_bytes(const void *from) {
#if LANES == 16
    return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#elif LANES == 8
    return (shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
#else
    bytes narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, shorts);
#endif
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

#if HAS_BF16_DOT
// These read a code from the low bits of each half word, whatever lies above it.
INLINE vec fp4_as_bf16(half_words codes) {
#define FP4_VALUES                                                \
    0x0000, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0, \
    0x8000, 0xbf00, 0xbf80, 0xbfc0, 0xc000, 0xc040, 0xc080, 0xc0c0
    const half_words values = {FP4_VALUES, FP4_VALUES};  // The lookup takes five bits.
#undef FP4_VALUES
    return (vec)_mm512_permutexvar_epi16((__m512i)codes, (__m512i)values);
}

// The dot instruction reads subnormals as zero, so moving the bits is not enough.
INLINE vec fp8_as_bf16(half_words codes) {
    const half_words subnormals = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
    const half_words normal = (codes << 4 & 0x07f0) + ((127 - 7) << 7);
    const __mmask32 is_subnormal =
        _mm512_testn_epi16_mask((__m512i)codes, (__m512i)((half_words){0} + 0x78));
    const half_words size = (half_words)_mm512_mask_permutexvar_epi16(
        (__m512i)normal, is_subnormal, (__m512i)codes, (__m512i)subnormals);
    return (vec)(size | (codes << 8 & 0x8000));
}
#endif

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
