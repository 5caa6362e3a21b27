// Waiting for another thread or process: a short spin, then a sleep in the kernel.
#pragma once
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "common.h"

// Longer than the gaps within a step, and far shorter than the host's work between steps.
enum { SPIN_NANOSECONDS = 100000 };

typedef struct {
    i64 nanoseconds, turns, deadline;
} Spin;

// Passes a moment. Returns false once the spin's time is up.
static inline bool keep_spinning(Spin *spin) {
    if (pool_fetch_expected()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    if (++spin->turns % 64) return true;
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    const i64 now = clock.tv_sec * 1000000000 + clock.tv_nsec;
    if (!spin->deadline) spin->deadline = now + spin->nanoseconds;
    return now < spin->deadline;
}

typedef enum { THREADS = FUTEX_PRIVATE_FLAG, PROCESSES = 0 } Between;

// Sleeps unless `word` has changed, for at most `limit` if that is given. It may return early.
static inline long sleep_on(atomic_uint *word, unsigned seen, Between between,
                            const struct timespec *limit) {
    return syscall(SYS_futex, word, FUTEX_WAIT | between, seen, limit, NULL, 0);
}

static inline void wake_all(atomic_uint *word, Between between) {
    syscall(SYS_futex, word, FUTEX_WAKE | between, INT_MAX, NULL, NULL, 0);
}
