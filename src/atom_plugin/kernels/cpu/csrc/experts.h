// Routed experts. Tokens are grouped by expert, so that each chosen expert is read once.
//
// A pair is one token under one of its experts. A pair's result does not depend on its group, and a
// token's pairs are added in the order of its slots.
#pragma once
#include "linear.h"

enum { ELSEWHERE = -1 };  // on another rank

typedef struct {
    const Experts *call;
    Range tokens;
    i64 *token_of;  // for each pair, in the experts' order
    i64 *place_of;  // for each [token][slot], its place in that order, or ELSEWHERE
    Rows inner, results;
    Slab *slabs;
    char *staging;
} Mixture;

INLINE const int32_t *ids_of(const Experts *call, i64 token) {
    return (const int32_t *)row(call->ids, token);
}

INLINE i64 held_expert(const Experts *call, i64 token, i64 slot) {
    const i64 nth = ids_of(call, token)[slot] - call->first;
    return nth >= 0 && nth < call->count ? nth : ELSEWHERE;
}

// A counting sort. Expert e gets the places from starts[e] up to starts[e + 1].
static void group_by_expert(Mixture *job, i64 *starts) {
    const Experts *call = job->call;
    memset(starts, 0, (call->count + 2) * sizeof *starts);
    for (i64 t = job->tokens.first; t < job->tokens.end; t++)
        for (i64 slot = 0; slot < call->slots; slot++) {
            const i64 expert = held_expert(call, t, slot);
            if (expert != ELSEWHERE) starts[expert + 2]++;
        }
    for (i64 e = 0; e < call->count; e++) starts[e + 2] += starts[e + 1];
    for (i64 t = job->tokens.first, pair = 0; t < job->tokens.end; t++)
        for (i64 slot = 0; slot < call->slots; slot++, pair++) {
            const i64 expert = held_expert(call, t, slot);
            job->place_of[pair] = expert == ELSEWHERE ? ELSEWHERE : starts[expert + 1]++;
            if (expert != ELSEWHERE) job->token_of[job->place_of[pair]] = t;
        }
}

// With `gather`, a pair's input is that row of x. Without, it is the row at the pair's place.
static void project_pairs(const Mixture *job, const i64 *starts, Linear first, const i64 *gather) {
    i64 count = 0;
    for (i64 e = 0; e < job->call->count; e++) {
        if (starts[e] == starts[e + 1]) continue;
        Slab *slab = &job->slabs[count++];
        *slab = (Slab){.call = first, .gather = gather ? gather + starts[e] : NULL};
        slab->call.weights = nth_matrix(first.weights, e);
        slab->call.tokens = starts[e + 1] - starts[e];
        slab->call.out.data = row(first.out, starts[e]);
        if (!gather) slab->call.x.data = row(first.x, starts[e]);
    }
    multiply_slabs(job->slabs, count, job->staging);
}

static void add_up_pairs(const void *data, i64 task) {
    const Mixture *job = data;
    const Experts *call = job->call;
    const i64 width = call->down.outputs, slots = call->slots;
    Range group = row_group(job->tokens.end - job->tokens.first, task);
    for (i64 nth = group.first; nth < group.end; nth++) {
        const float *weights = (const float *)row(call->weights, job->tokens.first + nth);
        const i64 *places = job->place_of + nth * slots;
        for (i64 i = 0; i < width; i += LANES) {
            vec sum = {0};
            for (i64 slot = 0; slot < slots; slot++)
                if (places[slot] != ELSEWHERE)
                    sum = madd(get(F32, row(job->results, places[slot]), i, width),
                               splat(weights[slot]), sum);
            put(call->down.dtype, row(call->out, job->tokens.first + nth), i, width, sum);
        }
    }
}

static bool reserve_mixture(Mixture *job, i64 pairs) {
    const Experts *call = job->call;
    job->inner.stride = round_up(call->down.inputs * size_of(call->down.dtype), CACHE_LINE);
    job->results.stride = round_up(call->down.outputs * 4, CACHE_LINE);
    i64 staged = max(staged_row_bytes(&call->gate_up), staged_row_bytes(&call->down));
    i64 each_pair = staged + job->inner.stride + job->results.stride + 2 * sizeof(i64);
    job->staging = pool_workspace(pairs * each_pair + call->count * sizeof(Slab));
    if (!job->staging) return false;
    job->inner.data = job->staging + pairs * staged;
    job->results.data = row(job->inner, pairs);
    job->token_of = (i64 *)row(job->results, pairs);
    job->place_of = job->token_of + pairs;
    job->slabs = (Slab *)(job->place_of + pairs);
    return true;
}

static Error experts(const void *arguments) {
    const Experts *call = arguments;
    for (i64 t = 0; t < call->tokens; t++)
        for (i64 slot = 0; slot < call->slots; slot++)
            if (ids_of(call, t)[slot] < 0 || ids_of(call, t)[slot] >= call->total)
                return "an expert id is out of range";
    Mixture job = {.call = call};
    if (!reserve_mixture(&job, min(call->tokens, SLAB_ROWS) * call->slots)) return OUT_OF_MEMORY;
    const Linear gate_up = {call->gate_up, 0, call->down.dtype, .x = call->x, .out = job.inner};
    const Linear down = {call->down, 0, F32, .x = job.inner, .out = job.results};
    i64 starts[MAX_EXPERTS + 2];
    for (i64 parts = ceil_div(call->tokens, SLAB_ROWS), i = 0; i < parts; i++) {
        job.tokens = part_of(call->tokens, parts, i);
        group_by_expert(&job, starts);
        project_pairs(&job, starts, gate_up, job.token_of);
        project_pairs(&job, starts, down, NULL);
        for_row_groups(add_up_pairs, &job, job.tokens.end - job.tokens.first);
    }
    return NULL;
}
