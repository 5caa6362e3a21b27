// Instructions by which a lane reads another. Each reads every lane before it writes any.
#include "wave.h"

static void copy(struct wave *wave, uint32_t *to, int from) {
    memcpy(to, vector(wave, from), wave->lanes * 4);
}

static bool has(uint64_t lanes, int lane) { return lane != ABSENT && lanes >> lane & 1; }

// DPP. The plain instruction runs on a borrowed register that holds the permuted operand.
void compute_across_lanes(struct wave *wave, const struct step *step) {
    uint32_t source[64], saved[64], *borrowed = vector(wave, step->sources[1]);
    uint64_t active = active_lanes(wave), writing = active & step->enabled_lanes;
    uint64_t readable = step->immediate ? ~0ull : active;
    copy(wave, source, step->sources[0]);
    copy(wave, saved, step->sources[1]);
    for (int lane = 0; lane < wave->lanes; lane++) {
        bool found = has(readable, step->from_lane[lane]);
        uint32_t value = found ? source[step->from_lane[lane]] : 0;
        borrowed[lane] = (value & step->keep_bits) ^ step->flip_bits;
        if (!found && !step->zero_if_absent) writing &= ~(1ull << lane);
    }
    set_active_lanes(wave, writing);
    compute_rewritten(wave, step);
    set_active_lanes(wave, active);
    memcpy(borrowed, saved, wave->lanes * 4);
}

void swizzle(struct wave *wave, const struct step *step) {
    uint32_t source[64];
    copy(wave, source, step->sources[0]);
    EACH_ACTIVE(lane, wave) {
        int from = step->from_lane[lane];
        vector(wave, step->target)[lane] = has(active_lanes(wave), from) ? source[from] : 0;
    }
}

static int addressed_lane(struct wave *wave, const struct step *step, int lane) {
    return (operand(wave, step->address, lane) + step->offsets[0]) / 4 % wave->lanes;
}

void gather_lanes(struct wave *wave, const struct step *step) {
    uint32_t source[64];
    copy(wave, source, step->sources[0]);
    EACH_ACTIVE(lane, wave) {
        int from = addressed_lane(wave, step, lane);
        vector(wave, step->target)[lane] = has(active_lanes(wave), from) ? source[from] : 0;
    }
}

void scatter_lanes(struct wave *wave, const struct step *step) {
    uint32_t sent[64] = {0};
    EACH_ACTIVE(lane, wave)
        sent[addressed_lane(wave, step, lane)] = operand(wave, step->sources[0], lane);
    EACH_ACTIVE(lane, wave) vector(wave, step->target)[lane] = sent[lane];
}

// RDNA's v_permlane16 and v_permlanex16, for which `immediate` is 16.
void permute_rows(struct wave *wave, const struct step *step) {
    uint32_t source[64];
    copy(wave, source, step->sources[0]);
    wave->scalars[255] = step->rewritten[2];  // the literal, under its number
    EACH_ACTIVE(lane, wave) {
        uint32_t choices = operand(wave, step->sources[1 + lane % 16 / 8], 0);
        int from = ((lane & 16) ^ step->immediate) + (choices >> lane % 8 * 4 & 15);
        if (!has(step->enabled_lanes | active_lanes(wave), from))
            fault(wave, "a permutation from an inactive lane is not emulated");
        vector(wave, step->target)[lane] = source[from];
    }
}

// The target's odd rows of `immediate` lanes change places with the source's even rows.
void swap_rows(struct wave *wave, const struct step *step) {
    uint32_t source[64], target[64];
    copy(wave, source, step->sources[0]);
    copy(wave, target, step->target);
    EACH_ACTIVE(lane, wave) {
        if (lane & step->immediate) vector(wave, step->target)[lane] = source[lane - step->immediate];
        else vector(wave, step->sources[0])[lane] = target[lane + step->immediate];
    }
}
