// The library's entry points: choosing an instruction set, and running calls on it.
#include <string.h>

#include "abi.h"
#include "pool.h"
#include "step.h"

extern const Op avx512_bf16_ops[], avx512_ops[], avx2_ops[], portable_ops[];

const Op *atom_tier(const char *isa) {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    int avx2 = HAS("avx2") && HAS("fma");
    int avx512 = avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
#ifdef EMULATE_AVX512
    avx512 = avx2;
#endif
#ifdef EMULATE_BF16
    int bf16 = avx512;
#else
    int bf16 = avx512 && HAS("avx512bf16");
#endif
    if (!strcmp(isa, "avx512_bf16")) return bf16 ? avx512_bf16_ops : NULL;
    if (!strcmp(isa, "avx512")) return avx512 ? avx512_ops : NULL;
    if (!strcmp(isa, "avx2")) return avx2 ? avx2_ops : NULL;
#endif
    return strcmp(isa, "portable") ? NULL : portable_ops;
}

i64 atom_size_of(i64 op) {
    static const i64 sizes[OPS + 1] = {
        [PACK] = sizeof(Pack),
        [EMBED] = sizeof(Embed),
        [LINEAR] = sizeof(Linear),
        [HEAD_LINEAR] = sizeof(HeadLinear),
        [NORM] = sizeof(Norm),
        [ROUTE] = sizeof(Route),
        [EXPERTS] = sizeof(Experts),
        [ROTATE_AND_CACHE] = sizeof(RotateAndCache),
        [ATTEND] = sizeof(Attend),
        [SELECT] = sizeof(Select),
        [LOG_SOFTMAX] = sizeof(LogSoftmax),
        [SAMPLE] = sizeof(Sample),
        [COPY] = sizeof(Copy),
        [SCALE_BY_POSITION] = sizeof(ScaleByPosition),
        [JOIN_RANKS] = sizeof(Ranks),
        [ALL_REDUCE] = sizeof(AllReduce),
        [ALL_GATHER] = sizeof(AllGather),
        [NORM_ACROSS_RANKS] = sizeof(NormAcrossRanks),
        [PIN_THREADS] = sizeof(PinThreads),
        [PLACE_MEMORY] = sizeof(PlaceMemory),
        [DELTA_NET] = sizeof(DeltaNet),
        [SIGMOID_GATE] = sizeof(SigmoidGate),
        [MULTI_AXIS_ROPE] = sizeof(MultiAxisRope),
        [LORA] = sizeof(Lora),
        [OPS] = sizeof(Step),
    };
    return 0 <= op && op <= OPS ? sizes[op] : 0;
}

static void expect_next_weights(const Call *call, const Call *end) {
    while (call < end && call->op != LINEAR) call++;
    if (call == end) return;
    const Linear *next = call->arguments;
    pool_expect(next->weights.panels, next->weights.bytes);
}

Error atom_run(const Op *tier, i64 threads, const Call *calls, i64 count) {
    Error error = pool_enter(threads);
    forget_checked_steps();
    for (i64 i = 0; i < count && !error; i++) {
        if (calls[i].op == LINEAR) expect_next_weights(calls + i + 1, calls + count);
        error = tier[calls[i].op](calls[i].arguments);
    }
    pool_leave();
    return error;
}
