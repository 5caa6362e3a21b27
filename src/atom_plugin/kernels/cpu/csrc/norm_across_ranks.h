// RMS norms of q and of k, whose features are divided among the ranks.
#pragma once
#include "all_reduce.h"

typedef struct {
    const NormAcrossRanks *call;
    float (*mean_squares)[2];  // of each token's q and k
} SplitRows;

static void measure_split_rows(const void *data, i64 task) {
    const SplitRows *job = data;
    const Range tokens = row_group(job->call->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++)
        for (int which = 0; which < 2; which++) {
            const NormPart *part = which ? &job->call->k : &job->call->q;
            double squares[LANES] = {0}, sum = 0;
            for (i64 i = 0; i < part->width; i += LANES) {
                const vec v = get(job->call->dtype, row(part->x, t), i, part->width);
                for (int lane = 0; lane < LANES; lane++) squares[lane] += (double)v[lane] * v[lane];
            }
            for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
            job->mean_squares[t][which] = sum / part->width;
        }
}

static void scale_split_rows(const void *data, i64 task) {
    const SplitRows *job = data;
    const NormAcrossRanks *call = job->call;
    const Range tokens = row_group(call->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++)
        for (int which = 0; which < 2; which++) {
            const NormPart *part = which ? &call->k : &call->q;
            const i64 dtype = call->dtype, width = part->width;
            const float mean = job->mean_squares[t][which] / call->ranks.size;
            const float scale = 1 / sqrtf(mean + (float)call->eps);
            char *x = row(part->x, t);
            for (i64 i = 0; i < width; i += LANES) {
                const vec scaled = get(dtype, x, i, width) * scale;
                put(dtype, x, i, width, scaled * get(dtype, part->weight, i, width));
            }
        }
}

static Error norm_across_ranks(const void *arguments) {
    const NormAcrossRanks *call = arguments;
    const SplitRows job = {call, pool_workspace(call->tokens * sizeof *job.mean_squares)};
    if (!job.mean_squares) return OUT_OF_MEMORY;
    for_row_groups(measure_split_rows, &job, call->tokens);
    Error error = all_reduce(&(AllReduce){call->ranks, F32, 2 * call->tokens, (char *)job.mean_squares});
    if (!error) for_row_groups(scale_split_rows, &job, call->tokens);
    return error;
}
