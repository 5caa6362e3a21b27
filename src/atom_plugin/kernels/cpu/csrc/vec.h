// Vectors of LANES floats. Only this, convert.h, codes.h and integers.h know an ISA.
#pragma once
#include "common.h"

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef uint32_t words __attribute__((vector_size(LANES * 4)));
typedef uint16_t half_words __attribute__((vector_size(LANES * 4)));
typedef int32_t mask __attribute__((vector_size(LANES * 4)));

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(void *to, vec v) { memcpy(to, &v, sizeof v); }
INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec choose(mask condition, vec yes, vec no) {
    return (vec)((condition & (mask)yes) | (~condition & (mask)no));
}

// True in the first `count` lanes.
INLINE mask first_lanes(i64 count) {
    static const float lane[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(lane) < (float)count;
}

#if LANES == 16

INLINE vec madd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE float sum_of(vec v) { return _mm512_reduce_add_ps(v); }
INLINE float max_of(vec v) { return _mm512_reduce_max_ps(v); }

#else

#if LANES == 8
INLINE vec madd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
#else
#ifdef __aarch64__
#include <arm_neon.h>
INLINE vec madd(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
#else
INLINE vec madd(vec a, vec b, vec c) { return a * b + c; }
#endif
// As on x86, these give `b` when either is NaN.
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }
#endif

INLINE float sum_of(vec v) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) v[i] += v[i + half];
    return v[0];
}

INLINE float max_of(vec v) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) v[i] = v[i + half] > v[i] ? v[i + half] : v[i];
    return v[0];
}

#endif

// Each word of `a` and `b` is two bf16 numbers. Adds both products to `sum`.
INLINE vec bf16_dot(vec a, vec b, vec sum) {
#if HAS_BF16_DOT && !defined(EMULATE_BF16)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum = madd((vec)((words)a & 0xffff0000), (vec)((words)b & 0xffff0000), sum);
    return madd((vec)((words)a << 16), (vec)((words)b << 16), sum);
#endif
}

// Within two ulps. NaN stays NaN, and results near the slow denormal range are zero.
INLINE vec exponential(vec x) {
    const float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vec clamped = smaller(splat(88), larger(splat(-80), x));
    vec shifted = madd(clamped, splat(0x1.715476p0f), splat(ROUNDER));
    vec n = shifted - ROUNDER;
    vec r = madd(n, splat(-0x1.7f7d1cp-20f), madd(n, splat(-0x1.62e4p-1f), clamped));
    static const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    vec series = splat(1 / 5040.f);
    UNROLL for (int i = 0; i < 7; i++) series = madd(series, r, splat(taylor[i]));
    vec two_to_n = (vec)(((words)shifted + 127) << 23);
    return (vec)(~(x < -80.f) & (mask)(series * two_to_n));
}

// cap * tanh(x / cap). Near zero the exponential would cancel, so a series takes over.
INLINE vec soft_cap(vec x, float cap) {
    const vec z = x * (1 / cap), squared = z * z;
    static const float taylor[] = {-17 / 315.f, 2 / 15.f, -1 / 3.f, 1};
    vec series = splat(62 / 2835.f);
    UNROLL for (int i = 0; i < 4; i++) series = madd(series, squared, splat(taylor[i]));
    return choose(squared < 0.09f, x * series, cap - 2 * cap / (1 + exponential(2 * z)));
}

// 2^(x * rate), for products of at most 0: a cheaper `exponential`, within three ulps.
INLINE vec decay(vec x, vec rate) {
    const float ROUNDER = 0x1.8p23f + 127;  // and this one adds the exponent's bias
    vec shifted = madd(x, rate, splat(ROUNDER));
    vec r = madd(x, rate, ROUNDER - shifted);
    static const float minimax[] = {0x1.5bba14p-10f, 0x1.3cea88p-7f, 0x1.c6b752p-5f,
                                    0x1.ebf9bcp-3f,  0x1.62e42ap-1f, 1};
    vec series = splat(minimax[0]);
    UNROLL for (int i = 1; i < 6; i++) series = madd(series, r, splat(minimax[i]));
    return (vec)(~(shifted < ROUNDER - 115) & (mask)(series * (vec)((words)shifted << 23)));
}

// Transposes a square of LANES vectors, as 32-bit words.
INLINE void transpose(vec rows[LANES]) {
#if LANES == 4
    for (int i = 0; i < LANES; i++)
        for (int j = 0; j < i; j++) {
            uint32_t above = ((words)rows[j])[i];
            words lower = (words)rows[i], upper = (words)rows[j];
            upper[i] = lower[j], lower[j] = above;
            rows[i] = (vec)lower, rows[j] = (vec)upper;
        }
#else
#if LANES == 16
#define X86(name) _mm512_##name
#else
#define X86(name) _mm256_##name
#endif
    vec t[LANES];
    // First each 4 x 4 square within the 128-bit lanes, then the lanes themselves.
    UNROLL for (int i = 0; i < LANES; i += 4) {
        vec a = X86(unpacklo_ps)(rows[i], rows[i + 1]);
        vec b = X86(unpacklo_ps)(rows[i + 2], rows[i + 3]);
        vec c = X86(unpackhi_ps)(rows[i], rows[i + 1]);
        vec d = X86(unpackhi_ps)(rows[i + 2], rows[i + 3]);
        t[i] = X86(shuffle_ps)(a, b, 0x44), t[i + 1] = X86(shuffle_ps)(a, b, 0xee);
        t[i + 2] = X86(shuffle_ps)(c, d, 0x44), t[i + 3] = X86(shuffle_ps)(c, d, 0xee);
    }
    UNROLL for (int i = 0; i < 4; i++) {
#if LANES == 16
        vec a = X86(shuffle_f32x4)(t[i], t[i + 4], 0x88);
        vec b = X86(shuffle_f32x4)(t[i + 8], t[i + 12], 0x88);
        vec c = X86(shuffle_f32x4)(t[i], t[i + 4], 0xdd);
        vec d = X86(shuffle_f32x4)(t[i + 8], t[i + 12], 0xdd);
        rows[i] = X86(shuffle_f32x4)(a, b, 0x88), rows[i + 8] = X86(shuffle_f32x4)(a, b, 0xdd);
        rows[i + 4] = X86(shuffle_f32x4)(c, d, 0x88), rows[i + 12] = X86(shuffle_f32x4)(c, d, 0xdd);
#else
        rows[i] = X86(permute2f128_ps)(t[i], t[i + 4], 0x20);
        rows[i + 4] = X86(permute2f128_ps)(t[i], t[i + 4], 0x31);
#endif
    }
#endif
}
