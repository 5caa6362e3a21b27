// The gated delta rule on one band of a head's state: all its keys, and a few of its values.
// Bands never meet, and one stays in the first-level cache while a prompt passes through it.
#pragma once
#include "convert.h"

enum { BAND = 32, BAND_VECTORS = BAND / LANES };

// Consecutive tokens, as one band sees them. Each pointer is to the first token's.
typedef struct {
    const float *q, *k, *v, *beta, *decay;
    i64 count, stride;
    float *out;  // or NULL
    i64 out_stride;
} BandTokens;

// What the state gives back for a key. `absorb` sums in the same order.
INLINE void recall(const i64 width, vec *recalled, const float *state, const float *k, i64 keys) {
    UNROLL for (int j = 0; j < BAND_VECTORS; j++) recalled[j] = (vec){0};
    for (i64 i = 0; i < keys; i++)
        UNROLL for (int j = 0; j < BAND_VECTORS; j++) {
            const vec held = get(F32, state + i * width, j * LANES, width);
            recalled[j] = madd(held, splat(k[i]), recalled[j]);
        }
}

// One pass writes token t, reads its output, and recalls for the next token.
INLINE void absorb(const i64 width, const bool is_last, vec *recalled, float *to, const float *from,
                   i64 keys, const BandTokens *tokens, i64 t) {
    const i64 offset = t * tokens->stride;
    const float *q = tokens->q + offset, *k = tokens->k + offset;
    const vec decay = splat(tokens->decay[offset]);
    vec delta[BAND_VECTORS], out[BAND_VECTORS], next[BAND_VECTORS];
    UNROLL for (int j = 0; j < BAND_VECTORS; j++) {
        const vec v = get(F32, tokens->v + offset, j * LANES, width);
        delta[j] = (v - decay * recalled[j]) * tokens->beta[offset];
        out[j] = next[j] = (vec){0};
    }
    for (i64 i = 0; i < keys; i++) {
        const vec query = splat(q[i]), key = splat(k[i]);
        const vec next_key = is_last ? key : splat(k[tokens->stride + i]);
        UNROLL for (int j = 0; j < BAND_VECTORS; j++) {
            // A decode waits for memory, and the next band follows this one.
            if (is_last && j * LANES % 16 == 0)
                __builtin_prefetch(from + (keys + i) * width + j * LANES, 1);
            const vec held = madd(key, delta[j], decay * get(F32, from + i * width, j * LANES, width));
            put(F32, to + i * width, j * LANES, width, held);
            out[j] = madd(held, query, out[j]);
            if (!is_last) next[j] = madd(held, next_key, next[j]);
        }
    }
    UNROLL for (int j = 0; j < BAND_VECTORS; j++) {
        if (tokens->out) put(F32, tokens->out + t * tokens->out_stride, j * LANES, width, out[j]);
        recalled[j] = next[j];
    }
}

INLINE void prefetch_token(const BandTokens *tokens, i64 keys, i64 t) {
    const i64 offset = t * tokens->stride;
    for (i64 i = 0; i < keys; i += CACHE_LINE / sizeof(float))
        __builtin_prefetch(tokens->q + offset + i), __builtin_prefetch(tokens->k + offset + i);
    __builtin_prefetch(tokens->v + offset), __builtin_prefetch(tokens->v + offset + BAND - 1);
    __builtin_prefetch(tokens->beta + offset), __builtin_prefetch(tokens->decay + offset);
}

INLINE void absorb_all(const i64 width, float *to, const float *from, i64 keys, BandTokens tokens) {
    enum { AHEAD = 3 };
    vec recalled[BAND_VECTORS];
    recall(width, recalled, from, tokens.k, keys);
    for (i64 t = 0; t < tokens.count - 1; t++, from = to) {
        if (t + AHEAD < tokens.count) prefetch_token(&tokens, keys, t + AHEAD);
        absorb(width, false, recalled, to, from, keys, &tokens, t);
    }
    absorb(width, true, recalled, to, from, keys, &tokens, tokens.count - 1);
}

// Both states are [keys, width], and may be the same. Without tokens, `to` is not written.
static void advance_band(float *to, const float *from, i64 keys, i64 width, BandTokens tokens) {
    if (!tokens.count) return;
    if (width == BAND) absorb_all(BAND, to, from, keys, tokens);
    else absorb_all(width, to, from, keys, tokens);
}
