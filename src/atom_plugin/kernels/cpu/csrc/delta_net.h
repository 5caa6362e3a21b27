// A gated delta net, between its projections: the convolution, the delta rule and the gated norm.
#pragma once
#include "delta_rule.h"
#include "step.h"

enum { HEADS_PER_TASK = 16 };

typedef struct {
    Sequence sequence;
    i64 slot;
    i64 accepted;  // of the slot's drafts. Negative if the slot holds some other sequence.
    i64 certain;   // of its tokens. The rest may be drafts.
} Recurring;

typedef struct {
    const DeltaNet *call;
    i64 key_size, value_size, channels;
    // A prepared token is its q, k and v, then beta and the decay of each value head.
    i64 prepared_size;
    Recurring *sequences;
    const Recurring **owners;  // of each token, or NULL for padding
    float *prepared, *results;
} DeltaJob;

INLINE vec silu(vec x) { return x / (1 + exponential(-x)); }

INLINE float *ring_row(const DeltaJob *job, i64 slot, i64 position) {
    const i64 rows = job->call->conv_width + job->call->max_drafts;
    return (float *)row(job->call->inputs, slot) + position % rows * job->channels;
}

INLINE void convolve(const i64 dtype, const DeltaJob *job, float *out, i64 token, Range channels) {
    const DeltaNet *call = job->call;
    const Recurring *owner = job->owners[token];
    const i64 in_step = token - owner->sequence.first_token, end = channels.end;
    const i64 position = owner->sequence.cached + in_step;
    const i64 reach = min(call->conv_width - 1, position);
    const float *earlier[MAX_CONV_WIDTH];
    for (i64 back = reach; back > in_step; back--)
        earlier[back] = ring_row(job, owner->slot, position - back);
    for (i64 i = channels.first; i < end; i += LANES) {
        vec sum = {0};
        for (i64 back = reach; back >= 0; back--) {
            const float *tap = call->conv_weight + (call->conv_width - 1 - back) * job->channels;
            const vec x = back > in_step ? get(F32, earlier[back], i, end)
                                         : get(dtype, row(call->x, token - back), i, end);
            sum = madd(x, get(F32, tap, i, end), sum);
        }
        put(F32, out, i, end, silu(sum));
    }
}

INLINE float sum_of_squares(const float *x, i64 width) {
    vec squares = {0};
    for (i64 i = 0; i < width; i += LANES) {
        const vec v = get(F32, x, i, width);
        squares = madd(v, v, squares);
    }
    return sum_of(squares);
}

static void prepare_gates(const DeltaJob *job, float *prepared, i64 token, i64 head) {
    const DeltaNet *call = job->call;
    const i64 b = job->channels + job->value_size + head, a = b + call->value_heads;
    const char *x = row(call->x, token);
    const float step = get(call->dtype, x, a, a + 1)[0] + call->dt_bias[head];
    const float rate = call->decay_rate[head] * (step > 20 ? step : log1pf(expf(step)));
    prepared[job->channels + head] = 1 / (1 + expf(-get(call->dtype, x, b, b + 1)[0]));
    // So little would be kept that it is lost in rounding, after a slow product of denormals.
    prepared[job->channels + call->value_heads + head] = rate > 40 ? 0 : expf(-rate);
}

INLINE i64 head_groups(const DeltaNet *call) {
    return ceil_div(2 * call->key_heads + call->value_heads, HEADS_PER_TASK);
}

// Heads are counted through q, k and v.
INLINE i64 first_channel(const DeltaNet *call, i64 head) {
    const i64 of_keys = min(head, 2 * call->key_heads);
    return of_keys * call->key_dim + (head - of_keys) * call->value_dim;
}

static void prepare_heads(const void *shared, i64 task) {
    const DeltaJob *job = shared;
    const DeltaNet *call = job->call;
    const i64 token = task / head_groups(call), first = task % head_groups(call) * HEADS_PER_TASK;
    const i64 end = min(first + HEADS_PER_TASK, 2 * call->key_heads + call->value_heads);
    if (!job->owners[token]) return;
    float *prepared = job->prepared + token * job->prepared_size;
    const Range channels = {first_channel(call, first), first_channel(call, end)};
    if (call->dtype == BF16) convolve(BF16, job, prepared, token, channels);
    else convolve(call->dtype, job, prepared, token, channels);

    for (i64 head = first; head < end; head++) {
        if (head >= 2 * call->key_heads) {
            prepare_gates(job, prepared, token, head - 2 * call->key_heads);
            continue;
        }
        const i64 width = call->key_dim;
        float *x = prepared + head * width;
        float scale = 1 / sqrtf(sum_of_squares(x, width) + (float)call->l2_eps);
        if (head < call->key_heads) scale /= sqrtf(width);
        for (i64 i = 0; i < width; i += LANES) put(F32, x, i, width, get(F32, x, i, width) * scale);
    }
}

INLINE BandTokens band_tokens(const DeltaJob *job, const float *prepared, i64 count, i64 head,
                                i64 column, float *results) {
    const DeltaNet *call = job->call;
    const float *q = prepared + head / (call->value_heads / call->key_heads) * call->key_dim;
    const i64 feature = head * call->value_dim + column;
    return (BandTokens){
        .q = q,
        .k = q + job->key_size,
        .v = prepared + 2 * job->key_size + feature,
        .beta = prepared + job->channels + head,
        .decay = prepared + job->channels + call->value_heads + head,
        .count = count,
        .stride = job->prepared_size,
        .out = results ? results + feature : NULL,
        .out_stride = job->value_size,
    };
}

static void run_band(const void *shared, i64 task) {
    const DeltaJob *job = shared;
    const DeltaNet *call = job->call;
    const i64 bands = ceil_div(call->value_dim, BAND), keys = call->key_dim;
    const Recurring *own = job->sequences + task / bands / call->value_heads;
    if (own->slot == PADDING_SLOT) return;
    const i64 head = task / bands % call->value_heads, column = task % bands * BAND;
    const i64 width = min(BAND, call->value_dim - column);
    float *state = (float *)row(call->states, own->slot) + (head * call->value_dim + column) * keys;

    if (!own->sequence.cached || own->accepted < 0) {
        const float start = own->sequence.cached ? NAN : 0;
        for (i64 i = 0; i < keys * width; i++) state[i] = start;
    } else {
        const float *drafts = (const float *)row(call->drafts, own->slot);
        advance_band(state, state, keys, width,
                      band_tokens(job, drafts, own->accepted, head, column, NULL));
    }
    const float *prepared = job->prepared + own->sequence.first_token * job->prepared_size;
    float *results = job->results + own->sequence.first_token * job->value_size;
    advance_band(state, state, keys, width,
                  band_tokens(job, prepared, own->certain, head, column, results));

    ALIGNED float tentative[MAX_KEY_DIM * BAND];
    prepared += own->certain * job->prepared_size, results += own->certain * job->value_size;
    const i64 drafts = own->sequence.tokens - own->certain;
    advance_band(tentative, state, keys, width,
                  band_tokens(job, prepared, drafts, head, column, results));
}

INLINE void norm_and_gate(const i64 dtype, const DeltaJob *job, i64 token) {
    const DeltaNet *call = job->call;
    const i64 width = call->value_dim;
    for (i64 first = 0; first < job->value_size; first += width) {
        const float *result = job->results + token * job->value_size + first;
        const char *z = row(call->x, token) + (job->channels + first) * size_of(dtype);
        char *out = row(call->out, token) + first * size_of(dtype);
        const float scale = 1 / sqrtf(sum_of_squares(result, width) / width + (float)call->eps);
        for (i64 i = 0; i < width; i += LANES) {
            const vec normed = get(F32, result, i, width) * scale * get(F32, call->gain, i, width);
            put(dtype, out, i, width, normed * silu(get(dtype, z, i, width)));
        }
    }
}

// Last, since the other passes read what this overwrites.
static void remember(const DeltaJob *job, i64 token) {
    const DeltaNet *call = job->call;
    const Recurring *own = job->owners[token];
    const Sequence sequence = own->sequence;
    const i64 in_step = token - sequence.first_token, channels = job->channels;
    if (sequence.tokens - in_step <= call->conv_width + call->max_drafts) {
        float *kept = ring_row(job, own->slot, sequence.cached + in_step);
        for (i64 i = 0; i < channels; i += LANES)
            put(F32, kept, i, channels, get(call->dtype, row(call->x, token), i, channels));
    }
    if (in_step >= own->certain) {
        const i64 bytes = job->prepared_size * sizeof(float);
        memcpy(row(call->drafts, own->slot) + (in_step - own->certain) * bytes,
               job->prepared + token * job->prepared_size, bytes);
    }
    if (in_step == 0) {
        float *lengths = (float *)row(call->lengths, own->slot);
        lengths[0] = sequence.cached + own->certain, lengths[1] = sequence.cached + sequence.tokens;
    }
}

static void finish_token(const void *shared, i64 token) {
    const DeltaJob *job = shared;
    if (!job->owners[token]) return;
    if (job->call->dtype == BF16) norm_and_gate(BF16, job, token);
    else norm_and_gate(job->call->dtype, job, token);
    remember(job, token);
}

static Error find_slot(const DeltaNet *call, i64 s, Recurring *found) {
    const Step *step = call->step;
    const Sequence sequence = sequence_at(step, s);
    *found = (Recurring){.sequence = sequence, .slot = PADDING_SLOT};
    Error error = check_query(sequence, call->tokens);
    if (error || !sequence.tokens) return error;
    const i64 column = (sequence.cached + sequence.tokens - 1) / call->block_size;
    if (column >= step->table_width) return "a sequence is longer than its block table";
    found->slot = at(step->block_table, s * step->table_step + column);
    if (found->slot < 0 || found->slot >= call->slots) return "a state is outside the cache";

    const float *lengths = (const float *)row(call->lengths, found->slot);
    const float accepted = sequence.cached - lengths[0];
    const bool follows = accepted >= 0 && accepted <= call->max_drafts && sequence.cached <= lengths[1];
    found->accepted = follows ? (i64)accepted : -1;
    found->certain = sequence.tokens <= 1 + call->max_drafts ? 1 : sequence.tokens;
    return NULL;
}

static Error delta_net(const void *arguments) {
    const DeltaNet *call = arguments;
    const i64 tokens = call->tokens, sequences = call->step->sequences;
    if (!tokens) return NULL;
    DeltaJob job = {.call = call};
    job.key_size = call->key_heads * call->key_dim;
    job.value_size = call->value_heads * call->value_dim;
    job.channels = 2 * job.key_size + job.value_size;
    job.prepared_size = job.channels + 2 * call->value_heads;
    const i64 prepared = round_up(tokens * job.prepared_size, 16);
    const i64 floats = prepared + round_up(tokens * job.value_size, 16);
    job.prepared = pool_workspace(floats * sizeof(float) + sequences * sizeof(Recurring) +
                                  tokens * sizeof(Recurring *));
    if (!job.prepared) return OUT_OF_MEMORY;
    job.results = job.prepared + prepared;
    job.sequences = (Recurring *)(job.prepared + floats);
    job.owners = (const Recurring **)(job.sequences + sequences);

    memset(job.owners, 0, tokens * sizeof(Recurring *));
    for (i64 s = 0; s < sequences; s++) {
        Recurring *own = job.sequences + s;
        Error error = find_slot(call, s, own);
        if (error) return error;
        for (i64 t = 0; own->slot != PADDING_SLOT && t < own->sequence.tokens; t++)
            job.owners[own->sequence.first_token + t] = own;
    }
    pool_run(prepare_heads, &job, tokens * head_groups(call));
    pool_run(run_band, &job, sequences * call->value_heads * ceil_div(call->value_dim, BAND));
    pool_run(finish_token, &job, tokens);
    return NULL;
}
