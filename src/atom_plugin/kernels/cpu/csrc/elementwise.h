// Copying, adding, scaling and gating rows. They are ops so that a replay never returns to Python.
#pragma once
#include "convert.h"

static void copy_or_add_rows(const void *job, i64 task) {
    const Copy *call = job;
    const i64 dtype = call->dtype, width = call->width;
    const Range tokens = row_group(call->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++)
        for (i64 head = 0; head < call->heads; head++) {
            char *out = row(call->out, t) + head * call->out_step;
            const char *x = row(call->x, t) + head * call->x_step;
            if (!call->adds) memmove(out, x, width * size_of(dtype));
            else
                for (i64 i = 0; i < width; i += LANES)
                    put(dtype, out, i, width, get(dtype, out, i, width) + get(dtype, x, i, width));
        }
}

static Error copy_or_add(const void *arguments) {
    const Copy *call = arguments;
    for_row_groups(copy_or_add_rows, call, call->tokens);
    return NULL;
}

static void scale_rows_by_position(const void *job, i64 task) {
    const ScaleByPosition *call = job;
    const i64 dtype = call->dtype, width = call->width;
    const Range tokens = row_group(call->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++) {
        const float scale = *(const float *)row(call->scales, at(call->step->positions, t));
        char *x = row(call->x, t);
        for (i64 i = 0; i < width; i += LANES)
            put(dtype, x, i, width, get(dtype, x, i, width) * scale);
    }
}

static Error scale_by_position(const void *arguments) {
    const ScaleByPosition *call = arguments;
    if (call->tokens > call->step->tokens) return "x has more rows than the step has tokens";
    for (i64 t = 0; t < call->tokens; t++) {
        const i64 position = at(call->step->positions, t);
        if (position < 0 || position >= call->positions) return "a position has no scale";
    }
    for_row_groups(scale_rows_by_position, call, call->tokens);
    return NULL;
}

static void gate_rows(const void *job, i64 task) {
    const SigmoidGate *call = job;
    const i64 dtype = call->dtype, width = call->width;
    const Range tokens = row_group(call->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++) {
        char *x = row(call->x, t), *gates = row(call->gate, t);
        const vec first = splat(get(dtype, gates, 0, 1)[0]);
        for (i64 i = 0; i < width; i += LANES) {
            const vec gate = call->gates == 1 ? first : get(dtype, gates, i, width);
            put(dtype, x, i, width, get(dtype, x, i, width) / (1 + exponential(-gate)));
        }
    }
}

static Error sigmoid_gate(const void *arguments) {
    const SigmoidGate *call = arguments;
    for_row_groups(gate_rows, call, call->tokens);
    return NULL;
}
