// Split-K attention: the threads share the segments of groups that are too long for one of them.
//
// Every segment's partials are kept, so that they can be merged in key order. To bound that memory
// the segments are taken in waves, and a group that a wave cuts carries its merged partials on.
#pragma once
#include "attention.h"

enum {
    PACKING_COST = 16,  // reading and packing a segment takes about as long as this many rows
    WAVE_BYTES_A_THREAD = 2 << 20,
    MOST_WAVE_BYTES = 256 << 20,
    TASKS_A_THREAD = 2,  // so that others can take over from a thread that has lost its core
};

// The part of a group that is in this wave.
typedef struct {
    Group *group;
    Range segments;
    i64 cost_before;  // of the wave's earlier spans
    char *partials;
} Span;

typedef struct {
    const Attention *job;
    Span *spans;
    i64 count, cost, tasks, most_rows;
    char *carried;  // what earlier waves merged of the first span's group
} SplitWave;

INLINE i64 segment_cost(const Group *group) { return PACKING_COST + length(group->rows); }

INLINE i64 wave_bytes(void) { return min(pool_threads() * WAVE_BYTES_A_THREAD, MOST_WAVE_BYTES); }

INLINE i64 carried_bytes(const Attention *job) { return GROUP_ROWS * job->partial_bytes; }

INLINE i64 spans_bytes(i64 groups) { return round_up(groups * sizeof(Span), CACHE_LINE); }

// The most that `attend_split` needs for this many groups. It touches only what it uses.
INLINE i64 split_workspace_bytes(const Attention *job, i64 groups) {
    return spans_bytes(groups) + carried_bytes(job) + wave_bytes();
}

// Those that start within `cost`, which is a stretch of the wave's.
INLINE Range segments_within(const Span *span, Range cost) {
    const i64 each = segment_cost(span->group), first = span->segments.first;
    return (Range){first + ceil_div(max(cost.first - span->cost_before, 0), each),
                   min(first + ceil_div(max(cost.end - span->cost_before, 0), each),
                       span->segments.end)};
}

static void attend_stretch(const void *data, i64 task) {
    const SplitWave *wave = data;
    const Range cost = part_of(wave->cost, wave->tasks, task);
    const Span *const end = wave->spans + wave->count;
    for (const Span *span = wave->spans; span < end && span->cost_before < cost.end; span++) {
        const Range own = segments_within(span, cost);
        if (length(own) <= 0) continue;
        Next next = {0};
        if (own.end < span->segments.end) next = (Next){span->group, own.end};
        else if (span + 1 < end) next = (Next){span[1].group, span[1].segments.first};
        const i64 skipped = (own.first - span->segments.first) * length(span->group->rows);
        char *partials = (char *)partial_at(wave->job, span->partials, skipped);
        walk(wave->job, span->group, own, NULL, partials, next);
    }
}

INLINE bool continues(const Attention *job, const Span *span) {
    return span->segments.first > segments_seen(job, span->group).first;
}

static void merge_row(const void *data, i64 task) {
    const SplitWave *wave = data;
    const Attention *job = wave->job;
    const Span *span = &wave->spans[task / wave->most_rows];
    Group *group = span->group;
    const i64 r = task % wave->most_rows, rows = length(group->rows);
    if (r >= rows) return;
    const bool carries = continues(job, span);
    Partial *merged = partial_at(job, carries ? wave->carried : span->partials, r);
    for (i64 s = carries ? 0 : 1; s < length(span->segments); s++)
        merge(job, merged, partial_at(job, span->partials, s * rows + r));
    if (span->segments.end < segments_seen(job, group).end) return;
    if (!write_row(job, group, group->rows.first + r, merged))
        __atomic_store_n(&group->is_poisoned, true, __ATOMIC_RELAXED);
}

static void run_wave(SplitWave *wave, i64 segments) {
    wave->tasks = min(segments, TASKS_A_THREAD * pool_threads());
    pool_run(attend_stretch, wave, wave->tasks);
    pool_run(merge_row, wave, wave->count * wave->most_rows);
    const Span *last = &wave->spans[wave->count - 1];
    const bool is_cut = last->segments.end < segments_seen(wave->job, last->group).end;
    if (is_cut && !continues(wave->job, last))
        memcpy(wave->carried, last->partials, length(last->group->rows) * wave->job->partial_bytes);
}

static void attend_split(const Attention *job, Group *group, i64 count, char *workspace) {
    char *const carried = workspace + spans_bytes(count);
    char *const memory = carried + carried_bytes(job);
    const Group *const end = group + count;
    i64 done = 0;  // of `group`'s segments
    while (group < end) {
        SplitWave wave = {.job = job, .spans = (Span *)workspace, .carried = carried};
        i64 used = 0, segments = 0;
        while (group < end) {
            const Range all = segments_seen(job, group);
            const i64 bytes = length(group->rows) * job->partial_bytes;
            const i64 taken = min(length(all) - done, (wave_bytes() - used) / bytes);
            if (!taken) break;
            const Range own = {all.first + done, all.first + done + taken};
            wave.spans[wave.count++] = (Span){group, own, wave.cost, memory + used};
            wave.cost += taken * segment_cost(group);
            wave.most_rows = max(wave.most_rows, length(group->rows));
            used += taken * bytes, segments += taken, done += taken;
            if (done == length(all)) group++, done = 0;
        }
        run_wave(&wave, segments);
    }
}
