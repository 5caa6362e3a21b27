// Packing a weight matrix into panels, and reading its rows back as embeddings.
#pragma once
#include "tile.h"

// Where an input lies in a panel, given that it starts a span. Plain panels have spans of a chunk.
INLINE i64 span_offset(const Weights *w, i64 input) {
    return ceil_div(input, w->span) * PANEL * scale_size(w->element) +
           input / 2 * pair_bytes(w->element);
}

INLINE i64 panel_bytes_of(const Weights *w) { return span_offset(w, round_up(w->inputs, CHUNK)); }
INLINE i64 units_of(const Weights *w) { return ceil_div(w->outputs, w->gated ? PANEL : UNIT); }

// Of matrices that are packed one after another.
INLINE Weights nth_matrix(Weights w, i64 n) {
    w.panels += n * w.bytes;
    if (w.bias) w.bias += n * units_of(&w) * UNIT;
    if (w.input_quant.scale) w.input_quant.scale += n;
    return w;
}

// Copies one output's weights between a plain row and its place in the panels.
INLINE void copy_column(const Weights *w, i64 column, char *plain, bool packing) {
    char *packed = w->panels + column_offset(w->dtype, panel_bytes_of(w), column);
    i64 bytes = w->inputs * size_of(w->dtype), done = 0;
#define COPY(size) memcpy(packing ? packed : plain + done, packing ? plain + done : packed, size)
    if (w->dtype != F16)
        for (; done + 4 <= bytes; done += 4, packed += PANEL * 4) COPY(4);
    for (; done < bytes; done += 2, packed += PANEL * 2) COPY(2);
#undef COPY
}

static void pack_codes(const Weights *w, i64 column, const char *codes, const char *scales) {
    const i64 element = w->element, size = scale_size(element), panel_bytes = panel_bytes_of(w);
    for (i64 first = 0; first < w->inputs; first += w->span, scales += size) {
        char *span = w->panels + span_offset(w, first);
        char *scale = span + scale_offset(element, panel_bytes, column);
        char *to = span + PANEL * size + column_offset(element, panel_bytes, column);
        memcpy(scale, scales, size);
        for (i64 i = 0; i < min(w->span, w->inputs - first) / (element == FP4 ? 2 : 1); i++) {
            char code = *codes++;
            to[element == INT8 ? i / 2 * 2 * PANEL + i % 2 : i * PANEL] = code;
            // The product would read it as a number.
            if (element == FP8 && (code & 0x7f) == 0x7f) memcpy(scale, &(float){NAN}, size);
        }
    }
}

static void unpack_codes(const Weights *w, i64 column, char *out) {
    const i64 element = w->element, panel_bytes = panel_bytes_of(w), lane = column % LANES;
    ALIGNED float values[MAX_SPAN] = {0};
    for (i64 first = 0; first < w->inputs; first += w->span) {
        const char *span = w->panels + span_offset(w, first);
        const char *codes = span + PANEL * scale_size(element);
        codes += column_offset(element, panel_bytes, column - lane);
        const i64 count = min(w->span, w->inputs - first);
        for (i64 i = 0; i < count; i++) {
            const char *pair = codes + i / 2 * pair_bytes(element);
            if (element == INT8) values[i] = (int8_t)pair[2 * lane + i % 2];
            else values[i] = weights_of(element, pair, i % 2)[lane] * decoding_gain(element);
        }
        const char *scales = span + scale_offset(element, panel_bytes, column - lane);
        const float scale = scales_of(element, scales)[lane];
        for (i64 i = 0; i < count; i += LANES)
            put(w->dtype, out, first + i, w->inputs, load(values + i) * scale);
    }
}

static void pack_panel(const void *job, i64 panel) {
    const Pack *call = job;
    i64 first_column = (call->weights.gated ? 2 * panel + call->is_up : panel) * PANEL;
    for (i64 i = 0; i < min(PANEL, call->weights.outputs - panel * PANEL); i++) {
        char *source = row(call->source, panel * PANEL + i);
        if (is_quantised(call->weights.element))
            pack_codes(&call->weights, first_column + i, source,
                       row(call->scales, panel * PANEL + i));
        else copy_column(&call->weights, first_column + i, source, true);
    }
}

// The panels must start out as zeros, which is their padding.
static Error pack(const void *arguments) {
    const Pack *call = arguments;
    pool_run(pack_panel, call, ceil_div(call->weights.outputs, PANEL));
    return NULL;
}

static void embed_rows(const void *job, i64 task) {
    const Embed *call = job;
    Range tokens = row_group(call->tokens, task);
    for (i64 t = tokens.first; t < tokens.end; t++)
        if (is_quantised(call->weights.element))
            unpack_codes(&call->weights, at(call->ids, t), row(call->out, t));
        else copy_column(&call->weights, at(call->ids, t), row(call->out, t), false);
}

static Error embed(const void *arguments) {
    const Embed *call = arguments;
    for (i64 t = 0; t < call->tokens; t++)
        if (at(call->ids, t) < 0 || at(call->ids, t) >= call->weights.outputs)
            return "a token id is outside the vocabulary";
    for_row_groups(embed_rows, call, call->tokens);
    return NULL;
}
