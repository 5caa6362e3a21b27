// The few AVX-512 intrinsics that the kernels use, in plain C, so that any x86 machine with AVX2
// can run their 16-lane code. It is included before every source file.
#include <immintrin.h>
#include <stdint.h>

#define EMULATE_AVX512
#define EMULATE_BF16
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#define EMULATION static __attribute__((unused, noinline))
#define HALVES(type) union { type whole; __m256 real[2]; __m256i integer[2]; }

#define ON_HALVES(name, expression)                                       \
    EMULATION __m512 name(__m512 x, __m512 y, __m512 z) {                 \
        HALVES(__m512) a = {x}, b = {y}, c = {z};                         \
        for (int i = 0; i < 2; i++) c.real[i] = (__m256)(expression);     \
        return c.whole;                                                   \
    }
ON_HALVES(emulated_fmadd, _mm256_fmadd_ps(a.real[i], b.real[i], c.real[i]))
ON_HALVES(emulated_max, _mm256_max_ps(a.real[i], b.real[i]))
ON_HALVES(emulated_min, _mm256_min_ps(a.real[i], b.real[i]))
ON_HALVES(emulated_low, _mm256_unpacklo_ps(a.real[i], b.real[i]))
ON_HALVES(emulated_high, _mm256_unpackhi_ps(a.real[i], b.real[i]))

typedef uint16_t emulated_halves __attribute__((vector_size(64)));

EMULATION __m512i emulated_lookup(__m512i others, __mmask32 wanted, __m512i indices,
                                  __m512i table) {
    emulated_halves out = (emulated_halves)others;
    for (int i = 0; i < 32; i++)
        if (wanted >> i & 1) out[i] = ((emulated_halves)table)[((emulated_halves)indices)[i] % 32];
    return (__m512i)out;
}

EMULATION __mmask32 emulated_disjoint(__m512i a, __m512i b) {
    __mmask32 out = 0;
    for (int i = 0; i < 32; i++) out |= (__mmask32) !((emulated_halves)(a & b))[i] << i;
    return out;
}

#define WIDENING(name, convert)                                                          \
    EMULATION __m512 name(__m256i x) {                                                   \
        HALVES(__m512) out = {.real = {(__m256)convert(_mm256_castsi256_si128(x)),       \
                                       (__m256)convert(_mm256_extracti128_si256(x, 1))}}; \
        return out.whole;                                                                \
    }
WIDENING(emulated_from_f16, _mm256_cvtph_ps)
WIDENING(emulated_from_u16, _mm256_cvtepu16_epi32)

EMULATION __m256i emulated_to_f16(__m512 x) {
    HALVES(__m512) a = {x};
    return _mm256_set_m128i(_mm256_cvtps_ph(a.real[1], 0), _mm256_cvtps_ph(a.real[0], 0));
}

EMULATION float emulated_reduce(__m512 x, int adds) {
    for (int half = 8; half; half /= 2)
        for (int i = 0; i < half; i++)
            x[i] = adds ? x[i] + x[i + half] : x[i] > x[i + half] ? x[i] : x[i + half];
    return x[0];
}

// Two picks from `a` and two from `b`: of floats within each 128-bit lane, or of those lanes.
EMULATION __m512 emulated_shuffle(__m512 a, __m512 b, int picks, int of_lanes) {
    __m512 out = a;
    for (int lane = 0; lane < 4; lane++)
        for (int i = 0; i < 4; i++) {
            int nth = of_lanes ? lane : i, pick = picks >> 2 * nth & 3;
            out[4 * lane + i] = (nth < 2 ? a : b)[of_lanes ? 4 * pick + i : 4 * lane + pick];
        }
    return out;
}
#pragma GCC pop_options

#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_max_ps(a, b) emulated_max(a, b, a)
#define _mm512_min_ps(a, b) emulated_min(a, b, a)
#define _mm512_unpacklo_ps(a, b) emulated_low(a, b, a)
#define _mm512_unpackhi_ps(a, b) emulated_high(a, b, a)
#define _mm512_permutexvar_epi16(indices, table) emulated_lookup(table, ~0u, indices, table)
#define _mm512_mask_permutexvar_epi16 emulated_lookup
#define _mm512_testn_epi16_mask emulated_disjoint
#define _mm512_cvtph_ps emulated_from_f16
#define _mm512_cvtepu16_epi32 emulated_from_u16
#define _mm512_cvtps_ph(x, rounding) emulated_to_f16(x)
#define _mm512_reduce_add_ps(x) emulated_reduce(x, 1)
#define _mm512_reduce_max_ps(x) emulated_reduce(x, 0)
#define _mm512_shuffle_ps(a, b, picks) emulated_shuffle(a, b, picks, 0)
#define _mm512_shuffle_f32x4(a, b, picks) emulated_shuffle(a, b, picks, 1)
