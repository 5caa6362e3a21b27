// The state of a wave, and access to its registers.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "abi.h"

enum { PC = 256 };  // where tinygrad keeps it among the scalars
enum state { RUNNING, WAITING, AT_BARRIER, ENDED };

struct wave {
    _Alignas(64) uint32_t vectors[(OPERANDS - VECTOR) * 64];
    _Alignas(64) uint32_t scalars[260];  // the inline constants too, each under its number
    struct launch *launch;
    int lanes;
    uint64_t pc;  // from the start of the image
    enum state state;
    bool skipping, indexing, saturating;
    uint8_t *lds, *scratch;
};

_Noreturn void fault(struct wave *, const char *format, ...);
float decode_number(enum number, uint32_t bits);
uint32_t encode_number(enum number, float value, bool saturating);

static inline int bits_of(enum number number) {
    return number == FP4 ? 4 : number == F16 || number == BF16 ? 16
           : number == F32 || number == U32 ? 32 : 8;
}

static inline uint32_t *vector(struct wave *wave, int operand) {
    return wave->vectors + (operand - VECTOR) * wave->lanes;
}

static inline uint32_t operand(struct wave *wave, int number, int lane) {
    if (number == ABSENT) return 0;
    return number < VECTOR ? wave->scalars[number] : vector(wave, number)[lane];
}

static inline uint64_t pair(struct wave *wave, int number, int lane) {
    return operand(wave, number, lane) | (uint64_t)operand(wave, number + 1, lane) << 32;
}

static inline uint64_t active_lanes(struct wave *wave) {
    return wave->lanes == 64 ? pair(wave, EXEC, 0) : wave->scalars[EXEC];
}

static inline void set_active_lanes(struct wave *wave, uint64_t lanes) {
    memcpy(wave->scalars + EXEC, &lanes, wave->lanes / 8);
}

static inline uint32_t *m0(struct wave *wave) {
    return wave->scalars + (wave->launch->is_rdna ? 125 : 124);
}

static inline float as_float(uint32_t bits) {
    return (union { uint32_t bits; float value; }){.bits = bits}.value;
}

static inline uint32_t as_bits(float value) {
    return (union { uint32_t bits; float value; }){.value = value}.bits;
}

#define EACH_ACTIVE(lane, wave)                          \
    for (uint64_t left = active_lanes(wave), lane;       \
         left && (lane = __builtin_ctzll(left), true); left &= left - 1)
