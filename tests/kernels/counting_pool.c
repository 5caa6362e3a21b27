// In place of pool.c: claims to have any number of threads, and counts the tasks without running them.
#include <stdlib.h>

#include "pool.h"

#define VISIBLE __attribute__((visibility("default")))

enum { MOST_JOBS = 4096 };

VISIBLE i64 jobs, tasks[MOST_JOBS], workspace_bytes;
static i64 threads;

Error pool_enter(i64 count) {
    threads = count, jobs = 0;
    return NULL;
}

void pool_leave(void) {}

i64 pool_threads(void) { return threads; }

pthread_t pool_worker(i64 number) {
    (void)number;
    return pthread_self();
}

void pool_run(Task task, const void *job, i64 count) {
    (void)task, (void)job;
    if (count && jobs < MOST_JOBS) tasks[jobs++] = count;
}

void pool_expect(const char *memory, i64 bytes) { (void)memory, (void)bytes; }

bool pool_fetch_expected(void) { return false; }

void *pool_workspace(i64 bytes) {
    static void *memory;
    free(memory);
    workspace_bytes = bytes;
    return memory = aligned_alloc(64, (bytes | 63) + 1);
}
