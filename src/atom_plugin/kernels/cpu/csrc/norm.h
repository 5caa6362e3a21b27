// RMS norm and layer norm, with the residual added first.
#pragma once
#include "convert.h"

INLINE vec gain_at(const i64 dtype, const Norm *call, i64 i) {
    vec weight = get(dtype, call->weight, i, call->width);
    return call->weight_offset ? weight + (float)call->weight_offset : weight;
}

static void layer_norm(const Norm *call, char *out, const char *x) {
    const i64 dtype = call->dtype, width = call->width;
    vec sum = {0}, squares = {0};
    for (i64 i = 0; i < width; i += LANES) sum += get(dtype, x, i, width);
    const float mean = sum_of(sum) / width;
    for (i64 i = 0; i < width; i += LANES) {
        vec v = choose(first_lanes(width - i), get(dtype, x, i, width) - mean, (vec){0});
        squares = madd(v, v, squares);
    }
    float scale = 1 / sqrtf(sum_of(squares) / width + (float)call->eps);
    for (i64 i = 0; i < width; i += LANES) {
        vec scaled = (get(dtype, x, i, width) - mean) * scale * gain_at(dtype, call, i);
        put(dtype, out, i, width, scaled + get(dtype, call->bias, i, width));
    }
}

INLINE void norm_head(const int dtype, const Norm *call, char *out, const char *x, char *residual) {
    const i64 width = call->width;
    vec squares = {0};
    for (i64 i = 0; i < width; i += LANES) {
        vec v = get(dtype, x, i, width);
        if (residual) {
            put(dtype, residual, i, width, get(dtype, residual, i, width) + v);
            v = get(dtype, residual, i, width);
        }
        squares = madd(v, v, squares);
    }
    if (call->bias) return layer_norm(call, out, residual ? residual : x);
    float scale = 1 / sqrtf(sum_of(squares) / width + (float)call->eps);
    for (i64 i = 0; i < width; i += LANES) {
        vec scaled = get(dtype, residual ? residual : x, i, width) * scale;
        put(dtype, out, i, width, scaled * gain_at(dtype, call, i));
    }
}

static void norm_rows(const void *job, i64 task) {
    const Norm *call = job;
    Range tokens = row_group(call->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++)
        for (i64 head = 0; head < call->heads; head++) {
            i64 offset = head * call->width * size_of(call->dtype);
            char *out = row(call->out, t) + offset, *x = row(call->x, t) + offset;
            char *residual = call->residual.data ? row(call->residual, t) + offset : NULL;
            if (call->dtype == BF16) norm_head(BF16, call, out, x, residual);
            else norm_head(call->dtype, call, out, x, residual);
        }
}

static Error norm(const void *arguments) {
    const Norm *call = arguments;
    for_row_groups(norm_rows, call, call->tokens);
    return NULL;
}
