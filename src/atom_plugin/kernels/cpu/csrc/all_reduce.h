// The sum over the ranks: in fp32 and in rank order, whichever rank adds an element up.
#pragma once
#include "convert.h"
#include "ranks.h"

// Each rank could add up everything. Adding up a part, and then sharing the sums, takes a second
// meeting, so it must spare a rank this many bytes of reading.
enum { WORTH_A_MEETING = 32 << 10 };

typedef struct {
    i64 dtype, ranks;
    Rows inboxes;
    char *sums;
    Range elements;
} Summands;

INLINE void add_ranks_as(const int dtype, const Summands *job, Range own) {
    for (i64 i = own.first; i < own.end; i += LANES) {
        vec sum = get(dtype, job->inboxes.data, i, own.end);
        for (i64 r = 1; r < job->ranks; r++) sum += get(dtype, row(job->inboxes, r), i, own.end);
        put(dtype, job->sums, i, own.end, sum);
    }
}

static void add_ranks(const void *data, i64 task) {
    const Summands *job = data;
    const i64 most = BYTES_PER_TASK / size_of(job->dtype), first = job->elements.first + task * most;
    const Range own = {first, min(first + most, job->elements.end)};
    if (job->dtype == BF16) add_ranks_as(BF16, job, own);
    else add_ranks_as(job->dtype, job, own);
}

static void add_inboxes(const AllReduce *call, char *sums, Range elements) {
    const Summands job = {call->dtype, call->ranks.size, ranks_inboxes(&call->ranks), sums, elements};
    pool_run(add_ranks, &job, ceil_div(length(elements) * size_of(call->dtype), BYTES_PER_TASK));
}

static Error all_reduce(const void *arguments) {
    const AllReduce *call = arguments;
    const Ranks *ranks = &call->ranks;
    const i64 size = size_of(call->dtype), total = call->count * size;
    for (i64 first = 0; first < total; first += ranks_box_bytes(ranks)) {
        const i64 bytes = min(ranks_box_bytes(ranks), total - first);
        char *x = call->x + first;
        Error error = ranks_send(ranks, x, bytes, total);
        if (error) return error;
        if ((ranks->size - 2) * bytes < WORTH_A_MEETING) {
            add_inboxes(call, x, (Range){0, bytes / size});
            continue;
        }
        const i64 each = round_up(ceil_div(bytes, ranks->size), CACHE_LINE);
        const i64 start = min(ranks->rank * each, bytes), end = min(start + each, bytes);
        add_inboxes(call, ranks_outbox(ranks), (Range){start / size, end / size});
        if ((error = ranks_meet(ranks, total))) return error;
        ranks_collect(ranks, x, bytes, each);
    }
    return NULL;
}
