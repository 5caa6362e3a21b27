// Rotary positions, and writing a step's keys and values to the cache.
#pragma once
#include "codes.h"

INLINE char *page_row(const Pages *pages, i64 block, i64 head, i64 offset) {
    return pages->data + block * pages->block_stride + head * pages->head_stride +
           offset * pages->token_stride;
}

INLINE void rotate_head(i64 dtype, char *head, const float *angles, i64 half) {
    char *second = head + half * size_of(dtype);
    for (i64 i = 0; i < half; i += LANES) {
        vec cos = get(F32, angles, i, half), sin = get(F32, angles + half, i, half);
        vec a = get(dtype, head, i, half), b = get(dtype, second, i, half);
        put(dtype, head, i, half, a * cos - b * sin);
        put(dtype, second, i, half, b * cos + a * sin);
    }
}

INLINE void write_head(const Layer *layer, char *to, const char *head, float scale) {
    if (layer->cache_dtype == FP8) encode_fp8_row(to, layer->dtype, head, layer->head_dim, scale);
    else memcpy(to, head, layer->head_dim * size_of(layer->dtype));
}

static void rotate_rows(const void *job, i64 task) {
    const RotateAndCache *call = job;
    const Layer *layer = &call->layer;
    const i64 head_bytes = layer->head_dim * size_of(layer->dtype);
    const i64 half = call->angle_width / 2, skip = call->rope_start * size_of(layer->dtype);
    ALIGNED char key[MAX_HEAD_DIM * 4];
    Range tokens = row_group(layer->step->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++) {
        i64 slot = at(layer->step->slots, t);
        if (slot < 0) continue;
        const float *angles = NULL;
        if (half) angles = call->angles + at(layer->step->positions, t) * call->angle_width;
        for (i64 head = 0; head < layer->heads; head++)
            rotate_head(layer->dtype, row(call->q, t) + head * head_bytes + skip, angles, half);
        i64 block = slot / layer->block_size, offset = slot % layer->block_size;
        for (i64 head = 0; head < layer->kv_heads; head++) {
            memcpy(key, row(call->k, t) + head * head_bytes, head_bytes);
            rotate_head(layer->dtype, key + skip, angles, half);
            write_head(layer, page_row(&layer->keys, block, head, offset), key, layer->key_scale);
            if (call->v.data)
                write_head(layer, page_row(&layer->values, block, head, offset),
                           row(call->v, t) + head * head_bytes, layer->value_scale);
        }
    }
}

static Error rotate_and_cache(const void *arguments) {
    const RotateAndCache *call = arguments;
    const Step *step = call->layer.step;
    if (step->tokens > call->tokens) return "the step has more tokens than q has rows";
    for (i64 t = 0; t < step->tokens; t++) {
        i64 slot = at(step->slots, t), position = at(step->positions, t);
        if (slot >= call->layer.blocks * call->layer.block_size)
            return "a slot is outside the cache";
        if (slot >= 0 && call->angles && (position < 0 || position >= call->angle_rows))
            return "a position is outside the rotary table";
    }
    for_row_groups(rotate_rows, call, step->tokens);
    return NULL;
}

static void rotate_rows_by_axis(const void *job, i64 task) {
    const MultiAxisRope *call = job;
    const i64 head_bytes = call->head_dim * size_of(call->dtype), half = call->angle_width / 2;
    float angles[MAX_HEAD_DIM];
    Range tokens = row_group(call->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++) {
        const i64 *positions = (const i64 *)row(call->positions, t);
        for (i64 i = 0; i < call->angle_width; i++)
            angles[i] = call->angles[positions[call->axes[i % half]] * call->angle_width + i];
        for (i64 head = 0; head < call->heads; head++)
            rotate_head(call->dtype, row(call->q, t) + head * head_bytes, angles, half);
        for (i64 head = 0; head < call->kv_heads; head++)
            rotate_head(call->dtype, row(call->k, t) + head * head_bytes, angles, half);
    }
}

static Error multi_axis_rope(const void *arguments) {
    const MultiAxisRope *call = arguments;
    for (i64 t = 0; t < call->tokens; t++)
        for (int axis = 0; axis < ROPE_AXES; axis++) {
            const i64 position = ((const i64 *)row(call->positions, t))[axis];
            if (position < 0 || position >= call->angle_rows)
                return "a position is outside the rotary table";
        }
    for_row_groups(rotate_rows_by_axis, call, call->tokens);
    return NULL;
}
