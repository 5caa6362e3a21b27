// Narrow floating-point formats, and the instructions that convert to and from them.
#include <math.h>

#include "wave.h"

struct format {
    int fraction_bits, bias;
    uint32_t highest, infinity, nan;  // as codes. A format that lacks one has what stands for it.
};

static const struct format FORMATS[] = {
    [F16] = {10, 15, 0x7BFF, 0x7C00, 0x7E00}, [BF16] = {7, 127, 0x7F7F, 0x7F80, 0x7FC0},
    [FP8] = {3, 7, 0x7E, 0x7F, 0x7F},         [FP8_FNUZ] = {3, 8, 0x7F, 0x80, 0x80},
    [BF8] = {2, 15, 0x7B, 0x7C, 0x7E},        [FP4] = {1, 1, 7, 7, 7},
};

float decode_number(enum number number, uint32_t bits) {
    if (number == F32) return as_float(bits);
    if (number == I8) return (int8_t)bits;
    const struct format *format = FORMATS + number;
    uint32_t sign = 1 << (bits_of(number) - 1), code = bits & (sign - 1);
    if (number == FP8_FNUZ && (uint8_t)bits == format->nan) return NAN;
    int one = 1 << format->fraction_bits, exponent = code / one;
    float magnitude = ldexpf(exponent ? one + code % one : code,
                             (exponent ? exponent : 1) - format->bias - format->fraction_bits);
    if (code > format->highest)
        magnitude = code == format->infinity && code != format->nan ? INFINITY : NAN;
    return bits & sign ? -magnitude : magnitude;
}

// To the nearest, ties to even.
uint32_t encode_number(enum number number, float value, bool saturating) {
    if (number == F32) return as_bits(value);
    const struct format *format = FORMATS + number;
    uint32_t sign = signbit(value) ? 1 << (bits_of(number) - 1) : 0;
    if (isnan(value)) return format->nan;
    if (isinf(value)) return sign | format->infinity;
    int exponent = ilogbf(value), lowest = 1 - format->bias;
    if (exponent < lowest) exponent = lowest;
    uint32_t code = ((exponent - lowest) << format->fraction_bits) +
                    (uint32_t)rintf(ldexpf(fabsf(value), format->fraction_bits - exponent));
    if (code > format->highest) code = saturating ? format->highest : format->infinity;
    return number == FP8_FNUZ && !code ? 0 : sign | code;
}

// Only the exponent of a scale counts.
static int scale_of(struct wave *wave, const struct step *step, int lane) {
    if (step->scales[0] == ABSENT) return 0;
    return (int)(operand(wave, step->scales[0], lane) >> 23 & 255) - 127;
}

// Two floats into part of the target. The rest of it stays.
void narrow_pair(struct wave *wave, const struct step *step) {
    const int bits = bits_of(step->numbers[0]);
    EACH_ACTIVE(lane, wave) {
        uint32_t word = operand(wave, step->target, lane);
        for (int i = 0; i < 2; i++) {
            float value = as_float(operand(wave, step->sources[i], lane));
            value = ldexpf(value, -scale_of(wave, step, lane));
            int at = step->shifts[0] + i * bits;
            word &= ~(((1u << bits) - 1) << at);
            word |= encode_number(step->numbers[0], value, wave->saturating) << at;
        }
        vector(wave, step->target)[lane] = word;
    }
}

// `parts` codes from part of the source, into floats that are packed if they are 16 bits wide.
void widen(struct wave *wave, const struct step *step) {
    const int narrow = bits_of(step->numbers[0]), wide = bits_of(step->numbers[1]);
    EACH_ACTIVE(lane, wave) {
        uint32_t codes = operand(wave, step->sources[0], lane) >> step->shifts[0];
        uint64_t result = 0;
        for (int i = 0; i < step->parts; i++) {
            float value = decode_number(step->numbers[0], codes >> i * narrow);
            value = ldexpf(value, scale_of(wave, step, lane));
            result |= (uint64_t)encode_number(step->numbers[1], value, wave->saturating) << i * wide;
        }
        for (int at = 0; at < step->parts * wide; at += 32)
            vector(wave, step->target + at / 32)[lane] = result >> at;
    }
}
