// MFMA and WMMA: a square of `rows`, from two operands that are each `rows` by `depth`.
#include "wave.h"

enum { MOST_ROWS = 32, MOST_DEPTH = 128, SCALE_GROUP = 32 };
typedef float operand_matrix[MOST_DEPTH][MOST_ROWS];

static const float *table_of(enum number number) {
    static float tables[FP4 + 1][1 << 16];
    static bool filled[FP4 + 1];
    if (!filled[number])
        for (int bits = 0; bits < 1 << 16; bits++) tables[number][bits] = decode_number(number, bits);
    filled[number] = true;
    return tables[number];
}

// A lane holds a run of one row. If that is over 16 bytes, it holds two, half the depth apart.
static void unpack(struct wave *wave, const struct step *step, int side, operand_matrix out) {
    const enum number number = step->numbers[side];
    const int bits = bits_of(number), rows = step->rows, groups = wave->lanes / rows;
    const int held = step->depth / groups, run = held * bits > 128 ? held / 2 : held;
    const float *table = table_of(number);
    for (int i = 0; i < held; i++) {
        const uint32_t *words = vector(wave, step->sources[side] + i * bits / 32);
        const int shift = i * bits % 32;
        for (int group = 0; group < groups; group++) {
            float *to = out[(i / run * groups + group) * run + i % run];
            const uint32_t *from = words + group * rows;
            if (number == F32) memcpy(to, from, rows * 4);
            else for (int row = 0; row < rows; row++) to[row] = table[from[row] >> shift & ((1 << bits) - 1)];
        }
    }
    if (step->scales[side] == ABSENT) return;
    for (int lane = 0; lane < wave->lanes; lane++) {
        uint32_t exponent = operand(wave, step->scales[side], lane) >> step->shifts[side] & 255;
        float scale = exponent == 255 ? __builtin_nanf("") : __builtin_ldexpf(1, exponent - 127);
        for (int i = 0; i < SCALE_GROUP; i++) out[lane / rows * SCALE_GROUP + i][lane % rows] *= scale;
    }
}

static inline void multiply(struct wave *wave, const struct step *step, const int rows) {
    static operand_matrix a, b;
    unpack(wave, step, 0, a);
    unpack(wave, step, 1, b);
    const int groups = wave->lanes / rows, registers = rows / groups;
    const int run = rows == 32 ? 4 : registers;  // consecutive rows that a lane holds
    const int addend = step->sources[2];
    uint32_t result[16][64];
    for (int i = 0; i < registers; i++)
        for (int group = 0; group < groups; group++) {
            const int row = (i / run * groups + group) * run + i % run;
            float sums[MOST_ROWS] = {0};
            for (int k = 0; k < step->depth; k++)
                for (int column = 0; column < rows; column++) sums[column] += a[k][row] * b[k][column];
            for (int column = 0; column < rows; column++) {
                int lane = group * rows + column;
                uint32_t old = addend < VECTOR ? wave->scalars[addend] : vector(wave, addend + i)[lane];
                result[i][lane] = step->numbers[0] == I8 ? old + (int32_t)sums[column]
                                                         : as_bits(as_float(old) + sums[column]);
            }
        }
    for (int i = 0; i < registers; i++)
        memcpy(vector(wave, step->target + i), result[i], wave->lanes * 4);
}

void multiply_matrices(struct wave *wave, const struct step *step) {
    if (step->rows == 16) multiply(wave, step, 16);  // as a constant, so that it is vectorised
    else multiply(wave, step, 32);
}
