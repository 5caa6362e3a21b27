// The one matrix product, in registers: a few staged rows times a strip of panels.
// Linear layers and both halves of attention use it.
//
// A panel holds [input][PANEL outputs]. In bf16, two inputs share each 32-bit word instead: the dot
// instruction wants that, and without it a shift or a mask widens them. So they do in INT8, once
// widened, and in FP4 they share a byte.
// Staged rows hold [chunk][row][CHUNK inputs], so that each is at a constant offset.
#pragma once
#include "codes.h"

// Sized so that sums and weights just fit in the registers.
#if LANES == 16
enum { TILE_ROWS = 12, VECTORS = 2, WIDE_ROWS = 4 };
#elif LANES == 8
enum { TILE_ROWS = 6, VECTORS = 2, WIDE_ROWS = 2 };
#elif defined(__aarch64__)
enum { TILE_ROWS = 5, VECTORS = 4, WIDE_ROWS = 2 };
#else
enum { TILE_ROWS = 4, VECTORS = 2, WIDE_ROWS = 2 };
#endif
enum { STRIP = VECTORS * LANES };  // outputs; a wide tile has twice as many

// Cache lines that are scattered in memory, and will be wanted soon.
typedef struct {
    const char *const *next, *const *end;
} Lines;

typedef struct {
    const char *rows, *panels;
    i64 panel_bytes, chunks;
    float *sums;
    i64 sums_step;
    bool resume;  // go on from `sums`, not from zero
    // Read into the cache meanwhile, from each of the strip's panels.
    const char *upcoming;
    i64 upcoming_step;
    bool read_once;  // so it need not push anything else out of the caches
    const char *stream_end;  // then, where the first panel ends
    Lines *lines;    // given, these are read instead
    // Quantised weights: each span's sums are scaled, and added to `sums`.
    i64 span_chunks;
    const char *scales;       // the strip's, in the first span
    const float *row_scales;  // under INT8
} Tile;

INLINE bool uses_dot(i64 dtype) { return HAS_BF16_DOT && dtype == BF16; }
INLINE i64 staged_dtype(i64 dtype) { return uses_dot(dtype) ? BF16 : F32; }

INLINE i64 staged_chunk_bytes(i64 dtype) {
    return CHUNK * (dtype == INT8 ? 2 : size_of(staged_dtype(dtype)));
}

// Two inputs of a panel.
INLINE i64 pair_bytes(i64 dtype) { return dtype == FP4 ? PANEL : 2 * PANEL * size_of(dtype); }
INLINE i64 scale_size(i64 dtype) { return dtype == FP4 ? 1 : is_quantised(dtype) ? 4 : 0; }

// Where an output's weights start, past the scales.
INLINE i64 column_offset(i64 dtype, i64 panel_bytes, i64 column) {
    i64 size = dtype == BF16 ? 4 : dtype == INT8 ? 2 : size_of(dtype);
    return column / PANEL * panel_bytes + column % PANEL * size;
}

INLINE i64 scale_offset(i64 dtype, i64 panel_bytes, i64 column) {
    return column / PANEL * panel_bytes + column % PANEL * scale_size(dtype);
}

// Makes `source` row `r` of a tile with `rows`, to be multiplied by panels of `panel_dtype`.
INLINE void stage_row(i64 panel_dtype, char *tile, i64 r, i64 rows, i64 dtype, const char *source,
                      i64 inputs) {
    i64 bytes = staged_chunk_bytes(panel_dtype);
    char *to = tile + r * bytes;
    for (i64 i = 0; i < inputs; i += CHUNK, to += rows * bytes) {
        if (uses_dot(panel_dtype) && dtype == BF16) {
            store(to, get_bytes(source, i * 2, inputs * 2));
            continue;
        }
        UNROLL for (int j = 0; j < CHUNK; j += LANES)
            put(staged_dtype(panel_dtype), to, j, CHUNK, get(dtype, source, i + j, inputs));
    }
}

INLINE vec weights_of(i64 dtype, const char *pair, int input) {
    if (dtype == INT8) return load_byte_pairs(pair);
    if (dtype == FP8) return decode_fp8(load_bytes(pair + input * PANEL));
    if (dtype == FP4) return decode_fp4(load_bytes(pair), input);
    if (dtype != BF16) return widen(dtype, pair + input * PANEL * size_of(dtype));
    words both = (words)load(pair);
    return (vec)(uses_dot(dtype) ? both : input ? both & 0xffff0000 : both << 16);
}

INLINE vec scales_of(i64 dtype, const char *scales) {
    return dtype == FP4 ? decode_e8m0(load_bytes(scales)) : load(scales);
}

// All of it is known when compiling.
typedef struct {
    int dtype, rows, vectors;
    bool vnni, listed;
} Shape;

typedef vec Sums[TILE_ROWS][2 * VECTORS];

INLINE vec product(const Shape shape, vec weights, vec factor, vec sum) {
    if (shape.dtype == INT8) return int16_dot(shape.vnni, weights, factor, sum);
    return uses_dot(shape.dtype) ? bf16_dot(weights, factor, sum) : madd(weights, factor, sum);
}

#if LANES == 8  // Its tile is short enough for the loop's own instructions to count.
#define EACH_PAIR_OF_CHUNK _Pragma("GCC unroll 2") for (int nth = 0; nth < CHUNK / 2; nth++)
#else
#define EACH_PAIR_OF_CHUNK _Pragma("GCC unroll 1") for (const char *end = x + row_bytes; x < end;)
#endif

// Adds the products of `chunks` of inputs, and moves the tile's pointers past them.
INLINE void accumulate(const Shape shape, Sums sums, Tile *tile, i64 chunks) {
    const int dtype = shape.dtype, rows = shape.rows, vectors = shape.vectors;
    const i64 row_bytes = staged_chunk_bytes(dtype), panel_bytes = tile->panel_bytes;
    const bool read_once = rows <= WIDE_ROWS && tile->read_once;
    const int words_per_pair = uses_dot(dtype) || dtype == INT8 ? 1 : 2;
    const char *x = tile->rows, *pair = tile->panels, *upcoming = tile->upcoming;
    Lines lines = shape.listed ? *tile->lines : (Lines){0};
    vec weights[2 * VECTORS];
    for (; chunks; chunks--, x += (rows - 1) * row_bytes) {
        // Past their panels' ends, the streams go on in those of the next strip.
        if (read_once && upcoming >= tile->stream_end) {
            upcoming += (vectors * LANES - 1) / PANEL * panel_bytes;
            tile->stream_end = upcoming + panel_bytes;
        }
        EACH_PAIR_OF_CHUNK {
            UNROLL for (int column = 0; column < vectors * LANES; column += PANEL)
                UNROLL for (int line = 0; line < pair_bytes(dtype); line += CACHE_LINE) {
                    const char *wanted = upcoming + column / PANEL * panel_bytes + line;
                    if (shape.listed) {
                        if (lines.next < lines.end) __builtin_prefetch(*lines.next++, 0, 2);
                    } else if (read_once) __builtin_prefetch(wanted, 0, 0);
                    else __builtin_prefetch(wanted, 0, 2);
                }
            upcoming += tile->upcoming_step;
            UNROLL for (int input = 0; input < words_per_pair; input++, x += 4) {
                UNROLL for (int v = 0; v < vectors; v++) {
                    i64 offset = column_offset(dtype, panel_bytes, v * LANES);
                    weights[v] = weights_of(dtype, pair + offset, input);
                }
                UNROLL for (int r = 0; r < rows; r++) {
                    uint32_t word;
                    memcpy(&word, x + r * row_bytes, 4);
                    vec factor = (vec)(word + (words){0}), *sum = sums[r];
                    UNROLL for (int v = 0; v < vectors; v++)
                        sum[v] = product(shape, weights[v], factor, sum[v]);
                }
            }
            pair += pair_bytes(dtype);
        }
    }
    tile->rows = x, tile->panels = pair, tile->upcoming = upcoming;
    if (shape.listed) tile->lines->next = lines.next;
}

#define EACH_SUM                                 \
    UNROLL for (int r = 0; r < shape.rows; r++) \
        UNROLL for (int v = 0; v < shape.vectors; v++)

INLINE void multiply_plain(const Shape shape, Tile tile) {
    Sums sums;
    EACH_SUM sums[r][v] = tile.resume ? load(tile.sums + r * tile.sums_step + v * LANES) : (vec){0};
    accumulate(shape, sums, &tile, tile.chunks);
    EACH_SUM store(tile.sums + r * tile.sums_step + v * LANES, sums[r][v]);
}

INLINE void multiply_spans(const Shape shape, Tile tile) {
    const i64 lead = PANEL * scale_size(shape.dtype);
    const i64 span_bytes = lead + tile.span_chunks * CHUNK / 2 * pair_bytes(shape.dtype);
    if (!tile.resume) EACH_SUM store(tile.sums + r * tile.sums_step + v * LANES, (vec){0});
    for (i64 left = tile.chunks; left > 0; left -= tile.span_chunks, tile.scales += span_bytes) {
        Sums sums;
        EACH_SUM sums[r][v] = (vec){0};
        tile.panels += lead, tile.upcoming += lead;
        accumulate(shape, sums, &tile, min(left, tile.span_chunks));
        EACH_SUM {
            vec sum = sums[r][v];
            if (shape.dtype == INT8)
                sum = __builtin_convertvector((mask)sum, vec) * tile.row_scales[r];
            i64 offset = scale_offset(shape.dtype, tile.panel_bytes, v * LANES);
            float *total = tile.sums + r * tile.sums_step + v * LANES;
            store(total, madd(sum, scales_of(shape.dtype, tile.scales + offset), load(total)));
        }
        if (shape.dtype == INT8) tile.row_scales += shape.rows;
    }
}

#undef EACH_SUM

INLINE void multiply_fixed(const Shape shape, const Tile *tile) {
    if (is_quantised(shape.dtype)) multiply_spans(shape, *tile);
    else multiply_plain(shape, *tile);
}

// One copy of the loop for each shape.
INLINE void multiply_as(const int dtype, const bool vnni, const bool listed, i64 rows, bool wide,
                        const Tile *tile) {
#define SHAPE(count)                                                                \
    case count:                                                                     \
        if (count <= WIDE_ROWS && wide)                                             \
            multiply_fixed((Shape){dtype, count, 2 * VECTORS, vnni, listed}, tile); \
        else if (count <= TILE_ROWS)                                                \
            multiply_fixed((Shape){dtype, count, VECTORS, vnni, listed}, tile);     \
        break;
    switch (rows) {
        SHAPE(1) SHAPE(2) SHAPE(3) SHAPE(4) SHAPE(5) SHAPE(6)
        SHAPE(7) SHAPE(8) SHAPE(9) SHAPE(10) SHAPE(11) SHAPE(12)
    }
#undef SHAPE
}

// How many of the remaining outputs the next tile takes. Few rows need a wide one, both to keep
// the multipliers busy and to read several streams from memory.
INLINE i64 strip_width(i64 rows, i64 outputs_left) {
    return rows <= WIDE_ROWS && outputs_left >= 2 * STRIP ? 2 * STRIP : STRIP;
}

// A function each, since the compiler's time grows faster than a function's size.
#define MULTIPLY(name, ...)                                                             \
    static __attribute__((noinline)) void name(i64 rows, bool wide, const Tile *tile) { \
        multiply_as(__VA_ARGS__, rows, wide, tile);                                     \
    }
MULTIPLY(multiply_f32, F32, false, false)
MULTIPLY(multiply_f32_listed, F32, false, true)
MULTIPLY(multiply_bf16, BF16, false, false)
MULTIPLY(multiply_bf16_listed, BF16, false, true)
MULTIPLY(multiply_f16, F16, false, false)
MULTIPLY(multiply_fp8, FP8, false, false)
MULTIPLY(multiply_fp4, FP4, false, false)
MULTIPLY(multiply_int8, INT8, false, false)
MULTIPLY(multiply_vnni, INT8, true, false)
#undef MULTIPLY

INLINE void multiply(i64 dtype, i64 rows, i64 width, const Tile *tile) {
    const bool wide = width > STRIP;
    if (tile->lines && tile->lines->next < tile->lines->end)
        (dtype == BF16 ? multiply_bf16_listed : multiply_f32_listed)(rows, wide, tile);
    else if (dtype == BF16) multiply_bf16(rows, wide, tile);
    else if (dtype == F32) multiply_f32(rows, wide, tile);
    else if (dtype == F16) multiply_f16(rows, wide, tile);
    else if (dtype == FP8) multiply_fp8(rows, wide, tile);
    else if (dtype == FP4) multiply_fp4(rows, wide, tile);
    else if (has_vnni()) multiply_vnni(rows, wide, tile);
    else multiply_int8(rows, wide, tile);
}
