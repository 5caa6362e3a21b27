// Every op, compiled for the instruction set that the including file describes.
//
// Batch invariance: a result's arithmetic never depends on how work is tiled or shared out. Sums
// run in input order or key order, and the build's -ffp-contract=off keeps the compiler from fusing
// one copy of a loop differently from another.
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "abi.h"
#include "placement.h"
#include "pool.h"
#include "ranks.h"

#if defined(EMULATE_AVX512) && LANES == 16  // for the tests, on a machine without it
#undef TARGET
#define TARGET "avx2,fma,f16c"
#endif
#ifdef TARGET
#include <immintrin.h>
#define PRAGMA_TEXT(text) _Pragma(#text)
#define PRAGMA(text) PRAGMA_TEXT(text)
#ifdef __clang__
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#else
PRAGMA(GCC target(TARGET))
#endif
#endif

#include "all_reduce.h"
#include "attend.h"
#include "delta_net.h"
#include "elementwise.h"
#include "experts.h"
#include "linear.h"
#include "lora.h"
#include "norm.h"
#include "norm_across_ranks.h"
#include "rope.h"
#include "route.h"
#include "sampling.h"
#include "select.h"
#include "weights.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

const Op TIER[OPS] = {
    [PACK] = pack,
    [EMBED] = embed,
    [LINEAR] = linear,
    [HEAD_LINEAR] = head_linear,
    [NORM] = norm,
    [ROUTE] = route,
    [EXPERTS] = experts,
    [ROTATE_AND_CACHE] = rotate_and_cache,
    [ATTEND] = attend,
    [SELECT] = select_keys,
    [LOG_SOFTMAX] = log_softmax,
    [SAMPLE] = sample,
    [COPY] = copy_or_add,
    [SCALE_BY_POSITION] = scale_by_position,
    [JOIN_RANKS] = join_ranks,
    [ALL_REDUCE] = all_reduce,
    [ALL_GATHER] = all_gather,
    [NORM_ACROSS_RANKS] = norm_across_ranks,
    [PIN_THREADS] = pin_threads,
    [PLACE_MEMORY] = place_memory,
    [DELTA_NET] = delta_net,
    [SIGMOID_GATE] = sigmoid_gate,
    [MULTI_AXIS_ROPE] = multi_axis_rope,
    [LORA] = lora,
};
