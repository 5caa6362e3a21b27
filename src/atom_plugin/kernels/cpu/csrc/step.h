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

Error check_query(Sequence sequence, i64 rows);
// Checks the sequences against a q of `rows`, and each block in which a token may see a key.
// `window` is how many keys that is, or 0 for all.
Error check_step(const Layer *layer, i64 rows, i64 window);
// After `check_step`.
Error check_selected(const Layer *layer, Rows selected);

// Layers alike are checked only once in a run of calls, during which no op writes a step's indices.
// The host may rewrite them before the next run, so each starts with this.
void forget_checked_steps(void);
