// The machine's limits, for the instruction set that it is compiled for with -march=native.
// Prints the best read bandwidth in GB/s, and the peak of multiplication in GFLOP/s.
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

int main(void) {
    vec *memory = aligned_alloc(2 << 20, BYTES);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 0x3c, BYTES);
    double best[2] = {0};
    for (int i = 0; i < TRIES; i++) {
        double rates[] = {read_rate(memory, 1), read_rate(memory, 2), read_rate(memory, 4),
                          read_rate(memory, 8), multiply_rate()};
        for (int r = 0; r < 5; r++)
            if (rates[r] > best[r == 4]) best[r == 4] = rates[r];
    }
    return printf("%f %f\n", best[0], best[1]) < 0;
}
