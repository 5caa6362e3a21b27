// Runs the kernels against scalar loops where there is no Python: on an emulated CPU.
// Prints the instruction set that was chosen, and fails if a result is wrong.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi.h"

enum { TOKENS = 150, WIDTH = 40 };
#define EACH(i, count) for (int i = 0; i < (count); i++)

static const Op *tier;

static void run(i64 op, const void *arguments) {
    Error error = atom_run(tier, 3, &(Call){op, arguments}, 1);
    if (error) exit(puts(error) | 1);
}

static void expect(const char *what, double found, double wanted, double tolerance) {
    if (!(fabs(found - wanted) <= tolerance))
        exit(printf("%s: %g, not %g\n", what, found, wanted) | 1);
}

// Every dtype holds 0, 1 and -1 exactly, so the products are exact too.
static void set(i64 dtype, void *array, int i, int value) {
    if (dtype == F32) ((float *)array)[i] = value;
    else ((uint16_t *)array)[i] = (value ? dtype == F16 ? 0x3c00 : 0x3f80 : 0) | (value < 0) << 15;
}

static double get(i64 dtype, const void *array, int i) {
    if (dtype == F32) return ((const float *)array)[i];
    int bits = ((const uint16_t *)array)[i], fraction = dtype == F16 ? 10 : 7;
    int exponent = ((bits & 0x7fff) >> fraction) - (dtype == F16 ? 15 : 127);
    return ldexp(1 + ldexp(bits % (1 << fraction), -fraction), exponent) * (bits >> 15 ? -1 : 1);
}

static void check(i64 dtype) {
    static float x[TOKENS * WIDTH], out[TOKENS * WIDTH], products[TOKENS][TOKENS];
    static int plain[TOKENS][WIDTH];
    EACH(t, TOKENS) EACH(f, WIDTH) set(dtype, x, t * WIDTH + f, plain[t][f] = rand() % 3 - 1);
    i64 stride = WIDTH * (dtype == F32 ? 4 : 2);
    Rows rows = {(char *)x, stride}, logits = {(char *)products, TOKENS * 4};

    Weights weights = {calloc(160 * 64, 4), dtype, dtype, WIDTH, TOKENS, CHUNK, .scale = 1};
    run(PACK, &(Pack){weights, .source = rows});
    run(LINEAR, &(Linear){weights, TOKENS, F32, .x = rows, .out = logits});
    EACH(t, TOKENS) EACH(u, TOKENS) {
        int sum = 0;
        EACH(f, WIDTH) sum += plain[t][f] * plain[u][f];
        expect("linear", products[t][u], sum, 0);
    }

    static int8_t codes[TOKENS][WIDTH];
    EACH(t, TOKENS) EACH(f, WIDTH) codes[t][f] = plain[t][f];
    static float coded[TOKENS][TOKENS], unit = 1;
    weights = (Weights){calloc(160, 68), dtype, INT8, WIDTH, TOKENS, MAX_SPAN, .scale = 1};
    run(PACK, &(Pack){weights, {(char *)codes, WIDTH}, .scales = {(char *)&unit, 0}});
    run(LINEAR, &(Linear){weights, TOKENS, F32, .x = rows, .out = {(char *)coded, TOKENS * 4}});
    EACH(t, TOKENS) EACH(u, TOKENS) expect("INT8", coded[t][u], products[t][u], 1e-4);

    // The rows are the queries, and one block of both keys and values.
    i64 starts[] = {0, TOKENS}, block = 0;
    Step step = {1, TOKENS, {starts, 1}, {starts + 1, 1}, .block_table = {&block, 1}, 1, 1};
    Pages pages = {(char *)x, 0, 0, stride};
    Layer layer = {dtype, dtype, 1, 1, WIDTH, WIDTH, 0, 0, 0.125, 1, 1,
                   1, TOKENS, pages, pages, &step, 0};
    run(ATTEND, &(Attend){layer, TOKENS, rows, {(char *)out, stride}, NULL, {0}});
    EACH(t, TOKENS) EACH(f, WIDTH) {
        double sum = 0, total = 0;
        EACH(u, t + 1) sum += exp(products[t][u] / 8) * plain[u][f];
        EACH(u, t + 1) total += exp(products[t][u] / 8);
        double tolerance = dtype == F32 ? 1e-5 : 1e-2;
        expect("attention", get(dtype, out, t * WIDTH + f), sum / total, tolerance);
    }

    i64 token, zero = 0, one = 1;
    float hot = 1, off = 0;
    run(SAMPLE, &(Sample){1, TOKENS, 0, logits, {0}, &hot, &hot, &off, &one, &zero, &zero, &token});
    expect("a row's best match", token, 0, 0);
}

int main(void) {
    const char *isas[] = {"avx512_bf16", "avx512", "avx2", "portable"}, **isa = isas;
    while (!(tier = atom_tier(*isa))) isa++;
    check(F32), check(BF16), check(F16);
    return puts(*isa) < 0;
}
