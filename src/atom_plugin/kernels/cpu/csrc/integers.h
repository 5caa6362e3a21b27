// Products of small integers, a 32-bit word at a time.
//
// int16_dot adds the products of each word's two int16 numbers to an int32.
// byte_dot multiplies unsigned bytes by signed ones. With VNNI it adds each word's four products to
// an int32. Without, it adds each half's two to an int16, so they must be small.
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

// In assembly, since gcc would do all of a tile's products first, and run out of registers.
#if LANES > 4 && !(LANES == 16 && defined(EMULATE_AVX512))

INLINE vec int16_dot(const bool vnni, vec a, vec b, vec sum) {
    if (LANES == 16 && vnni) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else __asm__("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+v"(sum), "=v"(b) : "v"(a), "v"(b));
    return sum;
}

INLINE vec byte_dot(const bool vnni, vec a, vec b, vec sum) {
    if (LANES == 16 && vnni) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=v"(b) : "v"(a), "v"(b));
    return sum;
}

#else

INLINE vec int16_dot(const bool vnni, vec a, vec b, vec sum) {
    (void)vnni;
    const mask low_a = (mask)((words)a << 16) >> 16, low_b = (mask)((words)b << 16) >> 16;
    return (vec)((words)sum + (words)(low_a * low_b + ((mask)a >> 16) * ((mask)b >> 16)));
}

INLINE vec byte_dot(const bool vnni, vec a, vec b, vec sum) {
    (void)vnni;
    typedef int16_t signed_halves __attribute__((vector_size(LANES * 4)));
    const half_words low_b = (half_words)((signed_halves)((half_words)b << 8) >> 8);
    const half_words high_b = (half_words)((signed_halves)b >> 8);
    return (vec)((half_words)sum + ((half_words)a & 0xff) * low_b + ((half_words)a >> 8) * high_b);
}

#endif

// Adds each word's two int16 numbers to the int32 in `sum`.
INLINE vec add_halves(vec halves, vec sum) {
    return int16_dot(false, halves, (vec)((half_words){0} + 1), sum);
}
