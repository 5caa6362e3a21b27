#define _GNU_SOURCE
#include "ranks.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "wait.h"

enum { CHECKS_A_SECOND = 10 };  // on a rank that is waited for

// The start of a rank's memory. Its boxes follow.
typedef struct {
    _Alignas(128) atomic_uint rounds;  // that it has ended
    atomic_uint sleepers;
    i64 totals[2];  // one for each box
} Header;

static Header *header_of(const Ranks *ranks, i64 rank) {
    return (Header *)(ranks->memory + rank * ranks->bytes_each);
}

static unsigned rounds_ended(const Ranks *ranks) { return header_of(ranks, ranks->rank)->rounds; }

static char *box(const Ranks *ranks, i64 rank, unsigned round) {
    return (char *)(header_of(ranks, rank) + 1) + round % 2 * ranks_box_bytes(ranks);
}

i64 ranks_box_bytes(const Ranks *ranks) {
    return (ranks->bytes_each - sizeof(Header)) / 2 / CACHE_LINE * CACHE_LINE;
}

char *ranks_outbox(const Ranks *ranks) { return box(ranks, ranks->rank, rounds_ended(ranks)); }

Rows ranks_inboxes(const Ranks *ranks) {
    return (Rows){box(ranks, 0, rounds_ended(ranks) - 1), ranks->bytes_each};
}

// Each rank locks one byte of the file, and the kernel unlocks it however the process ends.
static struct flock lock_of(i64 rank) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

Error join_ranks(const void *arguments) {
    const Ranks *ranks = arguments;
    struct flock lock = lock_of(ranks->rank);
    return fcntl(ranks->file, F_OFD_SETLK, &lock) ? strerror(errno) : NULL;
}

static bool has_ended(const Ranks *ranks, i64 rank) {
    struct flock lock = lock_of(rank);
    return fcntl(ranks->file, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK;
}

static Error wait_for(const Ranks *ranks, i64 rank, unsigned round) {
    Header *other = header_of(ranks, rank);
    for (Spin spin = {.nanoseconds = SPIN_NANOSECONDS}; other->rounds == round;)
        if (!keep_spinning(&spin)) break;
    const struct timespec nap = {.tv_nsec = 1000000000 / CHECKS_A_SECOND};
    for (i64 naps = 0; other->rounds == round;) {
        if (naps >= ranks->timeout * CHECKS_A_SECOND) return "timed out waiting for another rank";
        other->sleepers++;
        if (sleep_on(&other->rounds, round, PROCESSES, &nap) && errno == ETIMEDOUT) naps++;
        other->sleepers--;
        // It may have ended its round, and then its process.
        if (other->rounds == round && has_ended(ranks, rank) && other->rounds == round)
            return "another rank's process has ended";
    }
    return NULL;
}

Error ranks_meet(const Ranks *ranks, i64 total) {
    Header *own = header_of(ranks, ranks->rank);
    const unsigned round = own->rounds;
    own->totals[round % 2] = total;
    own->rounds = round + 1;
    if (own->sleepers) wake_all(&own->rounds, PROCESSES);
    for (i64 i = 1; i < ranks->size; i++) {
        const i64 rank = (ranks->rank + i) % ranks->size;
        Error error = wait_for(ranks, rank, round);
        if (error) return error;
        if (header_of(ranks, rank)->totals[round % 2] != total)
            return "the ranks are out of step: their collectives differ in size";
    }
    return NULL;
}

INLINE Range bytes_of_task(i64 bytes, i64 task) {
    return (Range){task * BYTES_PER_TASK, min((task + 1) * BYTES_PER_TASK, bytes)};
}

// Part i of `to`, which is `each` bytes long, comes from the same place in row i of `from`.
typedef struct {
    char *to;
    Rows from;
    i64 bytes, each;
} Parts;

static void copy_parts(const void *data, i64 task) {
    const Parts *job = data;
    const Range own = bytes_of_task(job->bytes, task);
    for (i64 first = own.first, end; first < own.end; first = end) {
        end = min(round_up(first + 1, job->each), own.end);
        memcpy(job->to + first, row(job->from, first / job->each) + first, end - first);
    }
}

Error ranks_send(const Ranks *ranks, const char *from, i64 bytes, i64 total) {
    const Parts whole = {ranks_outbox(ranks), {(char *)from, 0}, bytes, bytes};
    pool_run(copy_parts, &whole, ceil_div(bytes, BYTES_PER_TASK));
    return ranks_meet(ranks, total);
}

void ranks_collect(const Ranks *ranks, char *to, i64 bytes, i64 each) {
    const Parts parts = {to, ranks_inboxes(ranks), bytes, each};
    pool_run(copy_parts, &parts, ceil_div(bytes, BYTES_PER_TASK));
}

// One round of a gather: the bytes of every rank's x from `first` on.
typedef struct {
    const AllGather *call;
    Rows inboxes;
    i64 first, bytes;
} Gathered;

static void spread_over_rows(const void *data, i64 task) {
    const Gathered *job = data;
    const AllGather *call = job->call;
    const i64 rank = task % call->ranks.size, width = call->row_bytes;
    const Range own = bytes_of_task(job->bytes, task / call->ranks.size);
    for (i64 i = own.first, bytes; i < own.end; i += bytes) {
        const i64 r = (job->first + i) / width, offset = (job->first + i) % width;
        bytes = min(width - offset, own.end - i);
        const i64 column = rank * width + offset, kept = min(bytes, call->out_row_bytes - column);
        if (kept > 0) memcpy(row(call->out, r) + column, row(job->inboxes, rank) + i, kept);
    }
}

Error all_gather(const void *arguments) {
    const AllGather *call = arguments;
    const Ranks *ranks = &call->ranks;
    const i64 total = call->rows * call->row_bytes, most = ranks_box_bytes(ranks);
    for (i64 first = 0; first < total; first += most) {
        const i64 bytes = min(most, total - first);
        Error error = ranks_send(ranks, call->x + first, bytes, total);
        if (error) return error;
        const Gathered job = {call, ranks_inboxes(ranks), first, bytes};
        pool_run(spread_over_rows, &job, ceil_div(bytes, BYTES_PER_TASK) * ranks->size);
    }
    return NULL;
}
