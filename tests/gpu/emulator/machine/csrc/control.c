// Instructions that change how a wave runs, and the way into tinygrad's arithmetic.
#include "wave.h"

void nothing(struct wave *wave, const struct step *step) {}

void end_program(struct wave *wave, const struct step *step) { wave->state = ENDED; }

void wait_for_memory(struct wave *wave, const struct step *step) {
    if (wave->launch->interleaves) wave->state = WAITING;
}

void barrier(struct wave *wave, const struct step *step) { wave->state = AT_BARRIER; }

// Gives how far the program counter moved.
static int64_t compute_at(struct wave *wave, const struct step *step, const void *code) {
    memcpy(wave->scalars + PC, &code, sizeof code);
    step->compute(wave->scalars, wave->vectors, NULL, vector(wave, ACCUMULATOR));
    const char *next;
    memcpy(&next, wave->scalars + PC, sizeof next);
    return next - (const char *)code;
}

static void compute_indexed(struct wave *wave, const struct step *step, const void *code) {
    if (step->first_source_bit == ABSENT) fault(wave, "this instruction cannot be indexed");
    uint64_t words[2] = {0};
    memcpy(words, code, step->size);
    if ((words[0] >> step->first_source_bit & 511) >= VECTOR)
        words[0] += (uint64_t)(*m0(wave) & 255) << step->first_source_bit;
    compute_at(wave, step, words);
}

void compute(struct wave *wave, const struct step *step) {
    const void *code = wave->launch->image + wave->pc;
    if (wave->indexing && step->is_vector) compute_indexed(wave, step, code);
    else wave->pc += compute_at(wave, step, code) - step->size;
}

void compute_rewritten(struct wave *wave, const struct step *step) {
    if (wave->indexing) fault(wave, "this instruction cannot be indexed");
    compute_at(wave, step, step->rewritten);
}

void set_skipping(struct wave *wave, const struct step *step) {
    uint32_t bit = operand(wave, step->sources[1], 0) % 32;
    wave->skipping = operand(wave, step->sources[0], 0) >> bit & 1;
}

void start_indexing(struct wave *wave, const struct step *step) {
    *m0(wave) = (*m0(wave) & ~0xF0FFu) | 1 << 12 | (operand(wave, step->sources[0], 0) & 255);
    wave->indexing = true;
}

void stop_indexing(struct wave *wave, const struct step *step) { wave->indexing = false; }

void set_overflow_mode(struct wave *wave, const struct step *step) {
    wave->saturating = step->immediate;
}
