// We share the cores with the host's other processes, so any thread may be off its core at any
// time. OpenMP would wait for it at every barrier. Here the others take over its tasks.
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_THREADS = 1024,
    STACK_BYTES = 4 << 20,  // tasks keep their tiles on the stack
    NEIGHBOURS = 3,         // whose tasks a worker looks at once its own are done
    // Longer than the gaps within a step, and far shorter than the host's work between steps.
    SPIN_NANOSECONDS = 100000,
    FETCHED_PER_SPIN = 512,    // bytes
    MOST_FETCHED = 128 << 10,  // so that it is still in L2 when it is wanted
};

// A number that threads can wait on.
typedef struct {
    _Alignas(64) atomic_uint value;
    atomic_uint sleepers;
} Signal;

// The tasks that a thread has left: the first in the low half, the end in the high half.
typedef struct {
    _Alignas(64) _Atomic uint64_t bounds;
} Share;

static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER;
static i64 started = 1;
static _Atomic i64 in_use = 1;
static _Thread_local i64 this_thread;
static Share shares[MAX_THREADS];
static Signal jobs_posted, tasks_left, resized;
static Task current_task;
static const void *current_job;
static _Alignas(64) struct {
    const char *_Atomic memory;
    _Atomic i64 bytes;
} expected;

// Keeps memory busy while a thread is not. Returns whether anything was left to fetch.
static bool fetch_expected(void) {
    static _Thread_local const char *memory, *next, *end;
    if (memory != expected.memory) {
        memory = expected.memory;
        const i64 share = expected.bytes / in_use;
        next = memory + this_thread * share;
        end = next + (share < MOST_FETCHED ? share : MOST_FETCHED);
    }
    if (next >= end) return false;
    for (const char *stop = next + FETCHED_PER_SPIN; next < stop; next += 64)
        if (streams_past_caches()) __builtin_prefetch(next, 0, 0);
        else __builtin_prefetch(next, 0, 2);
    return true;
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void wait_for_change(Signal *signal, unsigned seen) {
    for (i64 spins = 1, deadline = 0; atomic_load(&signal->value) == seen; spins++) {
        if (fetch_expected()) continue;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        if (spins % 64) continue;
        if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
        if (nanoseconds() < deadline) continue;
        atomic_fetch_add(&signal->sleepers, 1);
        syscall(SYS_futex, &signal->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        atomic_fetch_sub(&signal->sleepers, 1);
    }
}

static void wake(Signal *signal) {
    if (atomic_load(&signal->sleepers))
        syscall(SYS_futex, &signal->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

// The owner takes from the front and others from the back, so that the owner's reads stay in order.
static bool claim(Share *share, bool own, i64 *index) {
    uint64_t bounds = atomic_load(&share->bounds);
    for (;;) {
        uint32_t first = bounds, end = bounds >> 32;
        if (first >= end) return false;
        *index = own ? first : end - 1;
        uint64_t rest = own ? bounds + 1 : bounds - (1ull << 32);
        if (atomic_compare_exchange_weak(&share->bounds, &bounds, rest)) return true;
    }
}

// A claimed task keeps its job open, so however late a thread comes, it reads the right job.
static void work(i64 shares_to_try) {
    i64 threads = in_use, index;
    unsigned done = 0;
    for (i64 i = 0; i < shares_to_try && i < threads; i++)
        for (; claim(&shares[(this_thread + i) % threads], i == 0, &index); done++)
            current_task(current_job, index);
    if (done && atomic_fetch_sub(&tasks_left.value, done) == done) wake(&tasks_left);
}

static void *worker(void *number) {
    this_thread = (intptr_t)number;
    for (;;) {
        unsigned resizes = atomic_load(&resized.value), jobs = atomic_load(&jobs_posted.value);
        if (this_thread < in_use) {
            work(1 + NEIGHBOURS);
            wait_for_change(&jobs_posted, jobs);
        } else {
            // A spare thread that woke and spun for each job would take a core from those in use.
            wait_for_change(&resized, resizes);
        }
    }
    return NULL;
}

static void lock_before_fork(void) { pthread_mutex_lock(&caller); }

static void forget_threads_after_fork(void) {
    started = 1;
    jobs_posted.sleepers = resized.sleepers = 0;
    pool_leave();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_before_fork, pool_leave, forget_threads_after_fork);
}

static bool start_worker(i64 number) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    // Signals must reach the host's threads, so a worker starts with all of them blocked.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool failed = pthread_create(&thread, &attributes, worker, (void *)(intptr_t)number);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (!failed) pthread_setname_np(thread, "atom-kernels");
    return !failed;
}

Error pool_enter(i64 threads) {
    pthread_mutex_lock(&caller);
    threads = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
    if (threads != in_use) {
        in_use = threads;
        atomic_fetch_add(&resized.value, 1);
        wake(&resized);
    }
    for (; started < in_use; started++)
        if (!start_worker(started)) return "cannot start a thread: lower OMP_NUM_THREADS";
    return NULL;
}

void pool_leave(void) { pthread_mutex_unlock(&caller); }

i64 pool_threads(void) { return in_use; }

void pool_run(Task task, const void *job, i64 count) {
    i64 threads = in_use;
    if (count <= 1 || threads == 1) {
        for (i64 i = 0; i < count; i++) task(job, i);
        return;
    }
    current_task = task;
    current_job = job;
    atomic_store(&tasks_left.value, count);
    for (i64 t = 0; t < threads; t++) {
        uint64_t first = count * t / threads, end = count * (t + 1) / threads;
        atomic_store_explicit(&shares[t].bounds, end << 32 | first, memory_order_release);
    }
    atomic_fetch_add(&jobs_posted.value, 1);
    wake(&jobs_posted);
    work(threads);
    for (unsigned left; (left = atomic_load(&tasks_left.value));)
        wait_for_change(&tasks_left, left);
}

void pool_expect(const char *memory, i64 bytes) {
    atomic_store_explicit(&expected.bytes, bytes, memory_order_relaxed);
    atomic_store_explicit(&expected.memory, memory, memory_order_release);
}

void *pool_workspace(i64 bytes) {
    static void *memory;
    static i64 size;
    if (bytes > size || !memory) {
        free(memory);
        size = (bytes | 63) + 1;
        memory = aligned_alloc(64, size);
    }
    return memory;
}
