#define _GNU_SOURCE
#include "placement.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "pool.h"

static IdSet callers_home;
static bool caller_has_home;

Error pin_threads(const void *arguments) {
    const PinThreads *call = arguments;
    for (i64 t = 1; t < call->threads && t < pool_threads(); t++) {
        const cpu_set_t *cpus = (const cpu_set_t *)&call->cpus[t];
        const int error = pthread_setaffinity_np(pool_worker(t), sizeof(IdSet), cpus);
        if (error) return strerror(error);
    }
    callers_home = call->cpus[0], caller_has_home = true;
    return NULL;
}

void move_caller_home(void) {
    const cpu_set_t *home = (const cpu_set_t *)&callers_home;
    if (!caller_has_home || CPU_ISSET_S(sched_getcpu(), sizeof(IdSet), home)) return;
    IdSet before, within;
    if (sched_getaffinity(0, sizeof before, (cpu_set_t *)&before)) return;
    CPU_AND_S(sizeof within, (cpu_set_t *)&within, (cpu_set_t *)&before, home);
    // This fails if the host keeps the thread elsewhere, and then there it stays.
    if (!sched_setaffinity(0, sizeof within, (cpu_set_t *)&within))
        sched_setaffinity(0, sizeof before, (cpu_set_t *)&before);
}

void forget_callers_home(void) { caller_has_home = false; }

Error place_memory(const void *arguments) {
    const PlaceMemory *call = arguments;
    int policy;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0L, NULL, 0L)) return strerror(errno);
    if (policy != MPOL_DEFAULT) return "this process was given a memory policy of its own";
    // Preferred and not bound, so that a full node spills over instead of ending the process.
    const long mode = call->interleaves ? MPOL_INTERLEAVE : MPOL_PREFERRED;
    const bool failed =
        syscall(SYS_mbind, call->memory, call->bytes, mode, &call->nodes, (long)MAX_IDS, 0L);
    return failed ? strerror(errno) : NULL;
}
