// The threads, and the scratch memory that they share.
#pragma once
#include <pthread.h>
#include <stdbool.h>

#include "abi.h"

typedef void (*Task)(const void *job, i64 index);

// One caller at a time may use the rest. Leave even if entering failed.
Error pool_enter(i64 threads);
void pool_leave(void);

i64 pool_threads(void);
// Thread 0 is the caller, and the rest are workers.
pthread_t pool_worker(i64 number);

// Runs task(job, i) for every i below `count`. A thread takes neighbouring ones where it can:
// of n threads, thread t starts with those t / n of the way in. No more threads wake than have tasks.
void pool_run(Task task, const void *job, i64 count);

// A hint: threads that have to wait meanwhile fetch the start of their share of this.
void pool_expect(const char *memory, i64 bytes);
// Fetches a little more of it. Returns whether anything was left to fetch.
bool pool_fetch_expected(void);

// A decode step reads each weight once, and would flush the host's code and data from the caches.
// A non-temporal prefetch avoids that. It has been measured only on AMD, and Intel's bypasses L2.
static inline bool streams_past_caches(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// Aligned memory that is valid until the next call, or NULL.
void *pool_workspace(i64 bytes);
#define OUT_OF_MEMORY "out of memory"
