// Packing a weight matrix into panels, and reading its rows back as embeddings.
#pragma once
#include "quantised_tile.h"

// Where an input lies in a panel, given that it starts a span. Plain panels have spans of a chunk.
INLINE i64 span_offset(const Weights *w, i64 input) {
    if (!is_quantised(w->element)) return input / 2 * pair_bytes(w->dtype);
    return ceil_div(input, w->span) * lead_bytes(w) + input * PANEL * code_bits(w->element) / 8;
}

INLINE i64 panel_bytes_of(const Weights *w) { return span_offset(w, round_up(w->inputs, CHUNK)); }
INLINE i64 units_of(const Weights *w) { return ceil_div(w->outputs, w->gated ? PANEL : UNIT); }

// Of matrices that are packed one after another.
INLINE Weights nth_matrix(Weights w, i64 n) {
    w.panels += n * w.bytes;
    if (w.bias) w.bias += n * units_of(&w) * UNIT;
    if (w.input_quant.scale) w.input_quant.scale += n;
    if (w.input_order) w.input_order += n * w.inputs;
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

// Where in its step's word an input's code lies.
INLINE int code_shift(const Operands op, int input) {
    const int per_word = 4 / staged_size(op);
    return input / per_word * code_bits(op.element) + input % per_word * 8 * staged_size(op);
}

// Copies one output's `count` codes in a span, between a plain row and the steps.
INLINE void copy_codes_as(const Operands op, char *step, char *plain, i64 count,
                          const bool packing) {
    const int bits = code_bits(op.element), ones = (1 << bits) - 1;
    const i64 bytes = count * bits / 8;
    if (op.staged == F32) {
        for (i64 i = 0; i < bytes; i++)
            if (packing) step[i * PANEL] = plain[i];
            else plain[i] = step[i * PANEL];
        return;
    }
    for (i64 done = 0; done < bytes; done += 4, step += step_bytes(op)) {
        uint32_t from = 0, to = 0;
        if (!packing || done + 4 <= bytes) memcpy(&from, packing ? plain + done : step, 4);
        else memcpy(&from, plain + done, bytes - done);
        UNROLL for (int i = 0; i < step_inputs(op); i++)
            to |= packing ? (from >> i * bits & ones) << code_shift(op, i)
                          : (from >> code_shift(op, i) & ones) << i * bits;
        if (op.element == INT8) to ^= 0x80808080;
        memcpy(packing ? step : plain + done, &to, 4);
    }
}

// When unpacking, `plain` must have room for whole words.
INLINE void copy_codes(const Weights *w, char *span, i64 lane, char *plain, i64 count,
                       const bool packing) {
    const Operands op = operands_of(w);
    char *step = span + lead_bytes(w) + code_offset(op, lane);
#define CASE(of_weights, of_inputs)                           \
    if (op.element == of_weights && op.staged == of_inputs) \
        return copy_codes_as((Operands){of_weights, of_inputs}, step, plain, count, packing);
    CASE(FP8, F32) CASE(FP8, BF16) CASE(FP4, F32) CASE(FP4, BF16)
    CASE(INT8, INT16) CASE(INT8, INT8) CASE(INT4, INT16) CASE(INT4, INT8)
#undef CASE
}

INLINE bool holds_fp8_nan(const char *codes, i64 count) {
    bool found = false;
    for (i64 i = 0; i < count; i++) found |= (codes[i] & 0x7f) == 0x7f;
    return found;
}

static void pack_codes(const Pack *call, i64 column, i64 output) {
    const Weights *w = &call->weights;
    const i64 size = scale_size(w), lane = column % PANEL;
    char *panel = w->panels + column / PANEL * panel_bytes_of(w);
    for (i64 first = 0, nth = 0; first < w->inputs; first += w->span, nth++) {
        char *span = panel + span_offset(w, first);
        char *codes = row(call->source, output) + first * code_bits(w->element) / 8;
        const i64 count = min(w->span, w->inputs - first);
        copy_codes(w, span, lane, codes, count, true);
        memcpy(span + lane * size, row(call->scales, output) + nth * size, size);
        if (w->has_zero_points) span[PANEL * size + lane] = row(call->zero_points, output)[nth];
        // The product would read it as a number.
        if (w->element == FP8 && holds_fp8_nan(codes, count))
            memcpy(span + lane * size, &(float){NAN}, size);
    }
}

// Of LANES codes, which have a byte each.
INLINE vec values_of(i64 element, shorts codes) {
    if (is_integer(element)) return __builtin_convertvector(codes, vec);
    return (element == FP8 ? decode_fp8(codes) : decode_fp4(codes, false)) * decoding_gain(element);
}

static void unpack_codes(const Weights *w, i64 column, char *out) {
    const i64 lane = column % PANEL, first_lane = lane - lane % LANES;
    char *panel = w->panels + column / PANEL * panel_bytes_of(w), codes[MAX_SPAN] = {0};
    for (i64 first = 0; first < w->inputs; first += w->span) {
        char *span = panel + span_offset(w, first);
        const i64 count = min(w->span, w->inputs - first);
        copy_codes(w, span, lane, codes, count, false);
        if (code_bits(w->element) == 4)
            for (i64 i = count - 1; i >= 0; i--) codes[i] = codes[i / 2] >> i % 2 * 4 & 15;
        const float scale = scales_of(w->element, w, span, first_lane)[lane % LANES];
        float zero = w->element == INT4 ? middle_code(INT4) : 0;
        if (w->has_zero_points) zero = zero_points_of(w, span, first_lane)[lane % LANES];
        for (i64 i = 0; i < count; i += LANES)
            put(w->dtype, out, first + i, w->inputs,
                (values_of(w->element, load_bytes(codes + i)) - zero) * scale);
    }
}

static void pack_panel(const void *job, i64 panel) {
    const Pack *call = job;
    i64 first_column = (call->weights.gated ? 2 * panel + call->is_up : panel) * PANEL;
    for (i64 i = 0; i < min(PANEL, call->weights.outputs - panel * PANEL); i++) {
        const i64 output = panel * PANEL + i, column = first_column + i;
        if (is_quantised(call->weights.element)) pack_codes(call, column, output);
        else copy_column(&call->weights, column, row(call->source, output), true);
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
    const Weights *w = &call->weights;
    for (i64 t = tokens.first; t < tokens.end; t++) {
        const i64 nth = at(call->ids, t) - call->first;
        if (nth < 0 || nth >= w->outputs)
            memset(row(call->out, t), 0, w->inputs * size_of(w->dtype));
        else if (is_quantised(w->element)) unpack_codes(w, nth, row(call->out, t));
        else copy_column(w, nth, row(call->out, t), false);
    }
}

static Error embed(const void *arguments) {
    const Embed *call = arguments;
    for (i64 t = 0; t < call->tokens; t++)
        if (at(call->ids, t) < 0 || at(call->ids, t) >= call->total)
            return "a token id is outside the vocabulary";
    for_row_groups(embed_rows, call, call->tokens);
    return NULL;
}
