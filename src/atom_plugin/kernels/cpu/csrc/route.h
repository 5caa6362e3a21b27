// Choosing each token's experts from their scores.
#pragma once
#include "convert.h"

// A key of -inf is out of the running. There must be one that is not.
INLINE i64 take_best(float *keys, i64 count) {
    i64 best = 0;
    for (i64 i = 1; i < count; i++)
        if (keys[i] > keys[best]) best = i;
    keys[best] = -INFINITY;
    return best;
}

// So that NaN too has a place in the order, and a broken token still gets valid experts.
INLINE float as_key(float x) { return x > -FLT_MAX ? x : -FLT_MAX; }

static void weigh_experts(const Route *call, const float *scores, float *weights, float *keys) {
    const i64 count = call->experts;
    if (call->correction_bias) {
        for (i64 i = 0; i < count; i += LANES)
            store(weights + i, 1 / (1 + exponential(-get(F32, scores, i, count))));
        for (i64 i = 0; i < count; i++) keys[i] = as_key(weights[i] + call->correction_bias[i]);
        return;
    }
    float peak = -FLT_MAX, total = 0;
    for (i64 i = 0; i < count; i++) keys[i] = as_key(scores[i]);
    for (i64 i = 0; i < count; i++) peak = keys[i] > peak ? keys[i] : peak;
    for (i64 i = 0; i < count; i += LANES)
        store(weights + i, exponential(get(F32, scores, i, count) - peak));
    for (i64 i = 0; i < count; i++) total += weights[i];
    for (i64 i = 0; i < count; i++) weights[i] /= total;
}

static void keep_best_groups(const Route *call, float *keys) {
    float merits[MAX_EXPERTS];
    const i64 size = call->experts / call->n_group;
    for (i64 group = 0; group < call->n_group; group++) {
        float first = -FLT_MAX, second = -FLT_MAX;
        for (const float *key = keys + group * size; key < keys + (group + 1) * size; key++)
            if (*key > first) second = first, first = *key;
            else if (*key > second) second = *key;
        merits[group] = as_key(call->correction_bias ? first + second : first);
    }
    for (i64 i = 0; i < call->topk_group; i++) take_best(merits, call->n_group);
    for (i64 i = 0; i < call->experts; i++)
        if (merits[i / size] != -INFINITY) keys[i] = -INFINITY;
}

static void route_rows(const void *job, i64 task) {
    const Route *call = job;
    float all_weights[MAX_EXPERTS], keys[MAX_EXPERTS];
    Range tokens = row_group(call->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++) {
        int32_t *ids = (int32_t *)row(call->ids, t);
        float *weights = (float *)row(call->weights, t), total = 1e-20f;
        weigh_experts(call, (const float *)row(call->scores, t), all_weights, keys);
        if (call->n_group > 1) keep_best_groups(call, keys);
        for (i64 slot = 0; slot < call->top_k; slot++) {
            ids[slot] = take_best(keys, call->experts);
            total += weights[slot] = all_weights[ids[slot]];
        }
        float scale = (float)call->scale / (call->renormalize ? total : 1);
        for (i64 slot = 0; slot < call->top_k; slot++) weights[slot] *= scale;
        for (i64 i = 0; i < call->shared; i++)
            ids[call->top_k + i] = call->experts + i, weights[call->top_k + i] = 1;
    }
}

static Error route(const void *arguments) {
    const Route *call = arguments;
    for_row_groups(route_rows, call, call->tokens);
    return NULL;
}
