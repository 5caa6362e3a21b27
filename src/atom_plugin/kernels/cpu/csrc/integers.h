// Products of small integers. Each word holds two int16 or four bytes, and its products are added.
#pragma once
#include "vec.h"

// It gives the same integers in one instruction, so it needs no tier of its own.
INLINE bool has_vnni(void) {
#if LANES == 16 && !defined(EMULATE_BF16)
    return HAS_BF16_DOT || __builtin_cpu_supports("avx512vnni");
#elif LANES == 16 && !defined(EMULATE_AVX512)
    return __builtin_cpu_supports("avx512vnni");
#else
    return false;
#endif
}

// Adds both products of each word's int16 numbers to the int32 in `sum`.
INLINE vec int16_dot(const bool vnni, vec a, vec b, vec sum) {
    (void)vnni;
#if LANES == 16
#ifndef EMULATE_AVX512
    if (vnni) {
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    return (vec)((words)sum + (words)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif LANES == 8
    // Left to itself, gcc does all of a tile's products first, and runs out of registers.
    __asm__("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(sum), "=x"(b) : "x"(a), "x"(b));
    return sum;
#else
    mask low_a = (mask)((words)a << 16) >> 16, low_b = (mask)((words)b << 16) >> 16;
    return (vec)((words)sum + (words)(low_a * low_b + ((mask)a >> 16) * ((mask)b >> 16)));
#endif
}

// Unsigned bytes times signed ones. With VNNI each word's four products are added to the int32 in
// `sum`. Without, each half's two are added to an int16, so they must be small.
INLINE vec byte_dot(const bool vnni, vec codes, vec x, vec sum) {
    (void)vnni;
#if LANES == 16
#ifndef EMULATE_AVX512
    if (vnni) {
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
        return sum;
    }
#endif
    return (vec)((half_words)sum + (half_words)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x));
#elif LANES == 8
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=x"(x) : "x"(codes), "x"(x));
    return sum;
#else
    typedef int16_t signed_halves __attribute__((vector_size(LANES * 4)));
    half_words low = (half_words)((signed_halves)((half_words)x << 8) >> 8);
    half_words high = (half_words)((signed_halves)x >> 8), both = (half_words)codes;
    return (vec)((half_words)sum + (both & 0xff) * low + (both >> 8) * high);
#endif
}

// Adds each word's two int16 numbers to the int32 in `sum`.
INLINE vec add_halves(vec halves, vec sum) {
    return int16_dot(false, halves, (vec)((half_words){0} + 1), sum);
}
