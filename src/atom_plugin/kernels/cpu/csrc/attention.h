// Causal attention of a group of query rows over the paged cache, for prefill and decode alike.
//
// Each segment of keys gives a row a softmax of its own, and these are merged in key order. So the
// result is the same whether one thread walks the segments or several share them.
#pragma once
#include "segment.h"
#include "step.h"

enum { GROUP_ROWS = 96 };  // query rows that share one packing of the keys

// Query rows of one sequence that read one KV head. Row r is token r / heads-per-KV-head.
typedef struct {
    i64 sequence, kv_head;
    i64 first_token, first_position;  // of the sequence's row 0
    Range rows;
    bool is_poisoned;  // it was split, and a row came out infinite or NaN
} Group;

// A row's softmax over some keys, not yet divided by its total.
typedef struct {
    float peak, total;
    ALIGNED float sums[];
} Partial;

typedef struct {
    const Attend *call;
    i64 heads_per_kv, features, partial_bytes;  // the features are a value's, padded
} Attention;

INLINE Partial *partial_at(const Attention *job, char *partials, i64 i) {
    return (Partial *)(partials + i * job->partial_bytes);
}

INLINE char *head_of(const Attention *job, const Group *group, Rows rows, i64 r, i64 width) {
    const Layer *layer = &job->call->layer;
    i64 head = group->kv_head * job->heads_per_kv + r % job->heads_per_kv;
    return row(rows, group->first_token + r / job->heads_per_kv) +
           head * width * size_of(layer->dtype);
}

// Positions, or with an index_topk, places in the token's selection.
INLINE Range visible_from(const Layer *layer, i64 position) {
    if (layer->index_topk) return (Range){0, min(position + 1, layer->index_topk)};
    return (Range){layer->sliding_window ? max(position + 1 - layer->sliding_window, 0) : 0, position + 1};
}

// The keys that any of these rows can see.
INLINE Range visible(const Attention *job, const Group *group, Range rows) {
    const Layer *layer = &job->call->layer;
    i64 first = group->first_position + rows.first / job->heads_per_kv;
    i64 last = group->first_position + (rows.end - 1) / job->heads_per_kv;
    return (Range){visible_from(layer, first).first, visible_from(layer, last).end};
}

INLINE Range segments_of(Range keys) {
    return (Range){keys.first / SEGMENT, ceil_div(keys.end, SEGMENT)};
}

INLINE Range segments_seen(const Attention *job, const Group *group) {
    return segments_of(visible(job, group, group->rows));
}

// Leaves only the scores in `seen`, of the `count`, and returns the highest.
INLINE float hide_unseen(float *scores, i64 count, Range seen) {
    if (seen.first > 0 || seen.end < count)
        for (i64 i = 0; i < count; i += LANES) {
            mask within = first_lanes(seen.end - i) & ~first_lanes(seen.first - i);
            store(scores + i, choose(within, load(scores + i), splat(-INFINITY)));
        }
    vec peak = splat(-INFINITY);
    for (i64 i = 0; i < count; i += 2 * LANES)
        peak = larger(peak, larger(load(scores + i), load(scores + i + LANES)));
    return max_of(peak);
}

// Stages the scores' weights as a row of a tile with `height`, and returns their total.
INLINE float weigh(i64 dtype, char *staged, i64 height, const float *scores, i64 count, float peak,
                   float scale) {
    const vec shift = splat(peak == -INFINITY ? 0 : peak), rate = splat(scale * (float)M_LOG2E);
    vec total = {0};
    for (i64 i = 0; i < count; i += CHUNK, staged += height * staged_chunk_bytes(dtype))
        UNROLL for (int j = 0; j < CHUNK; j += LANES) {
            vec weight = decay(load(scores + i + j) - shift, rate);
            total += weight;
            put(staged_dtype(dtype), staged, j, CHUNK, weight);
        }
    return sum_of(total);
}

// The partials of a tile of rows over one segment.
static void attend_tile(const Attention *job, const Group *group, Range rows, const char *queries,
                        const Segment *segment, i64 start, i64 count, char *partials,
                        Lines *lines) {
    ALIGNED float scores[TILE_ROWS][SEGMENT], weights[TILE_ROWS * SEGMENT];
    const Layer *layer = &job->call->layer;
    const i64 height = rows.end - rows.first, value_dtype = panel_dtype_of(layer->dtype);
    score_keys(layer, scores, queries, height, segment, count, lines);

    const float scale = layer->scale * layer->key_scale;
    if (layer->soft_cap)  // The scores are not scaled yet, so neither is their cap.
        for (i64 r = 0; r < height; r++)
            for (i64 i = 0; i < count; i += LANES)
                store(scores[r] + i, soft_cap(load(scores[r] + i), layer->soft_cap / scale));
    i64 position = group->first_position + rows.first / job->heads_per_kv;
    // Apart, so that no row waits for its own peak.
    float peaks[TILE_ROWS];
    for (i64 r = 0, head = rows.first % job->heads_per_kv; r < height; r++) {
        Range keys = visible_from(layer, position);
        peaks[r] = hide_unseen(scores[r], count, (Range){keys.first - start, keys.end - start});
        if (++head == job->heads_per_kv) head = 0, position++;
    }
    for (i64 r = 0; r < height; r++) {
        Partial *partial = partial_at(job, partials, r);
        char *staged = (char *)weights + r * staged_chunk_bytes(value_dtype);
        partial->peak = peaks[r] * scale;
        partial->total = weigh(value_dtype, staged, height, scores[r], count, peaks[r], scale);
    }

    Tile pv = {.rows = (char *)weights, .panels = segment->values,
               .panel_bytes = value_panel_bytes(layer), .chunks = count / CHUNK,
               .sums = partial_at(job, partials, 0)->sums, .sums_step = job->partial_bytes / 4,
               .lines = lines};
    multiply_panels(value_dtype, height, pv, job->features);
}

INLINE void merge(const Attention *job, Partial *into, const Partial *next) {
    if (next->total == 0) return;  // the row sees none of its keys
    if (into->total == 0) return (void)memcpy(into, next, job->partial_bytes);
    bool rises = next->peak > into->peak;
    vec fade = exponential(splat(-fabsf(next->peak - into->peak)));
    const Partial *high = rises ? next : into, *low = rises ? into : next;
    for (i64 i = 0; i < job->features; i += LANES)
        store(into->sums + i, madd(load(low->sums + i), fade, load(high->sums + i)));
    into->total = low->total * fade[0] + high->total;
    into->peak = high->peak;
}

// Returns whether the row is finite.
INLINE bool write_row(const Attention *job, const Group *group, i64 r, const Partial *partial) {
    const Layer *layer = &job->call->layer;
    char *out = head_of(job, group, job->call->out, r, layer->value_dim);
    float total = partial->total;
    if (job->call->sinks) {
        float sink = job->call->sinks[group->kv_head * job->heads_per_kv + r % job->heads_per_kv];
        total += exponential(splat(sink - partial->peak))[0];
    }
    float scale = (float)layer->value_scale / total;
    vec zeros = {0};
    for (i64 i = 0; i < layer->value_dim; i += LANES) {
        vec v = load(partial->sums + i) * scale;
        put(layer->dtype, out, i, layer->value_dim, v);
        zeros += v - v;
    }
    return sum_of(zeros) == 0;
}

static void locate(const Attention *job, const Group *group, SegmentRows *rows, i64 segment) {
    const Layer *layer = &job->call->layer;
    const Range keys = visible(job, group, group->rows);
    const i64 sequence = group->sequence, head = group->kv_head;
    if (!layer->index_topk) return locate_segment(rows, layer, sequence, head, segment, keys);
    const i64 token = group->first_token + group->rows.first / job->heads_per_kv;
    const int32_t *selected = (const int32_t *)row(job->call->selected, token);
    locate_selected(rows, layer, sequence, head, segment, selected, keys.end);
}

// Where this thread's next task is likely to start.
typedef struct {
    const Group *group;  // or NULL
    i64 segment;
} Next;

// Walks `segments`. Their partials are merged into `merged`, or else kept in `apart`, as
// [segment][row].
static void walk(const Attention *job, const Group *group, Range segments, char *merged,
                 char *apart, Next next) {
    ALIGNED char queries[GROUP_ROWS * MAX_HEAD_DIM * 4];
    ALIGNED char partials[TILE_ROWS * (sizeof(Partial) + MAX_HEAD_DIM * 4)];
    Segment segment;
    SegmentRows located[2];
    LineList list;
    const Layer *layer = &job->call->layer;
    const i64 key_dtype = panel_dtype_of(layer->dtype), first = group->rows.first;
    const i64 query_bytes = staged_query_bytes(layer);
#define FOR_TILES(tile)                                                              \
    for (Range tile = {first, min(first + TILE_ROWS, group->rows.end)}; tile.first < tile.end; \
         tile = (Range){tile.end, min(tile.end + TILE_ROWS, group->rows.end)})

    FOR_TILES(tile)
        for (i64 r = tile.first; r < tile.end; r++)
            stage_row(key_dtype, queries + (tile.first - first) * query_bytes, r - tile.first,
                      tile.end - tile.first, layer->dtype,
                      head_of(job, group, job->call->q, r, layer->head_dim), layer->head_dim);

    locate(job, group, &located[segments.first % 2], segments.first);
    for (i64 s = segments.first; s < segments.end; s++) {
        SegmentRows *upcoming = &located[(s + 1) % 2];
        upcoming->count = 0;
        if (s + 1 < segments.end) locate(job, group, upcoming, s + 1);
        else if (next.group) locate(job, next.group, upcoming, next.segment);
        pack_segment(layer, &segment, &located[s % 2]);
        Lines lines = list_lines(list, layer, upcoming);
        FOR_TILES(tile) {
            i64 count = round_up(min(visible(job, group, tile).end - s * SEGMENT, SEGMENT), CHUNK);
            i64 r = tile.first - first, nth = (s - segments.first) * length(group->rows) + r;
            char *to = merged ? partials : (char *)partial_at(job, apart, nth);
            if (count <= 0) {
                for (i64 i = 0; i < length(tile); i++) partial_at(job, to, i)->total = 0;
                continue;
            }
            const char *staged = queries + r * query_bytes;
            attend_tile(job, group, tile, staged, &segment, s * SEGMENT, count, to, &lines);
            for (i64 i = 0; merged && i < tile.end - tile.first; i++)
                merge(job, partial_at(job, merged, r + i), partial_at(job, partials, i));
        }
    }
#undef FOR_TILES
}

// Returns whether every row is finite.
static bool attend_rows(const Attention *job, const Group *group, Next next) {
    ALIGNED char merged[GROUP_ROWS * (sizeof(Partial) + MAX_HEAD_DIM * 4)];
    const i64 rows = group->rows.end - group->rows.first;
    for (i64 r = 0; r < rows; r++) memset(partial_at(job, merged, r), 0, job->partial_bytes);
    walk(job, group, segments_seen(job, group), merged, NULL, next);
    bool finite = true;
    for (i64 r = 0; r < rows; r++)
        finite &= write_row(job, group, group->rows.first + r, partial_at(job, merged, r));
    return finite;
}

// A zero weight does not hide an infinite value, so this keeps each token from its neighbours' keys.
static void attend_token_by_token(const Attention *job, Group group) {
    const Range all = group.rows;
    if (all.first / job->heads_per_kv == (all.end - 1) / job->heads_per_kv) return;
    for (i64 r = all.first; r < all.end; r = group.rows.end) {
        group.rows = (Range){r, min(round_up(r + 1, job->heads_per_kv), all.end)};
        attend_rows(job, &group, (Next){0});
    }
}
