// Readies a row of inputs for a product with quantised weights, and rounds it as its format asks.
//
// A span lies within one of the rounding's groups, so rounded inputs are staged as their codes.
// Under integer weights, others become int16: that multiplies twice as fast as fp32, and loses
// less than bf16 has.
#pragma once
#include "quantised_tile.h"

static float rounding_scale(const Weights *w, const char *source, i64 first) {
    const InputQuant *how = &w->input_quant;
    if (how->scale) return *how->scale;
    vec peak = {0};
    for (i64 i = first; i < min(first + how->group, w->inputs); i += LANES)
        peak = larger(magnitude(get(w->dtype, source, i, w->inputs)), peak);
    Grid grid = grid_of(how->element);
    vec scale = splat(max_of(peak));
    if (how->element == FP4) scale = exponent_of(scale, 1 << 21) / 4;
    else scale /= (grid.highest - grid.lowest) / 2;
    if (how->power_of_two) scale = exponent_of(scale, (1 << 23) - 1);
    return larger(splat(FLT_MIN), scale)[0];
}

// A span of one row, in whole chunks. Its inputs are the values times the scale.
typedef struct {
    ALIGNED float values[MAX_SPAN];
    i64 count;
    float scale;
} InputSpan;

INLINE void apply_scale(InputSpan *span, float gain) {
    for (i64 i = 0; i < span->count; i += LANES)
        store(span->values + i, load(span->values + i) * span->scale * gain);
}

INLINE void fit_to_int16(InputSpan *span) {
    vec peak = splat(0x1p-100f);
    apply_scale(span, 1);
    for (i64 i = 0; i < span->count; i += LANES)
        peak = larger(magnitude(load(span->values + i)), peak);
    const float most = max_of(peak);
    span->scale = INT16_MAX / most;
    apply_scale(span, 1);
    span->scale = most / INT16_MAX;
}

// Its scale is NaN unless every value is finite.
INLINE SpanScale stage_integers(const int size, char *to, i64 chunk_step, const InputSpan *span) {
    const float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vec zeros = {0}, total = {0};     // exact, since MAX_SPAN of them fit in 24 bits
    for (i64 i = 0; i < span->count; i += CHUNK, to += chunk_step)
        UNROLL for (int j = 0; j < CHUNK; j += LANES) {
            const vec v = load(span->values + i + j), shifted = v + ROUNDER;
            zeros += v - v, total += shifted - ROUNDER;
            const halves wide = shorten((words)shifted & 0xffff);
            const bytes narrow = __builtin_convertvector(wide, bytes);
            memcpy(to + j * size, size == 2 ? (const void *)&wide : &narrow, LANES * size);
        }
    const float poison = sum_of(zeros);
    return (SpanScale){span->scale + poison, poison == 0 ? -sum_of(total) : 0};
}

INLINE void stage_floats(const int dtype, char *to, i64 chunk_step, const InputSpan *span) {
    for (i64 i = 0; i < span->count; i += CHUNK, to += chunk_step)
        UNROLL for (int j = 0; j < CHUNK; j += LANES)
            put(dtype, to, j, CHUNK, load(span->values + i + j));
}

INLINE SpanScale stage_span(const Weights *w, Operands op, char *to, i64 chunk_step,
                            InputSpan *span) {
    if (is_integer(op.element)) {
        if (w->input_quant.element != INT8) fit_to_int16(span);
        SpanScale staged = op.staged == INT8 ? stage_integers(1, to, chunk_step, span)
                                             : stage_integers(2, to, chunk_step, span);
        if (!w->has_zero_points) staged.correction *= middle_code(op.element);
        return staged;
    }
    if (op.staged == BF16) {
        stage_floats(BF16, to, chunk_step, span);
    } else {
        apply_scale(span, decoding_gain(op.element));
        stage_floats(F32, to, chunk_step, span);
    }
    return (SpanScale){span->scale, 0};
}

INLINE void read_span(const int dtype, const Weights *w, InputSpan *span, const char *source,
                      i64 first) {
    const i64 inputs = min(w->span, w->inputs - first), size = size_of(dtype);
    ALIGNED char gathered[MAX_SPAN * 4];
    if (w->input_order)
        for (i64 i = 0; i < inputs; i++)
            memcpy(gathered + i * size, source + w->input_order[first + i] * size, size);
    source = w->input_order ? gathered : source + first * size;
    span->count = round_up(inputs, CHUNK);
    for (i64 i = 0; i < span->count; i += LANES)
        store(span->values + i, get(dtype, source, i, inputs));
}

// Where a tile's scales are, as [span][row].
INLINE SpanScale *staged_scales(const Weights *w, char *tile, i64 rows) {
    return (SpanScale *)(tile + round_up(w->inputs, CHUNK) * rows * staged_size(operands_of(w)));
}

static void stage_rounded(const Weights *w, char *tile, i64 r, i64 rows, const char *source) {
    const InputQuant *how = &w->input_quant;
    const Operands op = operands_of(w);
    const Grid grid = grid_of(how->element);
    const i64 bytes = CHUNK * staged_size(op);
    SpanScale *scales = staged_scales(w, tile, rows) + r;
    float scale = 1;
    InputSpan span;
    for (i64 first = 0; first < w->inputs; first += w->span, scales += rows) {
        if (w->dtype == BF16) read_span(BF16, w, &span, source, first);
        else read_span(w->dtype, w, &span, source, first);
        if (how->element != F32) {
            if (first % how->group == 0) scale = rounding_scale(w, source, first);
            for (i64 i = 0; i < span.count; i += LANES)
                store(span.values + i, nearest(grid, load(span.values + i) / scale));
        }
        span.scale = scale;
        *scales = stage_span(w, op, tile + (first / CHUNK * rows + r) * bytes, rows * bytes, &span);
    }
}
