// Readies a row of inputs for a product with quantised weights, and rounds it as its format asks.
//
// Under FP8 and FP4 weights it is staged in fp32. Under INT8 weights it is staged in int16, with a
// scale for each span: integers multiply twice as fast, and 16 bits lose less than bf16 has.
#pragma once
#include "tile.h"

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

// Returns the scale, which is NaN unless every value is finite.
INLINE float stage_integers(char *to, i64 chunk_step, const float *values, i64 count) {
    vec peak = splat(0x1p-100f), zeros = {0};
    for (i64 i = 0; i < count; i += LANES) {
        vec v = load(values + i);
        peak = larger(magnitude(v), peak), zeros += v - v;
    }
    const float most = max_of(peak), factor = INT16_MAX / most;
    for (i64 i = 0; i < count; i += CHUNK, to += chunk_step)
        UNROLL for (int j = 0; j < CHUNK; j += LANES) {
            vec shifted = load(values + i + j) * factor + 0x1.8p23f;  // its low bits are rounded
            halves rounded = __builtin_convertvector((words)shifted, halves);
            memcpy(to + j * 2, &rounded, sizeof rounded);
        }
    return most / INT16_MAX + sum_of(zeros);
}

// Where a tile's int16 scales are, as [span][row].
INLINE float *staged_scales(const Weights *w, char *tile, i64 rows) {
    return (float *)(tile + ceil_div(w->inputs, CHUNK) * rows * staged_chunk_bytes(INT8));
}

INLINE void stage_rounded_as(const int dtype, const Weights *w, char *tile, i64 r, i64 rows,
                             const char *source) {
    ALIGNED float values[MAX_SPAN];
    const InputQuant *how = &w->input_quant;
    const i64 inputs = w->inputs, bytes = staged_chunk_bytes(w->element);
    float scale = 1, *scales = staged_scales(w, tile, rows) + r;
    for (i64 first = 0; first < inputs; first += w->span, scales += rows) {
        const i64 count = round_up(min(w->span, inputs - first), CHUNK);
        for (i64 i = 0; i < count; i += LANES)
            store(values + i, get(dtype, source, first + i, inputs));
        for (i64 i = 0; how->element != F32 && i < count; i += LANES) {
            if (i % CHUNK == 0 && (first + i) % how->group == 0)
                scale = rounding_scale(w, source, first + i);
            store(values + i, nearest(grid_of(how->element), load(values + i) / scale) * scale);
        }
        char *to = tile + (first / CHUNK * rows + r) * bytes;
        if (w->element == INT8) *scales = stage_integers(to, rows * bytes, values, count);
        else
            for (i64 i = 0; i < count; i += LANES)
                store(to + i / CHUNK * rows * bytes + i % CHUNK * 4,
                      load(values + i) * decoding_gain(w->element));
    }
}

static void stage_rounded(const Weights *w, char *tile, i64 r, i64 rows, const char *source) {
    if (w->dtype == BF16) stage_rounded_as(BF16, w, tile, r, rows, source);
    else stage_rounded_as(w->dtype, w, tile, r, rows, source);
}
