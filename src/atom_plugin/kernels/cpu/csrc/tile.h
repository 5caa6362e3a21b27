// The matrix product, in registers: a few staged rows times a strip of panels.
// Linear layers and both halves of attention use it. quantised_tile.h has it for codes.
//
// A panel holds [input][PANEL outputs]. In bf16, two inputs share each 32-bit word instead: the dot
// instruction wants that, and without it a shift or a mask widens them.
// Staged rows hold [chunk][row][CHUNK inputs], so that each is at a constant offset.
#pragma once
#include "convert.h"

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
// In outputs. Up to WIDE_ROWS, a tile may also be twice as wide, or as narrow as one panel.
enum { STRIP = VECTORS * LANES };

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
    const char *stream_end;  // given, that is in the same panels, of which the first ends here
    bool read_once;          // so such a stream need not push anything else out of the caches
    Lines *lines;            // given, these are read instead
} Tile;

INLINE bool uses_dot(i64 dtype) { return HAS_BF16_DOT && dtype == BF16; }
INLINE i64 staged_dtype(i64 dtype) { return uses_dot(dtype) ? BF16 : F32; }
INLINE i64 staged_chunk_bytes(i64 dtype) { return CHUNK * size_of(staged_dtype(dtype)); }

// Two inputs of a panel.
INLINE i64 pair_bytes(i64 dtype) { return 2 * PANEL * size_of(dtype); }

// Where an output's weights start.
INLINE i64 column_offset(i64 dtype, i64 panel_bytes, i64 column) {
    return column / PANEL * panel_bytes + column % PANEL * (dtype == F16 ? 2 : 4);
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
    if (dtype != BF16) return widen(dtype, pair + input * PANEL * size_of(dtype));
    words both = (words)load(pair);
    return (vec)(uses_dot(dtype) ? both : input ? both & 0xffff0000 : both << 16);
}

INLINE vec broadcast_word(const char *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    return (vec)(word + (words){0});
}

// It is known when compiling.
typedef struct {
    int rows, vectors;
} Shape;

typedef vec Sums[TILE_ROWS][2 * VECTORS];

#define EACH_SUM                                 \
    UNROLL for (int r = 0; r < shape.rows; r++) \
        UNROLL for (int v = 0; v < shape.vectors; v++)

// Past their panels' ends, the streams go on in those of the next strip.
INLINE void follow_streams(const Shape shape, Tile *tile) {
    if (shape.rows > WIDE_ROWS || !tile->stream_end || tile->upcoming < tile->stream_end) return;
    tile->upcoming += (shape.vectors * LANES - 1) / PANEL * tile->panel_bytes;
    tile->stream_end = tile->upcoming + tile->panel_bytes;
}

INLINE void fetch_upcoming(const Shape shape, const Tile *tile, const int bytes) {
    UNROLL for (int column = 0; column < shape.vectors * LANES; column += PANEL)
        UNROLL for (int line = 0; line < bytes; line += CACHE_LINE) {
            const char *wanted = tile->upcoming + column / PANEL * tile->panel_bytes + line;
            if (shape.rows <= WIDE_ROWS && tile->read_once) __builtin_prefetch(wanted, 0, 0);
            else __builtin_prefetch(wanted, 0, 2);
        }
}

INLINE void fetch_listed(const Shape shape, Lines *lines, const int bytes) {
    UNROLL for (int column = 0; column < shape.vectors * LANES; column += PANEL)
        UNROLL for (int line = 0; line < bytes; line += CACHE_LINE)
            if (lines->next < lines->end) __builtin_prefetch(*lines->next++, 0, 2);
}

#if LANES == 8  // Its tile is short enough for the loop's own instructions to count.
#define EACH_PAIR_OF_CHUNK _Pragma("GCC unroll 2") for (int nth = 0; nth < CHUNK / 2; nth++)
#else
#define EACH_PAIR_OF_CHUNK _Pragma("GCC unroll 1") for (const char *end = x + row_bytes; x < end;)
#endif

INLINE void multiply_floats(const Shape shape, Tile tile, const int dtype, const bool listed) {
    const i64 row_bytes = staged_chunk_bytes(dtype);
    const int pair_words = uses_dot(dtype) ? 1 : 2;
    const char *x = tile.rows, *pair = tile.panels;
    Lines lines = listed ? *tile.lines : (Lines){0};
    vec weights[2 * VECTORS];
    Sums sums;
    EACH_SUM sums[r][v] = tile.resume ? load(tile.sums + r * tile.sums_step + v * LANES) : (vec){0};
    for (i64 chunks = tile.chunks; chunks; chunks--, x += (shape.rows - 1) * row_bytes) {
        follow_streams(shape, &tile);
        EACH_PAIR_OF_CHUNK {
            if (listed) fetch_listed(shape, &lines, pair_bytes(dtype));
            else fetch_upcoming(shape, &tile, pair_bytes(dtype));
            tile.upcoming += tile.upcoming_step;
            UNROLL for (int input = 0; input < pair_words; input++, x += 4) {
                UNROLL for (int v = 0; v < shape.vectors; v++) {
                    i64 offset = column_offset(dtype, tile.panel_bytes, v * LANES);
                    weights[v] = weights_of(dtype, pair + offset, input);
                }
                UNROLL for (int r = 0; r < shape.rows; r++) {
                    vec factor = broadcast_word(x + r * row_bytes), *sum = sums[r];
                    UNROLL for (int v = 0; v < shape.vectors; v++)
                        sum[v] = uses_dot(dtype) ? bf16_dot(weights[v], factor, sum[v])
                                                 : madd(weights[v], factor, sum[v]);
                }
            }
            pair += pair_bytes(dtype);
        }
    }
    if (listed) tile.lines->next = lines.next;
    EACH_SUM store(tile.sums + r * tile.sums_step + v * LANES, sums[r][v]);
}

// Calls `product` with the Shape of `rows` and `width`, so there is a copy of it for each.
#define SHAPE(count, product, ...)                                                  \
    case count:                                                                     \
        if (count <= WIDE_ROWS && width > STRIP)                                    \
            product((Shape){count, 2 * VECTORS}, __VA_ARGS__);                      \
        else if (count <= WIDE_ROWS && PANEL < (int)STRIP && width < STRIP)         \
            product((Shape){count, PANEL / LANES}, __VA_ARGS__);                    \
        else if (count <= TILE_ROWS) product((Shape){count, VECTORS}, __VA_ARGS__); \
        break;
#define IN_ITS_SHAPE(...)                                                    \
    switch (rows) {                                                          \
        SHAPE(1, __VA_ARGS__) SHAPE(2, __VA_ARGS__) SHAPE(3, __VA_ARGS__)    \
        SHAPE(4, __VA_ARGS__) SHAPE(5, __VA_ARGS__) SHAPE(6, __VA_ARGS__)    \
        SHAPE(7, __VA_ARGS__) SHAPE(8, __VA_ARGS__) SHAPE(9, __VA_ARGS__)    \
        SHAPE(10, __VA_ARGS__) SHAPE(11, __VA_ARGS__) SHAPE(12, __VA_ARGS__) \
    }

// How many of the remaining outputs the next tile takes. Few rows need a wide one, both to keep
// the multipliers busy and to read several streams from memory.
INLINE i64 strip_width(i64 rows, i64 outputs_left) {
    return rows <= WIDE_ROWS && outputs_left >= 2 * STRIP ? 2 * STRIP : STRIP;
}

// A function each, since the compiler's time grows faster than a function's size.
#define MULTIPLY(name, ...)                                                             \
    static __attribute__((noinline)) void name(i64 rows, i64 width, const Tile *tile) { \
        IN_ITS_SHAPE(multiply_floats, *tile, __VA_ARGS__)                               \
    }
MULTIPLY(multiply_f32, F32, false)
MULTIPLY(multiply_f32_listed, F32, true)
MULTIPLY(multiply_bf16, BF16, false)
MULTIPLY(multiply_bf16_listed, BF16, true)
MULTIPLY(multiply_f16, F16, false)
#undef MULTIPLY

INLINE void multiply(i64 dtype, i64 rows, i64 width, const Tile *tile) {
    if (tile->lines && tile->lines->next < tile->lines->end)
        (dtype == BF16 ? multiply_bf16_listed : multiply_f32_listed)(rows, width, tile);
    else if (dtype == BF16) multiply_bf16(rows, width, tile);
    else if (dtype == F32) multiply_f32(rows, width, tile);
    else multiply_f16(rows, width, tile);
}
