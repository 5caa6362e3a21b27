// Adds each token's low-rank update: out += scale * B (A x), with the A and B of the token's slot.
// Both products are summed in input order, so a token's neighbours cannot change its bits.
#pragma once
#include "convert.h"

enum { LORA_ROWS = LANES == 16 ? 12 : 8, FEW_LORA_ROWS = 4, LORA_INPUTS = MAX_LORA_RANK };

// Tokens that have one slot.
typedef struct {
    i64 slot, count, tokens[LORA_ROWS];
} LoraGroup;

typedef struct {
    const Lora *call;
    const LoraGroup *groups;
} LoraJob;

// A group's inputs to one product: in bf16 for the instruction that takes it, and otherwise fp32.
// Rows are padded, so that they fall in different cache sets.
typedef char LoraInputs[LORA_ROWS][LORA_INPUTS * sizeof(float) + CACHE_LINE];

INLINE int lora_input_dtype(int dtype) { return HAS_BF16_DOT && dtype == BF16 ? BF16 : F32; }

// Of a vector of outputs, from an input on. In bf16, a word holds the weights of two inputs.
INLINE const char *lora_weights(const int dtype, const char *panels, i64 inputs, i64 output,
                                i64 input) {
    const i64 pair = dtype == BF16 ? 2 : 1;
    const i64 start = (output / PANEL * round_up(inputs, pair) + input) * PANEL;
    return panels + (start + output % PANEL * pair) * size_of(dtype);
}

INLINE vec splat_word(const char *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vec)((words){0} + word);
}

INLINE void add_products(const int dtype, const int rows, vec *sums, const char *weights,
                         LoraInputs x, i64 inputs) {
    const i64 pair = dtype == BF16 ? 2 : 1, size = size_of(lora_input_dtype(dtype));
    for (i64 i = 0; i < inputs; i += pair, weights += pair * PANEL * size_of(dtype)) {
        const vec w = widen(dtype == BF16 ? F32 : dtype, weights);
        __builtin_prefetch(weights + 32 * CACHE_LINE);
        UNROLL for (int t = 0; t < rows; t++) {
            const vec first = splat_word(x[t] + i * size);
            if (lora_input_dtype(dtype) == BF16) sums[t] = bf16_dot(w, first, sums[t]);
            else if (dtype != BF16) sums[t] = madd(w, first, sums[t]);
            else
                sums[t] = madd((vec)((words)w & 0xffff0000), splat_word(x[t] + (i + 1) * size),
                               madd((vec)((words)w << 16), first, sums[t]));
        }
    }
}

INLINE void shrink(const int dtype, const int rows, LoraInputs shrunk, const Lora *call,
                   const LoraGroup *group, i64 rank) {
    ALIGNED LoraInputs x;
    vec partial[MAX_LORA_RANK / LANES][LORA_ROWS];
    const i64 inputs = call->inputs, staged = lora_input_dtype(dtype);
    for (i64 first = 0; first < inputs; first += LORA_INPUTS) {
        const i64 count = min(LORA_INPUTS, inputs - first);
        for (int t = 0; t < rows; t++) {  // A short group repeats its last token.
            const char *source = row(call->x, group->tokens[min(t, group->count - 1)]);
            if (staged == BF16)
                for (i64 i = 0; i < 2 * count; i += sizeof(vec))
                    store(x[t] + i, get_bytes(source, 2 * first + i, 2 * inputs));
            else
                for (i64 i = 0; i < count; i += LANES)
                    store(x[t] + i * sizeof(float), get(dtype, source, first + i, inputs));
        }
        for (i64 r = 0; r < rank; r += LANES) {
            const char *a = lora_weights(dtype, row(call->a, group->slot), inputs, r, first);
            vec sums[LORA_ROWS];
            UNROLL for (int t = 0; t < rows; t++) sums[t] = first ? partial[r / LANES][t] : (vec){0};
            add_products(dtype, rows, sums, a, x, count);
            UNROLL for (int t = 0; t < rows; t++) partial[r / LANES][t] = sums[t];
        }
    }
    for (i64 r = 0; r < rank; r += LANES)
        for (int t = 0; t < rows; t++)
            narrow(staged, shrunk[t] + r * size_of(staged), partial[r / LANES][t]);
}

INLINE void expand(const int dtype, const int rows, LoraInputs shrunk, const Lora *call,
                   const LoraGroup *group, i64 rank) {
    const i64 outputs = call->outputs, count = group->count;
    const vec scale = splat(call->scales[group->slot]);
    char *out[LORA_ROWS];
    for (int t = 0; t < rows; t++) out[t] = row(call->out, group->tokens[min(t, count - 1)]);
    for (i64 column = 0; column < outputs; column += LANES) {
        const char *b = lora_weights(dtype, row(call->b, group->slot), rank, column, 0);
        vec sums[LORA_ROWS];
        UNROLL for (int t = 0; t < rows; t++) sums[t] = (vec){0};
        add_products(dtype, rows, sums, b, shrunk, rank);
        UNROLL for (int t = 0; t < rows; t++)
            if (t < count) {
                __builtin_prefetch(out[t] + column * size_of(dtype) + 4 * CACHE_LINE, 1);
                const vec before = get(dtype, out[t], column, outputs);
                put(dtype, out[t], column, outputs, madd(sums[t], scale, before));
            }
    }
}

INLINE void update_rows(const int dtype, const int rows, const Lora *call, const LoraGroup *group) {
    ALIGNED LoraInputs shrunk;
    shrink(dtype, rows, shrunk, call, group, call->ranks[group->slot]);
    expand(dtype, rows, shrunk, call, group, call->ranks[group->slot]);
}

INLINE void update_group_as(const int dtype, const Lora *call, const LoraGroup *group) {
    if (group->count > FEW_LORA_ROWS) update_rows(dtype, LORA_ROWS, call, group);
    else update_rows(dtype, FEW_LORA_ROWS, call, group);
}

static void update_group(const void *job, i64 task) {
    const Lora *call = ((const LoraJob *)job)->call;
    const LoraGroup *group = ((const LoraJob *)job)->groups + task;
    if (call->dtype == BF16) update_group_as(BF16, call, group);
    else if (call->dtype == F16) update_group_as(F16, call, group);
    else update_group_as(F32, call, group);
}

static Error lora(const void *arguments) {
    const Lora *call = arguments;
    const i64 most = call->tokens / LORA_ROWS + call->slots;
    LoraGroup *groups = pool_workspace(most * sizeof(LoraGroup) + call->slots * sizeof(LoraGroup *));
    if (!groups) return OUT_OF_MEMORY;
    LoraGroup **filling = (LoraGroup **)(groups + most);  // for each slot
    for (i64 slot = 0; slot < call->slots; slot++) filling[slot] = NULL;
    i64 count = 0;
    for (i64 t = 0; t < call->tokens; t++) {
        const i64 slot = call->token_slots[t];
        if (slot >= call->slots) return "an adapter's slot is out of range";
        if (slot < 0 || !call->ranks[slot]) continue;
        if (!filling[slot] || filling[slot]->count == LORA_ROWS)
            *(filling[slot] = &groups[count++]) = (LoraGroup){.slot = slot};
        filling[slot]->tokens[filling[slot]->count++] = t;
    }
    if (count) pool_run(update_group, &(LoraJob){call, groups}, count);
    return NULL;
}
