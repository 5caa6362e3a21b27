#include "step.h"

enum { MOST_REMEMBERED = 16 };

// All that a check depends on, beside the indices themselves.
typedef struct {
    const Step *step;
    i64 rows, window, blocks, block_size;
} Checked;

static Checked checked[MOST_REMEMBERED];  // guarded by the pool's lock
static i64 remembered;

void forget_checked_steps(void) { remembered = 0; }

static bool was_checked(Checked wanted) {
    for (const Checked *each = checked; each < checked + remembered; each++)
        if (each->step == wanted.step && each->rows == wanted.rows &&
            each->window == wanted.window && each->blocks == wanted.blocks &&
            each->block_size == wanted.block_size)
            return true;
    return false;
}

Error check_query(Sequence sequence, i64 rows) {
    if (sequence.first_token < 0 || sequence.tokens < 0 ||
        sequence.first_token + sequence.tokens > rows)
        return "a query is outside q";
    return sequence.tokens && sequence.cached < 0 ? "a sequence is shorter than its query" : NULL;
}

static Error check_sequence(const Layer *layer, i64 s, i64 rows, i64 window) {
    const Step *step = layer->step;
    const Sequence sequence = sequence_at(step, s);
    Error error = check_query(sequence, rows);
    if (error || !sequence.tokens) return error;
    if (sequence.cached + sequence.tokens > step->table_width * layer->block_size)
        return "a sequence is longer than its block table";

    const i64 first_key = window ? max(sequence.cached + 1 - window, 0) : 0;
    const i64 end = ceil_div(sequence.cached + sequence.tokens, layer->block_size);
    for (i64 i = first_key / layer->block_size; i < end; i++) {
        const i64 block = at(step->block_table, s * step->table_step + i);
        if (block < 0 || block >= layer->blocks) return "a block is outside the cache";
    }
    return NULL;
}

Error check_step(const Layer *layer, i64 rows, i64 window) {
    const Checked wanted = {layer->step, rows, window, layer->blocks, layer->block_size};
    if (was_checked(wanted)) return NULL;
    for (i64 s = 0; s < layer->step->sequences; s++) {
        Error error = check_sequence(layer, s, rows, window);
        if (error) return error;
    }
    if (remembered < MOST_REMEMBERED) checked[remembered++] = wanted;
    return NULL;
}

Error check_selected(const Layer *layer, Rows selected) {
    for (i64 s = 0; s < layer->step->sequences; s++) {
        const Sequence sequence = sequence_at(layer->step, s);
        for (i64 t = 0; t < sequence.tokens; t++) {
            const int32_t *keys = (const int32_t *)row(selected, sequence.first_token + t);
            const i64 position = sequence.cached + t, count = min(position + 1, layer->index_topk);
            for (i64 i = 0; i < count; i++)
                if (keys[i] < 0 || keys[i] > position) return "a selected key is not visible";
        }
    }
    return NULL;
}
