// Loading and storing the three dtypes as fp32 vectors. Narrowing rounds to nearest even.
#pragma once
#include "vec.h"

typedef uint16_t halves __attribute__((vector_size(LANES * 2)));

#if LANES == 16
INLINE words extend(halves h) { return (words)_mm512_cvtepu16_epi32((__m256i)h); }
INLINE vec from_f16(halves h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE halves to_f16(vec v) { return (halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif LANES == 8
INLINE words extend(halves h) { return (words)_mm256_cvtepu16_epi32((__m128i)h); }
INLINE vec from_f16(halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE halves to_f16(vec v) { return (halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
INLINE words extend(halves h) { return vmovl_u16(h); }
INLINE vec from_f16(halves h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE halves to_f16(vec v) { return (halves)vcvt_f16_f32(v); }
#else
INLINE words extend(halves h) { return __builtin_convertvector(h, words); }

INLINE vec from_f16(halves h) {
    words bits = extend(h);
    vec size = (vec)((bits & 0x7fff) << 13) * 0x1p112f;  // the product corrects the exponent's bias
    words special = (words)(size >= 0x1p16f) & 0x7f800000;
    return (vec)((words)size | special | (bits & 0x8000) << 16);
}

INLINE halves to_f16(vec v) {
    words sign = (words)v >> 16 & 0x8000;
    vec size = smaller(splat(0x1p16f), (vec)((words)v & 0x7fffffff));
    // Adding 2^13 times its power of two rounds it to the ten bits that fp16 keeps.
    vec rounder = larger(splat(0x1p-14f), (vec)((words)size & 0x7f800000)) * 0x1p13f;
    words bits = (words)((size + rounder - rounder) * 0x1p-112f) >> 13;
    bits = (words)choose(v != v, (vec)((words){0} + 0x7e00), (vec)bits);
    return __builtin_convertvector(bits | sign, halves);
}
#endif

// Each word must fit in 16 bits.
INLINE halves shorten(words w) {
#if LANES == 8
    __m128i low = _mm256_castsi256_si128((__m256i)w);
    return (halves)_mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)w, 1));
#else
    return __builtin_convertvector(w, halves);
#endif
}

INLINE halves to_bf16(vec v) {
    words rounded = (words)v + 0x7fff + ((words)v >> 16 & 1);
    return shorten((words)choose(v != v, splat(NAN), (vec)rounded) >> 16);
}

INLINE halves load_halves(const void *from) {
    halves h;
    memcpy(&h, from, sizeof h);
    return h;
}

INLINE vec widen(i64 dtype, const void *from) {
    if (dtype == F32) return load(from);
    return dtype == BF16 ? (vec)(extend(load_halves(from)) << 16) : from_f16(load_halves(from));
}

INLINE void narrow(i64 dtype, void *to, vec v) {
    if (dtype == F32) return store(to, v);
    halves h = dtype == BF16 ? to_bf16(v) : to_f16(v);
    memcpy(to, &h, sizeof h);
}

// The first `count` bytes, then zeros.
static __attribute__((noinline)) vec load_start(const void *from, i64 count) {
    vec v = {0};
    if (count > 0) memcpy(&v, from, count);
    return v;
}

// Elements from `i` on of an array that has `count`, with zeros past its end.
INLINE vec get(i64 dtype, const void *array, i64 i, i64 count) {
    const char *from = (const char *)array + i * size_of(dtype);
    if (__builtin_expect(i + LANES <= count, 1)) return widen(dtype, from);
    vec tail = load_start(from, (count - i) * size_of(dtype));
    return widen(dtype, &tail);
}

INLINE void put(i64 dtype, void *array, i64 i, i64 count, vec v) {
    char *to = (char *)array + i * size_of(dtype);
    if (__builtin_expect(i + LANES <= count, 1)) return narrow(dtype, to, v);
    vec tail;
    narrow(dtype, &tail, v);
    if (i < count) memcpy(to, &tail, (count - i) * size_of(dtype));
}

// The bytes from `offset` on of an array that has `count`, unconverted, with zeros past its end.
INLINE vec get_bytes(const char *array, i64 offset, i64 count) {
    if (__builtin_expect(offset + (i64)sizeof(vec) <= count, 1)) return load(array + offset);
    return load_start(array + offset, count - offset);
}
