// Gathers one head's keys and values from the paged cache into panels, a segment at a time.
#pragma once
#include "rope.h"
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

INLINE i64 panel_dtype_of(i64 dtype) { return dtype == BF16 ? BF16 : F32; }

INLINE i64 key_panel_bytes(const Layer *layer) {
    return round_up(layer->head_dim, CHUNK) * PANEL * size_of(panel_dtype_of(layer->dtype));
}

INLINE i64 value_panel_bytes(const Layer *layer) {
    return SEGMENT * PANEL * size_of(panel_dtype_of(layer->dtype));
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
        i64 entry = sequence * layer->step->table_step + position / size;
        i64 block = at(layer->step->block_table, entry);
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

typedef const char *LineList[SEGMENT * 2 * MAX_HEAD_DIM * 4 / CACHE_LINE];

// The next segment's memory, to be fetched while this one is multiplied.
static Lines list_lines(LineList list, const Layer *layer, const SegmentRows *rows) {
    const i64 key_bytes = layer->head_dim * size_of(layer->cache_dtype);
    const bool has_values = layer->values.data != layer->keys.data;
    const char **end = list;
    for (i64 i = 0; i < rows->count; i++) {
        const char *key = rows->keys[i], *value = rows->values[i];
        for (i64 offset = 0; offset < key_bytes; offset += CACHE_LINE, end += 1 + has_values)
            end[has_values] = value + offset, end[0] = key + offset;
    }
    return (Lines){list, end};
}

// `whole` says that the features are whole chunks, which spares each load a check.
INLINE vec features_at(const int dtype, const bool whole, const char *row, i64 f, i64 features) {
    return whole ? widen(dtype, row + f * size_of(dtype)) : get(dtype, row, f, features);
}

INLINE void pack_keys(const int dtype, const bool whole, const Layer *layer, char *panels,
                      i64 first, const char *const *keys) {
    // Pairs of bf16 are moved as they are.
    const i64 features = layer->head_dim;
    const i64 padded = round_up(features, CHUNK) / (dtype == BF16 ? 2 : 1);
    char *to = panels + column_offset(F32, key_panel_bytes(layer), first);
    for (i64 f = 0; f < padded; f += LANES) {
        vec square[LANES];
        UNROLL for (int i = 0; i < LANES; i++)
            square[i] = dtype != BF16 ? features_at(dtype, whole, keys[i], f, features)
                        : whole       ? load(keys[i] + f * 4)
                                      : get_bytes(keys[i], f * 4, features * 2);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++, to += PANEL * 4) store(to, square[i]);
    }
}

INLINE void pack_values(const int dtype, const bool whole, const Layer *layer, char *panels,
                        i64 first, const char *const *values) {
    const i64 features = layer->value_dim, pair = pair_bytes(panel_dtype_of(dtype));
    const i64 panel_bytes = SEGMENT / 2 * pair;
    for (int i = 0; i < LANES; i += 2) {
        const char *even_row = values[i], *odd_row = values[i + 1];
        char *to = panels + (first + i) / 2 * pair;
        for (i64 unit = 0; unit < features; unit += UNIT, to += 2 * panel_bytes)
            UNROLL for (int f = 0; f < UNIT; f += LANES) {
                vec even = features_at(dtype, whole, even_row, unit + f, features);
                vec odd = features_at(dtype, whole, odd_row, unit + f, features);
                char *at = to + column_offset(F32, panel_bytes, f);
                if (dtype == BF16) store(at, (vec)((words)even >> 16 | (words)odd));
                else store(at, even), store(at + PANEL * 4, odd);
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

// For what the product before has not fetched: it may have been short, or there was none.
INLINE void fetch_rows(const Layer *layer, const SegmentRows *rows, i64 first) {
    const i64 bytes = layer->head_dim * size_of(layer->cache_dtype);
    for (i64 i = first; i < min(first + LANES, rows->count); i++)
        for (i64 offset = 0; offset < bytes; offset += CACHE_LINE) {
            __builtin_prefetch(rows->keys[i] + offset);
            __builtin_prefetch(rows->values[i] + offset);
        }
}

INLINE void pack_segment_as(const int dtype, const bool whole, const Layer *layer,
                            Segment *segment, const SegmentRows *rows) {
    Decoded decoded;
    const bool coded = layer->cache_dtype == FP8;
    for (i64 first = 0; first < rows->count; first += LANES) {
        const char *const *keys = rows->keys + first, *const *values = rows->values + first;
        fetch_rows(layer, rows, first + LANES);
        if (coded) keys = decode_rows(dtype, &decoded, keys, layer->head_dim);
        pack_keys(dtype, whole, layer, segment->keys, first, keys);
        if (layer->values.data == layer->keys.data) values = keys;
        else if (coded) values = decode_rows(dtype, &decoded, values, layer->value_dim);
        pack_values(dtype, whole, layer, segment->values, first, values);
    }
}

static void pack_segment(const Layer *layer, Segment *segment, const SegmentRows *rows) {
    const bool whole = layer->head_dim % CHUNK == 0 && layer->value_dim % CHUNK == 0;
    if (!whole) pack_segment_as(layer->dtype, false, layer, segment, rows);
    else if (layer->dtype == BF16) pack_segment_as(BF16, true, layer, segment, rows);
    else if (layer->dtype == F16) pack_segment_as(F16, true, layer, segment, rows);
    else pack_segment_as(F32, true, layer, segment, rows);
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
    return ceil_div(layer->head_dim, CHUNK) * staged_chunk_bytes(panel_dtype_of(layer->dtype));
}

// A tile of staged queries times the segment's first `count` keys.
INLINE void score_keys(const Layer *layer, float (*scores)[SEGMENT], const char *queries, i64 rows,
                       const Segment *segment, i64 count, Lines *lines) {
    Tile tile = {.rows = queries, .panels = segment->keys, .panel_bytes = key_panel_bytes(layer),
                 .chunks = ceil_div(layer->head_dim, CHUNK), .sums = scores[0],
                 .sums_step = SEGMENT, .lines = lines};
    multiply_panels(panel_dtype_of(layer->dtype), rows, tile, count);
}
