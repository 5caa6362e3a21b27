// The machine's limits, for the instruction set that it is compiled for with -march=native.
// Prints the best read bandwidth in GB/s, the peak of multiplication in GFLOP/s, and that of
// 8-bit integers in GOP/s.
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512F__
typedef __m512 vec;
#else
typedef __m256 vec;
#endif
enum { BYTES = 1 << 29, CHAINS = 12, ROUNDS = 20000000, TRIES = 5 };
static volatile float sink;

static inline __attribute__((always_inline)) double read_rate(const vec *memory, int streams) {
    double start = omp_get_wtime();
#pragma omp parallel
    {
        long length = BYTES / sizeof(vec) / omp_get_num_threads() / streams - 40;
        const vec *own = memory + omp_get_thread_num() * streams * length;
        vec sums[4] = {0};
        for (long i = 0; i < length - 4; i += 4)
            for (int s = 0; s < streams; s++)
                _Pragma("GCC unroll 4") for (int j = 0; j < 4; j++)
                    sums[j] += own[s * length + i + j];
        sink = (sums[0] + sums[1] + sums[2] + sums[3])[0];
    }
    return BYTES / (omp_get_wtime() - start) / 1e9;
}

static double multiply_rate(void) {
    double start = omp_get_wtime(), flops = 0;
#pragma omp parallel reduction(+ : flops)
    {
        vec sums[CHAINS], factor = (vec){0} + sink * 0;
        _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) sums[c] = factor + (float)c;
        for (long i = 0; i < ROUNDS; i++)
            _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++)
#ifdef __AVX512BF16__
                sums[c] = _mm512_dpbf16_ps(sums[c], (__m512bh)factor, (__m512bh)factor);
        flops = 4;
#else
                sums[c] = sums[c] * factor + factor;
        flops = 2;
#endif
        flops *= (double)ROUNDS * CHAINS * sizeof(vec) / sizeof(float);
        _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) sink = sums[c][0];
    }
    return flops / (omp_get_wtime() - start) / 1e9;
}

// Adds the products of unsigned and signed bytes to 32-bit sums, four to each.
#if defined(__AVX512VNNI__)
typedef __m512i ints;
#define ADD_PRODUCTS(sums, a, b) _mm512_dpbusd_epi32(sums, a, b)
#elif defined(__AVX512BW__)
typedef __m512i ints;
#define ADD_PRODUCTS(sums, a, b) \
    _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1)))
#else
typedef __m256i ints;
#define ADD_PRODUCTS(sums, a, b) \
    _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1)))
#endif

static double int8_rate(void) {
    double start = omp_get_wtime(), operations = 0;
#pragma omp parallel reduction(+ : operations)
    {
        // In 64-bit lanes, as `ints` has, GCC would copy each sum twice a round.
        int __attribute__((vector_size(sizeof(ints)))) sums[CHAINS], factor = {(int)sink};
        _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) sums[c] = factor + c;
        for (long i = 0; i < ROUNDS; i++)
            _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) {
                __asm__ volatile("" : "+v"(factor)); // or one product would serve every sum
                sums[c] = (typeof(factor))ADD_PRODUCTS((ints)sums[c], (ints)factor, (ints)factor);
            }
        operations = 2.0 * ROUNDS * CHAINS * sizeof(ints);
        _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) sink = sums[c][0] & 1;
    }
    return operations / (omp_get_wtime() - start) / 1e9;
}

static double larger(double a, double b) { return a > b ? a : b; }

int main(void) {
    vec *memory = aligned_alloc(2 << 20, BYTES);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 0x3c, BYTES);
    double bandwidth = 0, float_peak = 0, int8_peak = 0;
    for (int i = 0; i < TRIES; i++) {
        bandwidth = larger(bandwidth, larger(read_rate(memory, 1), read_rate(memory, 2)));
        bandwidth = larger(bandwidth, larger(read_rate(memory, 4), read_rate(memory, 8)));
        float_peak = larger(float_peak, multiply_rate());
        int8_peak = larger(int8_peak, int8_rate());
    }
    return printf("%f %f %f\n", bandwidth, float_peak, int8_peak) < 0;
}
