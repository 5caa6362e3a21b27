// Loads, stores and atomics, in every address space.
#include <stddef.h>

#include "wave.h"

enum access { READ, WRITE };

static bool holds(const struct span *span, uint64_t address, int bytes) {
    return address >= span->start && address < span->end && bytes <= span->end - address;
}

// A read outside the kernel's tensors is counted and gives NaN. A write there ends the launch.
static void *given(struct wave *wave, uint64_t address, int bytes, enum access access) {
    static uint8_t stray[8];
    static int last;
    struct launch *launch = wave->launch;
    if (last < launch->span_count && holds(launch->spans + last, address, bytes))
        return (void *)address;
    for (int i = 0; i < launch->span_count; i++)
        if (holds(launch->spans + i, address, bytes)) return last = i, (void *)address;
    if (access == WRITE) fault(wave, "it wrote to %#lx, outside its tensors", address);
    launch->stray_reads++, launch->stray_read_at = wave->pc;
    memset(stray, 0xFF, sizeof stray);
    for (int at = 0; at < bytes; at++)  // an unaligned word may be partly inside
        for (int i = 0; i < launch->span_count; i++)
            if (holds(launch->spans + i, address + at, 1)) stray[at] = *(uint8_t *)(address + at);
    return stray;
}

static void *in_lds(struct wave *wave, uint32_t address, int bytes) {
    return (uint64_t)address + bytes <= wave->launch->lds_bytes ? wave->lds + address : NULL;
}

// At most a word, `offset` bytes into a lane's access. Null where hardware reads 0 and drops writes.
static inline void *locate(struct wave *wave, const struct step *step, int lane, int offset,
                           int bytes, enum access access) {
    uint32_t within = operand(wave, step->address, lane) + offset;
    switch (step->space) {
    case LDS: return in_lds(wave, within, bytes);
    case SCRATCH:
        within += operand(wave, step->base, 0);
        if ((uint64_t)within + bytes > wave->launch->scratch_bytes)
            fault(wave, "it went to byte %u of its scratch memory", within);
        return wave->scratch + lane * wave->launch->scratch_bytes + within;
    case BUFFER: {
        const uint32_t *descriptor = wave->scalars + step->base;
        if (descriptor[1] >> 31 || descriptor[3] >> 23 & 1)
            fault(wave, "buffers that are swizzled, or indexed by lane, are not emulated");
        // The scalar offset counts towards the bound: AITER's flash attention relies on that.
        uint64_t position = (uint64_t)within + operand(wave, step->scalar_offset, 0);
        if (position >= descriptor[2]) return NULL;
        uint64_t start = pair(wave, step->base, 0) % (1ull << 48);  // above it is the stride
        return given(wave, start + position, bytes, access);
    }
    default: {
        uint64_t address = step->base == ABSENT
                               ? pair(wave, step->address, lane)
                               : pair(wave, step->base, 0) + operand(wave, step->address, lane);
        return given(wave, address + offset, bytes, access);
    }
    }
}

static inline uint32_t read_at(const void *place, int bytes, bool is_signed) {
    if (!place) return 0;
    if (bytes == 1) return is_signed ? *(const int8_t *)place : *(const uint8_t *)place;
    uint32_t word = 0;
    if (bytes == 2) return memcpy(&word, place, 2), is_signed ? (int16_t)word : word;
    return memcpy(&word, place, 4), word;
}

static int piece_of(const struct step *step) { return step->bytes < 4 ? step->bytes : 4; }

// All of a lane's words are read before any is written, since its address may be among them.
static inline int read_lane(struct wave *wave, const struct step *step, int lane, uint32_t *words) {
    int count = 0, piece = piece_of(step);
    for (int part = 0; part < step->parts; part++)
        for (int at = 0; at < step->bytes; at += 4) {
            void *place = locate(wave, step, lane, step->offsets[part] + at, piece, READ);
            words[count++] = read_at(place, piece, step->is_signed);
        }
    return count;
}

void scalar_load(struct wave *wave, const struct step *step) {
    uint64_t address = pair(wave, step->base, 0) + operand(wave, step->scalar_offset, 0);
    int piece = piece_of(step);
    address = (address + step->offsets[0]) / piece * piece;
    for (int at = 0; at < step->bytes; at += 4)
        wave->scalars[step->target + at / 4] =
            read_at(given(wave, address + at, piece, READ), piece, step->is_signed);
}

void load(struct wave *wave, const struct step *step) {
    EACH_ACTIVE(lane, wave) {
        uint32_t words[4], old = operand(wave, step->target, lane);
        int count = read_lane(wave, step, lane, words);
        if (step->half == LOW_HALF) words[0] = (old & 0xFFFF0000) | (words[0] & 0xFFFF);
        if (step->half == HIGH_HALF) words[0] = (old & 0xFFFF) | words[0] << 16;
        for (int i = 0; i < count; i++) vector(wave, step->target + i)[lane] = words[i];
    }
}

void load_to_lds(struct wave *wave, const struct step *step) {
    uint32_t start = (*m0(wave) & 0x3FFFF) + step->offsets[0], stride = step->bytes > 4 ? 16 : 4;
    EACH_ACTIVE(lane, wave) {
        uint32_t words[4];
        int bytes = 4 * read_lane(wave, step, lane, words);
        void *place = in_lds(wave, start + lane * stride, bytes);
        if (place) memcpy(place, words, bytes);
    }
}

// Each 16 lanes read a matrix 16 elements wide, row after row, and each lane keeps a column.
void load_transposed(struct wave *wave, const struct step *step) {
    const int bits = step->immediate, elements = 64 / bits;
    uint64_t read[64];
    for (int lane = 0; lane < 64; lane++) {
        uint32_t words[4];
        read_lane(wave, step, lane, words);
        memcpy(read + lane, words, sizeof *read);
    }
    EACH_ACTIVE(lane, wave) {
        uint64_t column = 0;
        for (int row = 0; row < elements; row++) {
            int element = row * 16 + lane % 16;
            uint64_t word = read[lane / 16 * 16 + element / elements];
            column |= (word >> element % elements * bits & ((1 << bits) - 1)) << row * bits;
        }
        vector(wave, step->target)[lane] = column;
        vector(wave, step->target + 1)[lane] = column >> 32;
    }
}

void store(struct wave *wave, const struct step *step) {
    int piece = piece_of(step);
    EACH_ACTIVE(lane, wave)
        for (int part = 0; part < step->parts; part++)
            for (int at = 0; at < step->bytes; at += 4) {
                uint32_t word = operand(wave, step->sources[part] + at / 4, lane);
                if (step->half == HIGH_HALF) word >>= 16;
                void *place = locate(wave, step, lane, step->offsets[part] + at, piece, WRITE);
                if (place) memcpy(place, &word, piece);
            }
}

static uint32_t sum(enum number number, uint32_t a, uint32_t b) {
    if (number == U32) return a + b;
    uint32_t result = 0;
    for (int at = 0; at < 32; at += bits_of(number)) {
        float total = decode_number(number, a >> at) + decode_number(number, b >> at);
        result |= encode_number(number, total, false) << at;
    }
    return result;
}

void atomic_add(struct wave *wave, const struct step *step) {
    EACH_ACTIVE(lane, wave) {
        uint32_t *place = locate(wave, step, lane, step->offsets[0], 4, WRITE);
        uint32_t old = place ? *place : 0;
        if (place) *place = sum(step->numbers[0], old, operand(wave, step->sources[0], lane));
        if (step->target != ABSENT) vector(wave, step->target)[lane] = old;
    }
}

// Of 64 bits. The data are the new value, and then the one expected.
void compare_and_swap(struct wave *wave, const struct step *step) {
    EACH_ACTIVE(lane, wave) {
        uint64_t *place = locate(wave, step, lane, step->offsets[0], 8, WRITE), old = *place;
        if (old == pair(wave, step->sources[0] + 2, lane))
            *place = pair(wave, step->sources[0], lane);
        vector(wave, step->target)[lane] = old;
        vector(wave, step->target + 1)[lane] = old >> 32;
    }
}
