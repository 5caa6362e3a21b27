// The sparse indexer: scores each token's keys, and selects the best.
//
// Tokens are taken in waves whose scores fit a fixed workspace, however long the chunk.
#pragma once
#include "segment.h"
#include "step.h"

enum {
    WAVE_SCORES = 4 << 20,
    WAVE_RUNS = 256,
    RUN_ROWS = 2 * MAX_INDEX_HEADS,  // query heads that share one packing of the keys
    RADIX_BITS = 11,
};

// Neighbouring tokens of one sequence.
typedef struct {
    i64 sequence, first_token, first_position, tokens;
    i64 stride;  // between two tokens' scores: whole segments
    float *scores;
} Run;

typedef struct {
    const Select *call;
    Run runs[WAVE_RUNS];
    i64 count, parts, run_tokens;
} Wave;

static void score_token(const Layer *layer, float *totals, const char *queries,
                        const float *weights, const Segment *segment, i64 count, Lines *lines) {
    ALIGNED float scores[TILE_ROWS][SEGMENT];
    memset(totals, 0, count * sizeof *totals);
    for (i64 head = 0; head < layer->heads; head += TILE_ROWS) {
        const i64 height = min(TILE_ROWS, layer->heads - head);
        const char *tile = queries + head * staged_query_bytes(layer);
        score_keys(layer, scores, tile, height, segment, count, lines);
        for (i64 r = 0; r < height; r++)
            for (i64 i = 0; i < count; i += LANES) {
                vec positive = larger((vec){0}, load(scores[r] + i));
                store(totals + i, madd(positive, splat(weights[head + r]), load(totals + i)));
            }
    }
}

static void score_part(const void *job, i64 task) {
    ALIGNED char queries[RUN_ROWS * MAX_HEAD_DIM * 4];
    Segment segment;
    SegmentRows located[2];
    LineList list;
    const Wave *wave = job;
    const Run *run = &wave->runs[task / wave->parts];
    const Layer *layer = &wave->call->layer;
    const i64 heads = layer->heads, query_bytes = staged_query_bytes(layer);
    const Range keys = {0, run->first_position + run->tokens};
    const Range own = part_of(run->stride / SEGMENT, wave->parts, task % wave->parts);
    if (own.first == own.end) return;

    for (i64 t = 0; t < run->tokens; t++)
        for (i64 head = 0; head < heads; head++) {
            const i64 first = head - head % TILE_ROWS;
            const char *query = row(wave->call->q, run->first_token + t);
            stage_row(panel_dtype_of(layer->dtype), queries + (t * heads + first) * query_bytes,
                      head - first, min(TILE_ROWS, heads - first), layer->dtype,
                      query + head * layer->head_dim * size_of(layer->dtype), layer->head_dim);
        }
    locate_segment(&located[own.first % 2], layer, run->sequence, 0, own.first, keys);
    for (i64 s = own.first; s < own.end; s++) {
        SegmentRows *upcoming = &located[(s + 1) % 2];
        upcoming->count = 0;
        if (s + 1 < own.end) locate_segment(upcoming, layer, run->sequence, 0, s + 1, keys);
        pack_segment(layer, &segment, &located[s % 2]);
        Lines lines = list_lines(list, layer, upcoming);
        for (i64 t = 0; t < run->tokens; t++)
            score_token(layer, run->scores + t * run->stride + s * SEGMENT,
                        queries + t * heads * query_bytes,
                        (const float *)row(wave->call->weights, run->first_token + t), &segment,
                        located[s % 2].count, &lines);
    }
}

// Turns scores into integers in the same order, with NaN as low as -inf, and -0 as 0.
INLINE const uint32_t *as_ranks(float *scores, i64 count) {
    for (i64 i = 0; i < count; i += LANES) {
        vec score = larger(load(scores + i), splat(-INFINITY)) + 0.0f;
        store(scores + i, (vec)((words)score ^ ((words)((mask)score >> 31) | 0x80000000)));
    }
    return (const uint32_t *)scores;
}

// Finds the lowest rank that is kept, a digit at a time, and then keeps keys in their order.
static void keep_best(int32_t *selected, i64 index_topk, const uint32_t *ranks, i64 count) {
    uint32_t floor = 0, known = 0;
    i64 ties = index_topk;  // how many to take of those that agree with `floor` so far
    for (int shift = 2 * RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        uint32_t counts[1 << RADIX_BITS] = {0}, digits = (1 << RADIX_BITS) - 1, digit = digits;
        for (i64 i = 0; i < count; i++)
            if ((ranks[i] & known) == floor) counts[ranks[i] >> shift & digits]++;
        for (; counts[digit] < ties; digit--) ties -= counts[digit];
        floor |= digit << shift, known |= digits << shift;
    }
    for (i64 i = 0; i < count; i++)
        if (ranks[i] > floor || (ranks[i] == floor && ties-- > 0)) *selected++ = i;
}

static void select_token(const void *job, i64 task) {
    const Wave *wave = job;
    const Run *run = &wave->runs[task / wave->run_tokens];
    const i64 t = task % wave->run_tokens, count = run->first_position + t + 1;
    if (t >= run->tokens) return;
    keep_best((int32_t *)row(wave->call->selected, run->first_token + t), wave->call->layer.index_topk,
              as_ranks(run->scores + t * run->stride, count), count);
}

static void finish_wave(Wave *wave) {
    if (!wave->count) return;
    wave->parts = ceil_div(2 * pool_threads(), wave->count);
    pool_run(score_part, wave, wave->count * wave->parts);
    pool_run(select_token, wave, wave->count * wave->run_tokens);
    wave->count = 0;
}

static Error select_keys(const void *arguments) {
    const Select *call = arguments;
    const Layer *layer = &call->layer;
    Error error = check_step(layer, call->tokens, 0);
    if (error) return error;
    i64 longest = 0;
    for (i64 s = 0; s < layer->step->sequences; s++) {
        Sequence sequence = sequence_at(layer->step, s);
        const i64 length = sequence.tokens ? sequence.cached + sequence.tokens : 0;
        longest = max(longest, round_up(length, SEGMENT));
    }
    const i64 capacity = max(WAVE_SCORES, longest);
    float *workspace = pool_workspace(capacity * sizeof(float)), *unused = workspace;
    if (!workspace) return OUT_OF_MEMORY;
    Wave wave = {.call = call};
    wave.run_tokens = min(RUN_ROWS / layer->heads, capacity / max(longest, 1));

    for (i64 s = 0; s < layer->step->sequences; s++) {
        Sequence sequence = sequence_at(layer->step, s);
        i64 t = 0;
        for (; t < sequence.tokens && sequence.cached + t < layer->index_topk; t++) {  // it keeps them all
            int32_t *selected = (int32_t *)row(call->selected, sequence.first_token + t);
            for (i64 i = 0; i < layer->index_topk; i++) selected[i] = i <= sequence.cached + t ? i : -1;
        }
        for (; t < sequence.tokens; t += wave.run_tokens) {
            const i64 tokens = min(wave.run_tokens, sequence.tokens - t);
            const i64 stride = round_up(sequence.cached + t + tokens, SEGMENT);
            if (wave.count == WAVE_RUNS || unused - workspace + tokens * stride > capacity)
                finish_wave(&wave), unused = workspace;
            wave.runs[wave.count++] =
                (Run){s, sequence.first_token + t, sequence.cached + t, tokens, stride, unused};
            unused += tokens * stride;
        }
    }
    finish_wave(&wave);
    return NULL;
}
