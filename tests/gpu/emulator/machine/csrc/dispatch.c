// Runs a grid: one workgroup after another, and each of its waves in turn until it must wait.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "wave.h"

enum { MOST_WAVES = 32, MOST_LDS = 160 << 10, MOST_STEPS = 50 * 1000 * 1000 };
enum { UNWRITTEN = 0xFF };  // NaN in most formats, so that a kernel which uses it shows it
enum { TTMP = 108 };

static jmp_buf abandon;
static struct wave waves[MOST_WAVES];
static uint8_t lds[MOST_LDS];

void fault(struct wave *wave, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(wave->launch->fault, sizeof wave->launch->fault, format, arguments);
    va_end(arguments);
    wave->launch->fault_at = wave->pc;
    longjmp(abandon, 1);
}

static void set_constants(uint32_t *scalars) {
    static const float floats[] = {0.5f, -0.5f, 1, -1, 2, -2, 4, -4, 0.15915494f};
    for (int i = 0; i <= 64; i++) scalars[128 + i] = i;
    for (int i = 1; i <= 16; i++) scalars[192 + i] = -i;
    memcpy(scalars + 240, floats, sizeof floats);
}

static void start(struct wave *wave, struct launch *launch, const int id[3], int number) {
    const int *size = launch->workgroup, lanes = launch->lanes;
    wave->launch = launch, wave->lanes = lanes, wave->lds = lds;
    wave->pc = launch->entry, wave->state = RUNNING;
    wave->skipping = wave->indexing = wave->saturating = false;
    memset(wave->vectors, UNWRITTEN, (launch->is_rdna ? 256 : 512) * lanes * 4);
    memset(wave->scalars, 0, sizeof wave->scalars);
    set_constants(wave->scalars);
    memcpy(wave->scalars, launch->user_registers, launch->user_count * 4);
    if (launch->is_rdna) {
        wave->scalars[TTMP + 7] = id[1] | id[2] << 16;
        wave->scalars[TTMP + 8] = number << 25;
        wave->scalars[TTMP + 9] = id[0];
    } else {
        for (int axis = 0, next = launch->user_count; axis < 3; axis++)
            if (launch->wants_workgroup_id[axis]) wave->scalars[next++] = id[axis];
    }
    uint64_t active = 0;
    for (int lane = 0; lane < lanes; lane++) {
        int thread = number * lanes + lane, row = thread / size[0];
        wave->vectors[lane] = thread % size[0] | row % size[1] << 10 | row / size[1] << 20;
        if (row / size[1] < size[2]) active |= 1ull << lane;
    }
    set_active_lanes(wave, active);
}

static void run_wave(struct wave *wave, uint64_t deadline) {
    struct launch *launch = wave->launch;
    while (wave->state == RUNNING) {
        if (wave->pc >= launch->image_bytes) fault(wave, "it jumped out of its code");
        if (++launch->executed > deadline) fault(wave, "it does not end");
        struct step **step = launch->steps + wave->pc / 4;
        if (!*step && !(*step = launch->decode(wave->pc))) fault(wave, "it cannot be decoded");
        if (!(wave->skipping && (*step)->is_vector)) (*step)->run(wave, *step);
        wave->pc += (*step)->size;
    }
}

static void run_workgroup(struct launch *launch, const int id[3], int count) {
    uint64_t deadline = launch->executed + MOST_STEPS;
    memset(lds, UNWRITTEN, launch->lds_bytes);
    for (int i = 0; i < count; i++) start(waves + i, launch, id, i);
    for (int ended = 0; ended < count;) {
        int at_barrier = ended = 0;
        for (struct wave *wave = waves; wave < waves + count; wave++) {
            if (wave->state == WAITING) wave->state = RUNNING;
            run_wave(wave, deadline);
            at_barrier += wave->state == AT_BARRIER, ended += wave->state == ENDED;
        }
        if (at_barrier + ended < count) continue;
        for (struct wave *wave = waves; wave < waves + count; wave++)
            if (wave->state == AT_BARRIER) wave->state = RUNNING;
    }
}

bool run_launch(struct launch *launch) {
    const int *size = launch->workgroup, *grid = launch->grid;
    const int count = (size[0] * size[1] * size[2] + launch->lanes - 1) / launch->lanes;
    for (int i = 0; i < count; i++)
        waves[i].scratch = realloc(waves[i].scratch, launch->scratch_bytes * launch->lanes + 1);
    if (setjmp(abandon)) return false;
    for (int z = 0; z < grid[2]; z++)
        for (int y = 0; y < grid[1]; y++)
            for (int x = 0; x < grid[0]; x++) run_workgroup(launch, (int[]){x, y, z}, count);
    return true;
}
