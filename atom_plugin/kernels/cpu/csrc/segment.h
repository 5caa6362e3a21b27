// Gathers one head's keys and values from the paged cache into panels, a segment at a time.
#pragma once
#include "rotary.h"
#include "tile.h"

// Segments start at multiples of this, however a request was chunked or batched.
enum { SEGMENT = 128 };

typedef struct {
    ALIGNED char keys[SEGMENT * MAX_HEAD_DIM * 4];    // inputs are features, outputs are keys
    ALIGNED char values[SEGMENT * MAX_HEAD_DIM * 4];  // inputs are keys, outputs are features
} Segment;

// Where a segment's rows are. Keys that no query may see are zeros: their memory may hold anything.
typedef struct {
    const char *keys[SEGMENT], *values[SEGMENT];
    i64 count;  // whole chunks
} SegmentRows;

INLINE i64 key_panel_dtype(i64 dtype) { return dtype == BF16 ? BF16 : F32; }
INLINE i64 value_panel_dtype(i64 dtype) { return staged_dtype(dtype); }

INLINE i64 key_panel_bytes(const Layer *layer) {
    return round_up(layer->head_dim, CHUNK) * PANEL * size_of(key_panel_dtype(layer->dtype));
}

INLINE i64 value_panel_bytes(const Layer *layer) {
    return SEGMENT * PANEL * size_of(value_panel_dtype(layer->dtype));
}

static const ALIGNED char NO_KEY[MAX_HEAD_DIM * 4];

// Here a segment is that many of the keys that a token has selected.
static void locate_selected(SegmentRows *rows, const Layer *layer, i64 sequence, i64 head,
                            i64 segment, const int32_t *selected, i64 count) {
    const i64 start = segment * SEGMENT, end = min(count - start, SEGMENT);
    const uint32_t size = layer->block_size;
    rows->count = round_up(end, CHUNK);
    for (i64 i = 0; i < end; i++) {
        uint32_t position = selected[start + i];
        i64 block = at(layer->step->block_table, sequence * layer->step->table_step + position / size);
        rows->keys[i] = page_row(&layer->keys, block, head, position % size);
        rows->values[i] = page_row(&layer->values, block, head, position % size);
    }
    for (i64 i = end; i < rows->count; i++) rows->keys[i] = rows->values[i] = NO_KEY;
}

// `wanted` is in absolute positions, and must overlap the segment.
static void locate_segment(SegmentRows *rows, const Layer *layer, i64 sequence, i64 head,
                           i64 segment, Range wanted) {
    const i64 start = segment * SEGMENT;
    const i64 first = max(wanted.first - start, 0), end = min(wanted.end - start, SEGMENT);
    rows->count = round_up(end, CHUNK);
    i64 entry = sequence * layer->step->table_step + (start + first) / layer->block_size;
    i64 offset = (start + first) % layer->block_size, i = 0;
    for (; i < first; i++) rows->keys[i] = rows->values[i] = NO_KEY;
    for (; i < end; entry++, offset = 0) {
        i64 block = at(layer->step->block_table, entry);
        const char *key = page_row(&layer->keys, block, head, offset);
        const char *value = page_row(&layer->values, block, head, offset);
        for (i64 stop = min(end, i + layer->block_size - offset); i < stop; i++) {
            rows->keys[i] = key, key += layer->keys.token_stride;
            rows->values[i] = value, value += layer->values.token_stride;
        }
    }
    for (; i < rows->count; i++) rows->keys[i] = rows->values[i] = NO_KEY;
}

// While some rows are packed, those this far on are fetched: one line for each that is read, since
// a CPU drops prefetches that come in a burst.
enum { ROWS_AHEAD = 16 };

INLINE void pack_keys(const int dtype, const Layer *layer, char *panels, i64 first,
                      const char *const *keys, const char *const *ahead) {
    const i64 features = layer->head_dim;
    const i64 per_word = dtype == BF16 ? 2 : 1;
    char *to = panels + column_offset(F32, key_panel_bytes(layer), first);
    for (i64 f = 0; f < round_up(features, CHUNK); f += LANES * per_word) {
        vec square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
            const char *key = keys[i];
            square[i] =
                dtype == BF16 ? get_bytes(key, f * 2, features * 2) : get(dtype, key, f, features);
        }
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++, to += PANEL * 4) {
            store(to, square[i]);
            __builtin_prefetch(ahead[i] + f * size_of(dtype), 0, 2);
        }
    }
}

INLINE void pack_values(const int dtype, const Layer *layer, char *panels, i64 first,
                        const char *const *values, const char *const *ahead) {
    const i64 features = layer->value_dim;
    for (i64 f = 0; f < round_up(features, UNIT); f += LANES) {
        char *to = panels + column_offset(F32, value_panel_bytes(layer), f) +
                   first / 2 * pair_bytes(value_panel_dtype(dtype));
        UNROLL for (int i = 0; i < LANES; i += 2, to += pair_bytes(value_panel_dtype(dtype))) {
            vec even = get(dtype, values[i], f, features);
            vec odd = get(dtype, values[i + 1], f, features);
            // In 16 bits a line lasts for two rounds of f, so the two rows take turns.
            __builtin_prefetch(ahead[i + f / LANES % 2] + f * size_of(dtype), 0, 2);
            if (uses_dot(dtype)) store(to, (vec)((words)even >> 16 | (words)odd));
            else store(to, even), store(to + PANEL * 4, odd);
        }
    }
}

// LANES rows of an FP8 cache, in the layer's dtype.
typedef struct {
    ALIGNED char memory[LANES][MAX_HEAD_DIM * 4];
    const char *rows[LANES];
} Decoded;

INLINE const char *const *decode_rows(const int dtype, Decoded *decoded, const char *const *rows,
                                      i64 features) {
    for (int i = 0; i < LANES; i++) {
        decode_fp8_row(dtype, decoded->memory[i], rows[i], features);
        decoded->rows[i] = decoded->memory[i];
    }
    return decoded->rows;
}

INLINE void pack_segment_as(const int dtype, const Layer *layer, Segment *segment,
                            const SegmentRows *rows, const SegmentRows *upcoming) {
    Decoded decoded;
    const bool coded = layer->cache_dtype == FP8;
    for (i64 first = 0; first < rows->count; first += LANES) {
        const SegmentRows *ahead = rows;
        i64 next = first + ROWS_AHEAD;
        if (next >= rows->count && upcoming->count) ahead = upcoming, next -= rows->count;
        else if (next >= rows->count) next = first;
        const char *const *keys = rows->keys + first, *const *values = rows->values + first;
        if (coded) keys = decode_rows(dtype, &decoded, keys, layer->head_dim);
        pack_keys(dtype, layer, segment->keys, first, keys, ahead->keys + next);
        if (layer->values.data == layer->keys.data) values = keys;
        else if (coded) values = decode_rows(dtype, &decoded, values, layer->value_dim);
        pack_values(dtype, layer, segment->values, first, values, ahead->values + next);
    }
}

static void pack_segment(const Layer *layer, Segment *segment, const SegmentRows *rows,
                         const SegmentRows *upcoming) {
    if (layer->dtype == BF16) pack_segment_as(BF16, layer, segment, rows, upcoming);
    else if (layer->dtype == F16) pack_segment_as(F16, layer, segment, rows, upcoming);
    else pack_segment_as(F32, layer, segment, rows, upcoming);
}

static void multiply_panels(i64 dtype, i64 rows, Tile tile, i64 outputs) {
    const char *panels = tile.panels;
    tile.upcoming = panels;
    for (i64 column = 0, width; column < outputs; column += width, tile.sums += width) {
        width = strip_width(rows, outputs - column);
        tile.panels = panels + column_offset(dtype, tile.panel_bytes, column);
        multiply(dtype, rows, width, &tile);
    }
}

INLINE i64 staged_query_bytes(const Layer *layer) {
    return ceil_div(layer->head_dim, CHUNK) * staged_chunk_bytes(key_panel_dtype(layer->dtype));
}

// A tile of staged queries times the segment's first `count` keys.
INLINE void score_keys(const Layer *layer, float (*scores)[SEGMENT], const char *queries, i64 rows,
                       const Segment *segment, i64 count) {
    Tile tile = {.rows = queries, .panels = segment->keys, .panel_bytes = key_panel_bytes(layer),
                 .chunks = ceil_div(layer->head_dim, CHUNK), .sums = scores[0], .sums_step = SEGMENT};
    multiply_panels(key_panel_dtype(layer->dtype), rows, tile, count);
}
