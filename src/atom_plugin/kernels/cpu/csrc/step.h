// A step's sequences, and the checks on every index that an op will follow.
#pragma once
#include "common.h"

typedef struct {
    i64 first_token, tokens, cached;
} Sequence;

INLINE Sequence sequence_at(const Step *step, i64 s) {
    i64 first = at(step->query_start, s), tokens = at(step->query_start, s + 1) - first;
    return (Sequence){first, tokens, at(step->seq_lens, s) - tokens};
}

static Error check_sequence(const Layer *layer, Sequence sequence, i64 rows) {
    if (sequence.first_token < 0 || sequence.tokens < 0 ||
        sequence.first_token + sequence.tokens > rows)
        return "a query is outside q";
    if (!sequence.tokens) return NULL;
    if (sequence.cached < 0) return "a sequence is shorter than its query";
    if (sequence.cached + sequence.tokens > layer->step->table_width * layer->block_size)
        return "a sequence is longer than its block table";
    return NULL;
}

INLINE Error check_blocks(const Layer *layer, i64 s, Range keys) {
    const i64 end = ceil_div(keys.end, layer->block_size);
    for (i64 i = keys.first / layer->block_size; i < end; i++) {
        i64 block = at(layer->step->block_table, s * layer->step->table_step + i);
        if (block < 0 || block >= layer->blocks) return "a block is outside the cache";
    }
    return NULL;
}

// It looks at no more blocks than keys are selected, so that its cost too is bounded.
static Error check_selected(const Layer *layer, i64 s, Sequence sequence, Rows selected) {
    const i64 seq_len = sequence.cached + sequence.tokens;
    const bool each = sequence.tokens * layer->index_topk < seq_len / layer->block_size;
    Error error = each ? NULL : check_blocks(layer, s, (Range){0, seq_len});
    for (i64 t = 0; t < sequence.tokens && !error; t++) {
        const int32_t *keys = (const int32_t *)row(selected, sequence.first_token + t);
        for (i64 i = 0; i < min(sequence.cached + t + 1, layer->index_topk) && !error; i++)
            if (keys[i] < 0 || keys[i] > sequence.cached + t)
                error = "a selected key is not visible";
            else if (each) error = check_blocks(layer, s, (Range){keys[i], keys[i] + 1});
    }
    return error;
}
