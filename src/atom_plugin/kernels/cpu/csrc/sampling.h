// Log-softmax and sampling. One thread does a whole row, so its neighbours cannot change it.
#pragma once
#include "convert.h"

enum { RUN = 256 };  // tokens whose weights are summed in fp32, before the total goes on in fp64

INLINE vec get_logits(const float *logits, i64 i, i64 width) {
    vec v = get(F32, logits, i, width);
    return i + LANES <= width ? v : choose(first_lanes(width - i), v, splat(-INFINITY));
}

// NaN if the row holds one.
static float peak_of(const float *logits, i64 width) {
    vec peak = splat(-INFINITY);
    mask nan = {0};
    for (i64 i = 0; i < width; i += LANES) {
        vec v = get_logits(logits, i, width);
        peak = larger(peak, v);
        nan |= v != v;
    }
    return sum_of(choose(nan, splat(1), splat(0))) ? NAN : max_of(peak);
}

static i64 first_equal(const float *logits, i64 width, float value) {
    i64 i = 0;
    for (; i + RUN < width; i += RUN) {
        mask found = {0};
        for (i64 j = i; j < i + RUN; j += LANES) found |= load(logits + j) == value;
        if (sum_of(choose(found, splat(1), splat(0)))) break;
    }
    while (logits[i] != value) i++;
    return i;
}

static void log_softmax_row(const void *job, i64 r) {
    const LogSoftmax *call = job;
    const float *logits = (const float *)row(call->logits, r);
    const i64 width = call->width;
    float peak = peak_of(logits, width);
    double total = 0;
    for (i64 run = 0; run < width; run += RUN) {
        vec sum = {0};
        for (i64 i = run; i < min(run + RUN, width); i += LANES)
            sum += exponential(get_logits(logits, i, width) - peak);
        total += sum_of(sum);
    }
    float log_total = log(total);
    for (i64 i = 0; i < width; i += LANES)
        put(F32, row(call->out, r), i, width, get(F32, logits, i, width) - peak - log_total);
}

static Error log_softmax(const void *arguments) {
    const LogSoftmax *call = arguments;
    pool_run(log_softmax_row, call, call->rows);
    return NULL;
}

// The sum, or the number, of a run's weights that reach `floor`.
INLINE float run_above(const float *weights, float floor, bool counting) {
    vec sums[2] = {{0}};
    UNROLL for (int i = 0; i < RUN; i += LANES) {
        vec w = load(weights + i);
        sums[i / LANES % 2] += (vec)((w >= floor) & (mask)(counting ? splat(1) : w));
    }
    return sum_of(sums[0] + sums[1]);
}

INLINE double all_above(const float *weights, i64 padded, float floor, bool counting) {
    double total = 0;
    for (i64 run = 0; run < padded; run += RUN) total += run_above(weights + run, floor, counting);
    return total;
}

// The highest floor, from `lowest` up, that leaves at least `wanted`. Positive floats order as
// their bits do, so this bisects those, and needs no sort.
INLINE float highest_floor(const float *weights, i64 padded, float lowest, double wanted,
                           bool counting) {
    union {
        float value;
        uint32_t bits;
    } low = {lowest}, high = {1}, middle;
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits + 1) / 2;
        if (all_above(weights, padded, middle.value, counting) >= wanted) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

// The same generator as the reference back end's.
INLINE uint64_t mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

// The token at `fraction` of the way through the weights that reach `floor`.
static i64 draw(const float *weights, i64 padded, float floor, double fraction) {
    double left = fraction * all_above(weights, padded, floor, false);
    i64 chosen_run = 0, token = 0;
    double left_in_run = 0;
    for (i64 run = 0; run < padded && left >= 0; run += RUN) {
        float mass = run_above(weights + run, floor, false);
        if (mass > 0) chosen_run = run, left_in_run = left;
        left -= mass;
    }
    for (i64 i = chosen_run; i < chosen_run + RUN && left_in_run >= 0; i++)
        if (weights[i] >= floor && weights[i] > 0) token = i, left_in_run -= weights[i];
    return token;
}

static i64 sample_row(const Sample *call, i64 r, float *weights) {
    const float *logits = (const float *)row(call->logits, r);
    const i64 width = call->width, padded = round_up(width, RUN);
    const float peak = peak_of(logits, width), temperature = call->temperature[r];
    if (!isfinite(peak) || !(temperature > 0)) {
        if (call->kept.data) memmove(row(call->kept, r), logits, width * 4);
        return isfinite(peak) ? first_equal(logits, width, peak) : NO_TOKEN;
    }
    for (i64 i = 0; i < padded; i += LANES) {
        vec logit = get_logits(logits, i, width);
        vec weight = exponential((logit - peak) / temperature);
        store(weights + i, choose(logit == -INFINITY, splat(0), weight));
    }

    float floor = call->min_p[r] > 0 ? fminf(call->min_p[r], 1) : 0;
    if (call->top_k[r] > 0 && call->top_k[r] < width)
        floor = highest_floor(weights, padded, floor, call->top_k[r], true);
    if (call->top_p[r] < 1) {
        double mass = all_above(weights, padded, call->top_p_of_whole ? 0 : floor, false);
        floor = highest_floor(weights, padded, floor, call->top_p[r] * mass, false);
    }
    for (i64 i = 0; call->kept.data && i < width; i += LANES) {
        vec scaled = get(F32, logits, i, width) / temperature;
        vec kept = choose(load(weights + i) >= floor, scaled, splat(-INFINITY));
        put(F32, row(call->kept, r), i, width, kept);
    }
    double fraction = (mix(mix(call->seeds[r]) + call->positions[r]) >> 11) * 0x1p-53;
    return draw(weights, padded, floor, fraction);
}

typedef struct {
    const Sample *call;
    float *weights;  // a row for each task
    i64 tasks;
} Sampling;

static void sample_rows(const void *data, i64 task) {
    const Sampling *job = data;
    float *weights = job->weights + task * round_up(job->call->width, RUN);
    for (i64 r = task; r < job->call->rows; r += job->tasks)
        job->call->tokens[r] = sample_row(job->call, r, weights);
}

static Error sample(const void *arguments) {
    const Sample *call = arguments;
    Sampling job = {call, NULL, min(call->rows, 2 * pool_threads())};
    job.weights = pool_workspace(job.tasks * round_up(call->width, RUN) * 4);
    if (!job.weights) return OUT_OF_MEMORY;
    pool_run(sample_rows, &job, job.tasks);
    return NULL;
}
