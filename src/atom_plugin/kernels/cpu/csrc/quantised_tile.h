// The matrix product for quantised weights, whose codes are unpacked in registers.
//
// A panel is cut into spans of inputs. A span holds its outputs' scales, their zero points if they
// have any, and then steps of codes. Its products are summed, scaled, and added to the total.
//
// Against inputs in fp32, a step holds [2 inputs][PANEL outputs], and in FP4 the two share a byte.
// Otherwise it holds a word for each output, whose codes lie so that a shift and a mask put them
// under a word of inputs. Integer codes are unsigned, as the byte instructions want.
#pragma once
#include "codes.h"
#include "integers.h"
#include "tile.h"

enum { INT16 = INT4 + 1 };  // only inputs are held so

// What the weights are, and what the inputs are staged as: F32, BF16, INT16 or INT8.
typedef struct {
    int element, staged;
} Operands;

INLINE bool is_integer(i64 element) { return element == INT8 || element == INT4; }

INLINE Operands operands_of(const Weights *w) {
    if (!is_integer(w->element)) return (Operands){w->element, staged_dtype(w->dtype)};
    // Without VNNI, bytes times bytes would overflow, and avoiding that is no faster than int16.
    const bool in_bytes = w->input_quant.element == INT8 && (w->element == INT4 || has_vnni());
    return (Operands){w->element, in_bytes ? INT8 : INT16};
}

INLINE int code_bits(i64 element) { return element == FP4 || element == INT4 ? 4 : 8; }
INLINE int staged_size(Operands op) { return op.staged == INT16 ? 2 : size_of(op.staged); }
INLINE int step_inputs(Operands op) { return op.staged == F32 ? 2 : 32 / code_bits(op.element); }
INLINE int step_bytes(Operands op) { return PANEL * step_inputs(op) * code_bits(op.element) / 8; }
INLINE int middle_code(i64 element) { return 1 << (code_bits(element) - 1); }

INLINE i64 scale_size(const Weights *w) {
    return w->element == FP4 ? 1 : w->element == INT4 ? size_of(w->scale_dtype) : 4;
}

// Of a span, before its codes.
INLINE i64 lead_bytes(const Weights *w) { return PANEL * (scale_size(w) + w->has_zero_points); }

// Where an output's codes start in a step.
INLINE i64 code_offset(Operands op, i64 lane) { return lane * (op.staged == F32 ? 1 : 4); }

// Of LANES outputs, from `lane` on.
INLINE vec scales_of(const i64 element, const Weights *w, const char *span, i64 lane) {
    if (element == FP4) return decode_e8m0(load_bytes(span + lane));
    return element == INT4 ? widen(w->scale_dtype, span + lane * scale_size(w))
                           : load(span + lane * 4);
}

INLINE words zero_points_of(const Weights *w, const char *span, i64 lane) {
    return extend((halves)load_bytes(span + PANEL * scale_size(w) + lane));
}

// What a span of a staged row is multiplied by. Not for rows in fp32, which are already scaled.
typedef struct {
    float scale;
    // Minus the sum of its integers, which takes the zero points out of a product. Where they are
    // all the middle code, it is already multiplied by that.
    int32_t correction;
} SpanScale;

// Those of a step's codes that its `nth` word of inputs multiplies.
INLINE vec codes_of(const Operands op, const char *step, const int nth) {
    if (op.staged == F32)
        return op.element == FP8 ? decode_fp8(load_bytes(step + nth * PANEL))
                                 : decode_fp4(load_bytes(step), nth);
    const int bits = code_bits(op.element);
    const half_words moved = (half_words)load(step) >> nth * bits;
#if HAS_BF16_DOT
    if (op.staged == BF16) return op.element == FP8 ? fp8_as_bf16(moved) : fp4_as_bf16(moved);
#endif
    const uint16_t kept = ((1 << bits) - 1) * (op.staged == INT8 ? 0x101 : 1);
    return (vec)(moved & kept);
}

INLINE vec add_product(const Operands op, const bool vnni, vec codes, vec x, vec sum) {
    if (op.staged == INT8) return byte_dot(vnni, codes, x, sum);
    if (op.staged == INT16) return int16_dot(vnni, codes, x, sum);
    return op.staged == BF16 ? bf16_dot(codes, x, sum) : madd(codes, x, sum);
}

// Adds the products of a chunk of inputs, and moves the tile's pointers past them.
INLINE void add_chunk(const Shape shape, const Operands op, const bool vnni, Sums sums,
                      Tile *tile) {
    const int row_bytes = CHUNK * staged_size(op);
    const int step_words = step_inputs(op) * staged_size(op) / 4;
    vec codes[2 * VECTORS];
    const char *x = tile->rows;
    _Pragma("GCC unroll 1") for (const char *end = x + row_bytes; x < end;) {
        fetch_upcoming(shape, tile, step_bytes(op));
        tile->upcoming += tile->upcoming_step;
        UNROLL for (int nth = 0; nth < step_words; nth++, x += 4) {
            UNROLL for (int v = 0; v < shape.vectors; v++) {
                const char *step = tile->panels + v * LANES / PANEL * tile->panel_bytes;
                codes[v] = codes_of(op, step + code_offset(op, v * LANES % PANEL), nth);
            }
            UNROLL for (int r = 0; r < shape.rows; r++) {
                const vec factor = broadcast_word(x + r * row_bytes);
                UNROLL for (int v = 0; v < shape.vectors; v++)
                    sums[r][v] = add_product(op, vnni, codes[v], factor, sums[r][v]);
            }
        }
        tile->panels += step_bytes(op);
    }
    tile->rows = x + (shape.rows - 1) * row_bytes;
}

#define EACH_VECTOR UNROLL for (int v = 0; v < shape.vectors; v++)
#define EACH_ROW UNROLL for (int r = 0; r < shape.rows; r++)
#define SPAN_OF_VECTOR span + v * LANES / PANEL * tile.panel_bytes, lane + v * LANES % PANEL

// The tile's panels point to a span, and its first output is at `lane` of that.
INLINE void multiply_spans(const Shape shape, Tile tile, const Weights *weights, const i64 lane,
                           const SpanScale *of_rows, const Operands op, const bool vnni) {
    // A copy that the stores below cannot be thought to change.
    const Weights w = {.element = op.element, .scale_dtype = weights->scale_dtype,
                       .has_zero_points = op.element == INT4 && weights->has_zero_points};
    const i64 span_chunks = weights->span / CHUNK, lead = lead_bytes(&w);
    const i64 upcoming_lead = lead * tile.upcoming_step / step_bytes(op);
    tile.panels += code_offset(op, lane);
    if (!tile.resume) EACH_SUM store(tile.sums + r * tile.sums_step + v * LANES, (vec){0});
    for (i64 left = tile.chunks; left > 0; left -= span_chunks, of_rows += shape.rows) {
        const char *span = tile.panels - code_offset(op, lane);
        follow_streams(shape, &tile);
        fetch_upcoming(shape, &tile, CACHE_LINE);
        tile.panels += lead, tile.upcoming += upcoming_lead;

        Sums sums;
        EACH_SUM
            sums[r][v] = (vec)((mask){0} + (is_integer(op.element) ? of_rows[r].correction : 0));
        if (w.has_zero_points) EACH_VECTOR {
            const words zero_points = zero_points_of(&w, SPAN_OF_VECTOR);
            EACH_ROW sums[r][v] = (vec)((words)sums[r][v] * zero_points);
        }
        for (i64 chunks = min(left, span_chunks); chunks; chunks--)
            if (op.staged == INT8 && !vnni) {  // A chunk is as much as int16 can hold.
                Sums narrow;
                EACH_SUM narrow[r][v] = (vec){0};
                add_chunk(shape, op, vnni, narrow, &tile);
                EACH_SUM sums[r][v] = add_halves(narrow[r][v], sums[r][v]);
            } else {
                add_chunk(shape, op, vnni, sums, &tile);
            }
        EACH_VECTOR {
            const vec scales = scales_of(op.element, &w, SPAN_OF_VECTOR);
            EACH_ROW {
                vec sum = sums[r][v];
                if (is_integer(op.element)) sum = __builtin_convertvector((mask)sum, vec);
                if (op.staged != F32) sum *= of_rows[r].scale;
                float *total = tile.sums + r * tile.sums_step + v * LANES;
                store(total, madd(sum, scales, load(total)));
            }
        }
    }
}

#undef EACH_VECTOR
#undef EACH_ROW
#undef SPAN_OF_VECTOR

typedef void QuantisedProduct(i64 rows, i64 width, const Tile *tile, const Weights *w, i64 lane,
                              const SpanScale *of_rows);

#define MULTIPLY(name, element, staged, vnni)                                                  \
    static void name(i64 rows, i64 width, const Tile *tile, const Weights *w, i64 lane,        \
                     const SpanScale *of_rows) {                                               \
        const Operands op = {element, staged};                                                 \
        IN_ITS_SHAPE(multiply_spans, *tile, w, (int)STRIP < PANEL ? lane : 0, of_rows, op, vnni) \
    }
MULTIPLY(fp8_by_f32, FP8, F32, false)
MULTIPLY(fp4_by_f32, FP4, F32, false)
MULTIPLY(fp8_by_bf16, FP8, BF16, false)
MULTIPLY(fp4_by_bf16, FP4, BF16, false)
MULTIPLY(int8_by_int16, INT8, INT16, false)
MULTIPLY(int4_by_int16, INT4, INT16, false)
MULTIPLY(int4_by_int8, INT4, INT8, false)
MULTIPLY(int8_by_int16_vnni, INT8, INT16, true)
MULTIPLY(int4_by_int16_vnni, INT4, INT16, true)
MULTIPLY(int8_by_int8_vnni, INT8, INT8, true)
MULTIPLY(int4_by_int8_vnni, INT4, INT8, true)
#undef MULTIPLY

// The conditions that are constant in a tier leave out the products that it never uses.
static QuantisedProduct *product_for(Operands op) {
    const bool in_bytes = op.staged == INT8;
    if (!is_integer(op.element)) {
        if (uses_dot(op.staged)) return op.element == FP8 ? fp8_by_bf16 : fp4_by_bf16;
        return op.element == FP8 ? fp8_by_f32 : fp4_by_f32;
    }
    if (!has_vnni())
        return op.element == INT8 ? int8_by_int16 : in_bytes ? int4_by_int8 : int4_by_int16;
    if (op.element == INT8) return in_bytes ? int8_by_int8_vnni : int8_by_int16_vnni;
    return in_bytes ? int4_by_int8_vnni : int4_by_int16_vnni;
}
