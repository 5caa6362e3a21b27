// We share the cores with the host's other processes, so any thread may be off its core at any
// time. OpenMP would wait for it at every barrier. Here the others take over its tasks.
//
// Posting a job writes two cache lines, however many threads there are. Each thread works out its
// own share, wakes a few others, and reports to its team, of which only the last reports on.
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

#include "placement.h"
#include "wait.h"

enum {
    MAX_THREADS = 1024,
    STACK_BYTES = 4 << 20,      // tasks keep their tiles on the stack
    NEIGHBOURS = 3,             // whose tasks a worker looks at once its own are done
    WOKEN_BY_EACH = 6,          // so that 259 threads are awake after three rounds
    TEAM = 8,                   // shares that are counted together
    GRACE_NANOSECONDS = 10000,  // before the caller looks for a team that is held up
    FETCHED_PER_SPIN = 512,     // bytes
    MOST_FETCHED = 128 << 10,   // so that it is still in L2 when it is wanted
};

// Tasks are numbered on from job to job. A tally counts up from the number of its job's first task,
// so one that is lower reads as zero, and nobody has to reset it.
typedef _Atomic i64 Tally;

// A thread's copy of what was posted. The job may be long over: then nothing can be claimed.
typedef struct {
    i64 first, count, threads, shares;
} Job;

static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER;
static pthread_t workers[MAX_THREADS];
static i64 started = 1;
static bool has_posted;  // since the caller entered
static _Thread_local i64 this_thread;

static struct {
    ALIGNED _Atomic i64 first, end;
    _Atomic i64 threads;
    Task task;
    const void *data;
} posted = {.threads = 1};

static struct {
    ALIGNED atomic_uint tasks;
    atomic_bool has_sleeper;
} left;

static struct {
    ALIGNED Tally claimed, stolen;
} of_thread[MAX_THREADS];

static struct {
    ALIGNED Tally done;
} of_team[MAX_THREADS / TEAM];

static ALIGNED atomic_uint is_asleep[MAX_THREADS];  // dense, since it is read far more than written

static struct {
    ALIGNED const char *_Atomic memory;
    _Atomic i64 bytes;
} expected;

// Adds to a tally that is below `limit`. Returns what it was.
INLINE i64 add_to(Tally *tally, const Job *job, i64 amount, i64 limit) {
    for (i64 seen = atomic_load(tally);;) {
        const i64 before = max(seen - job->first, 0);
        if (before >= limit) return before;
        if (atomic_compare_exchange_weak(tally, &seen, job->first + before + amount)) return before;
    }
}

// A small job is spread over the machine too: it then has every memory channel, and each part of a
// matrix is read on the node that holds it.
INLINE i64 owner_of(const Job *job, i64 share) { return share * job->threads / job->shares; }

INLINE Range shares_of_team(const Job *job, i64 team) {
    return (Range){team * TEAM, min((team + 1) * TEAM, job->shares)};
}

INLINE i64 tasks_of_team(const Job *job, i64 team) {
    const Range shares = shares_of_team(job, team);
    return job->count * shares.end / job->shares - job->count * shares.first / job->shares;
}

static void report(const Job *job, i64 share, i64 done) {
    if (job->shares > TEAM) {
        const i64 all = tasks_of_team(job, share / TEAM);
        if (add_to(&of_team[share / TEAM].done, job, done, all) + done < all) return;
        done = all;
    }
    if (atomic_fetch_sub(&left.tasks, done) == done && atomic_load(&left.has_sleeper))
        wake_all(&left.tasks, THREADS);
}

// The owner takes from the front and others from the back, so that the owner's reads stay in order.
// A claimed task keeps its job open, so however late a thread comes, it runs the right job.
static void work_on(const Job *job, i64 share) {
    const Range tasks = part_of(job->count, job->shares, share);
    const i64 owner = owner_of(job, share), size = length(tasks);
    i64 done = 0;
    for (; add_to(&of_thread[owner].claimed, job, 1, size) < size; done++) {
        i64 index = tasks.first + done;
        if (owner != this_thread)
            index = tasks.end - 1 - add_to(&of_thread[owner].stolen, job, 1, size);
        posted.task(posted.data, index);
    }
    if (done) report(job, share, done);
}

// Once for each job, on the share's owner.
static void take_part(const Job *job, i64 share, i64 neighbours) {
    const i64 first_woken = share * WOKEN_BY_EACH + 1;
    for (i64 other = first_woken; other < min(first_woken + WOKEN_BY_EACH, job->shares); other++) {
        atomic_uint *sleeps = &is_asleep[owner_of(job, other)];
        if (atomic_load(sleeps) && atomic_exchange(sleeps, false)) wake_all(sleeps, THREADS);
    }
    for (i64 i = 0; i <= neighbours && i < job->shares; i++)
        work_on(job, (share + i) % job->shares);
}

static void wait_for_job(i64 seen) {
    // A spare thread that spun after each job would take a core from those in use.
    if (this_thread < posted.threads)
        for (Spin spin = {.nanoseconds = SPIN_NANOSECONDS}; keep_spinning(&spin);)
            if (posted.end != seen) return;
    atomic_uint *sleeps = &is_asleep[this_thread];
    atomic_store(sleeps, true);
    if (posted.end == seen) sleep_on(sleeps, true, THREADS, NULL);
    atomic_store(sleeps, false);
}

static void *worker(void *number) {
    this_thread = (intptr_t)number;
    for (i64 seen = 0;;) {
        while (posted.end == seen) wait_for_job(seen);
        // In this order. Whatever follows a job first raises `first`, which leaves it no tasks.
        seen = posted.end;
        Job job = {.threads = posted.threads};
        job.first = posted.first;
        job.count = seen - job.first;
        job.shares = min(job.count, job.threads);
        if (job.count <= 0) continue;
        const i64 share = ceil_div(this_thread * job.shares, job.threads);
        if (share < job.shares && owner_of(&job, share) == this_thread)
            take_part(&job, share, NEIGHBOURS);
    }
    return NULL;
}

static bool ends_within(i64 nanoseconds) {
    for (Spin spin = {.nanoseconds = nanoseconds}; atomic_load(&left.tasks);)
        if (!keep_spinning(&spin)) return false;
    return true;
}

static void help_late_teams(const Job *job) {
    for (i64 team = 1; team * TEAM < job->shares && atomic_load(&left.tasks); team++) {
        if (atomic_load(&of_team[team].done) - job->first == tasks_of_team(job, team)) continue;
        const Range shares = shares_of_team(job, team);
        for (i64 share = shares.first; share < shares.end; share++) work_on(job, share);
    }
}

void pool_run(Task task, const void *data, i64 count) {
    const i64 threads = posted.threads;
    if (count <= 1 || threads == 1) {
        for (i64 i = 0; i < count; i++) task(data, i);
        return;
    }
    if (!has_posted) move_caller_home();
    has_posted = true;
    const Job job = {posted.end, count, threads, min(count, threads)};
    atomic_store_explicit(&left.tasks, count, memory_order_relaxed);
    posted.task = task, posted.data = data;
    atomic_store_explicit(&posted.first, job.first, memory_order_release);
    posted.end = job.first + count;
    take_part(&job, 0, TEAM - 1);
    if (job.shares > TEAM && !ends_within(GRACE_NANOSECONDS)) help_late_teams(&job);
    if (ends_within(SPIN_NANOSECONDS)) return;
    atomic_store(&left.has_sleeper, true);
    for (unsigned tasks; (tasks = atomic_load(&left.tasks));)
        sleep_on(&left.tasks, tasks, THREADS, NULL);
    atomic_store(&left.has_sleeper, false);
}

static void lock_before_fork(void) { pthread_mutex_lock(&caller); }

static void forget_threads_after_fork(void) {
    for (; started > 1; started--) is_asleep[started - 1] = false;
    forget_callers_home();
    pool_leave();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_before_fork, pool_leave, forget_threads_after_fork);
}

static bool start_worker(i64 number) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    // Signals must reach the host's threads, so a worker starts with all of them blocked.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool failed = pthread_create(&workers[number], &attributes, worker, (void *)(intptr_t)number);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (!failed) pthread_setname_np(workers[number], "atom-kernels");
    return !failed;
}

Error pool_enter(i64 threads) {
    pthread_mutex_lock(&caller);
    has_posted = false;
    threads = min(max(threads, 1), MAX_THREADS);
    if (threads != posted.threads) {
        posted.first = posted.end;  // or a late thread would cut the last job up anew
        posted.threads = threads;
    }
    for (; started < threads; started++)
        if (!start_worker(started)) return "cannot start a thread: lower OMP_NUM_THREADS";
    return NULL;
}

void pool_leave(void) { pthread_mutex_unlock(&caller); }

i64 pool_threads(void) { return posted.threads; }

pthread_t pool_worker(i64 number) { return workers[number]; }

void pool_expect(const char *memory, i64 bytes) {
    atomic_store_explicit(&expected.bytes, bytes, memory_order_relaxed);
    atomic_store_explicit(&expected.memory, memory, memory_order_release);
}

bool pool_fetch_expected(void) {
    static _Thread_local const char *memory, *next, *end;
    if (memory != expected.memory) {
        memory = expected.memory;
        const i64 share = expected.bytes / posted.threads;
        next = memory + this_thread * share;
        end = next + min(share, MOST_FETCHED);
    }
    if (next >= end) return false;
    for (const char *stop = next + FETCHED_PER_SPIN; next < stop; next += CACHE_LINE)
        if (streams_past_caches()) __builtin_prefetch(next, 0, 0);
        else __builtin_prefetch(next, 0, 2);
    return true;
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
