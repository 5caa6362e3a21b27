// Linear layers, plain and gated: blocking for the caches, and sharing out between threads.
#pragma once
#include "staging.h"
#include "weights.h"

enum {
    SLAB_ROWS = 1024,  // staged at a time, which bounds the workspace
    // A block's rows, and the strip that they are multiplied by, stay in L2.
    BLOCK_ROWS = 96,
    BLOCK_CHUNKS = 24,
    BLOCK_COLUMNS = 256,
    SUMS_STEP = BLOCK_COLUMNS + 16,  // padded, so that rows fall in different cache sets
    TASKS_PER_THREAD = 8,            // something to take over from a thread that is held up
    FEW_TASKS = 4,                   // for each thread: with fewer, one more is a poor balance
    MIN_TASK_WORK = 1 << 16,         // multiplications, or weights read when there is one row
    STREAM_AHEAD = 1024,             // bytes, in each panel
};

// Rows that are multiplied by one matrix. Several slabs, such as experts, can share a job.
typedef struct {
    Linear call;
    const i64 *gather;  // which rows of x it takes, or NULL for the first ones
    // Filled in by multiply_slabs.
    char *staged;
    i64 chunks, tiles, blocks, column_parts;
    i64 grain;     // the columns are shared out in multiples of this
    i64 first[2];  // its first STAGING task and PRODUCT task in the job
} Slab;

enum { STAGING, PRODUCT };

typedef struct {
    const Slab *slabs;
    i64 count;
} Slabs;

INLINE const Slab *slab_of(const Slabs *job, int kind, i64 task) {
    i64 low = 0, high = job->count;
    while (high - low > 1) {
        i64 middle = (low + high) / 2;
        if (job->slabs[middle].first[kind] <= task) low = middle;
        else high = middle;
    }
    return &job->slabs[low];
}

INLINE i64 staged_input_size(const Weights *w) {
    return is_quantised(w->element) ? staged_size(operands_of(w)) : size_of(staged_dtype(w->dtype));
}

INLINE i64 staged_row_bytes(const Weights *w) {
    const i64 spans = is_quantised(w->element) ? ceil_div(w->inputs, w->span) : 0;
    const i64 values = round_up(w->inputs, CHUNK) * staged_input_size(w);
    return round_up(values + spans * sizeof(SpanScale), CACHE_LINE);
}

INLINE char *staged_tile(const Slab *slab, Range rows) {
    return slab->staged + rows.first * staged_row_bytes(&slab->call.weights);
}

static void stage_tile(const void *job, i64 task) {
    const Slab *slab = slab_of(job, STAGING, task);
    const Weights *w = &slab->call.weights;
    Range rows = part_of(slab->call.tokens, slab->tiles, task - slab->first[STAGING]);
    for (i64 r = rows.first; r < rows.end; r++) {
        const char *source = row(slab->call.x, slab->gather ? slab->gather[r] : r);
        const i64 nth = r - rows.first, height = rows.end - rows.first;
        char *tile = staged_tile(slab, rows);
        if (is_quantised(w->element)) stage_rounded(w, tile, nth, height, source);
        else stage_row(w->dtype, tile, nth, height, w->dtype, source, w->inputs);
    }
}

// Adds the bias, applies the gate or the scale, and stores one row's columns.
INLINE void finish_row_as(const int dtype, const bool gated, const Weights *w, char *out,
                          const float *sums, Range columns) {
    const float *bias = w->bias, scale = w->scale, slope = w->slope, offset = w->offset;
    const float cubic = w->cubic, cap = w->soft_cap;
    const vec limit = splat(w->limit);
    const i64 outputs = w->outputs;
    for (i64 panel = columns.first; panel < columns.end; panel += gated ? UNIT : PANEL)
        for (i64 lane = 0; lane < PANEL; lane += LANES) {
            i64 column = panel + lane;
            vec y = load(sums + column - columns.first);
            if (bias) y += load(bias + column);
            if (gated) {
                vec up = load(sums + column - columns.first + PANEL);
                if (bias) up += load(bias + column + PANEL);
                y = smaller(limit, y), up = smaller(limit, larger(-limit, up));
                vec steepness = cubic ? slope + cubic * y * y : splat(slope);
                y = y / (1 + exponential(-steepness * y)) * (up + offset);
            } else {
                y = cap ? soft_cap(y * scale, cap) : y * scale;
            }
            put(dtype, out, (gated ? panel / 2 : panel) + lane, outputs, y);
        }
}

static void finish_row(const Linear *call, char *out, const float *sums, Range columns) {
    const Weights *w = &call->weights;
    const i64 dtype = call->out_dtype;
    if (dtype == F32 && !w->gated) finish_row_as(F32, false, w, out, sums, columns);
    else if (dtype != BF16) finish_row_as(dtype, w->gated, w, out, sums, columns);
    else if (w->gated) finish_row_as(BF16, true, w, out, sums, columns);
    else finish_row_as(BF16, false, w, out, sums, columns);
}

// Moves a row of adapters' updates into its sums, and leaves zeros for the next layer to add to.
INLINE void take_updates_as(const int dtype, const Linear *call, i64 token, float *sums,
                            Range columns) {
    const i64 outputs = call->weights.outputs, size = size_of(dtype);
    const Range features = {columns.first / 2, min(columns.end / 2, outputs)};
    for (int is_up = 0; is_up < 2; is_up++) {
        char *half = row(call->updates, token) + is_up * outputs * size;
        for (i64 i = 0; i < length(features); i += LANES) {
            float *sum = sums + i / PANEL * UNIT + is_up * PANEL + i % PANEL;
            store(sum, load(sum) + get(dtype, half, features.first + i, outputs));
            // Two rows on, so that they arrive before they are needed.
            __builtin_prefetch(half + 2 * call->updates.stride + (features.first + i) * size, 1);
        }
        memset(half + features.first * size, 0, length(features) * size);
    }
}

static void take_updates(const Linear *call, i64 token, float *sums, Range columns) {
    if (call->out_dtype == BF16) take_updates_as(BF16, call, token, sums, columns);
    else take_updates_as(call->out_dtype, call, token, sums, columns);
}

static void multiply_block(const Slab *slab, Range tiles, Range columns) {
    ALIGNED float sums[BLOCK_ROWS][SUMS_STEP];
    const Weights *w = &slab->call.weights;
    const i64 count = length(tiles), span_chunks = w->span / CHUNK, panel_bytes = panel_bytes_of(w);
    const Operands op = operands_of(w);
    QuantisedProduct *const quantised = is_quantised(w->element) ? product_for(op) : NULL;
    Range tile_rows[BLOCK_ROWS / TILE_ROWS] = {0};
    for (i64 t = 0; t < count; t++)
        tile_rows[t] = part_of(slab->call.tokens, slab->tiles, tiles.first + t);
    const i64 first_row = tile_rows[0].first, rows = tile_rows[count - 1].end - first_row;
    const i64 passes = count <= 2 ? 1 : ceil_div(slab->chunks, BLOCK_CHUNKS);

    for (i64 pass = 0; pass < passes; pass++) {
        Range spans = part_of(ceil_div(slab->chunks, span_chunks), passes, pass);
        Range inputs = {spans.first * w->span, min(spans.end * w->span, slab->chunks * CHUNK)};
        const i64 start = span_offset(w, inputs.first), bytes = span_offset(w, inputs.end) - start;
        Tile tile = {
            .panel_bytes = panel_bytes,
            .chunks = length(inputs) / CHUNK,
            .sums_step = SUMS_STEP,
            .resume = pass > 0,
            .upcoming_step = ceil_div(quantised ? step_bytes(op) : pair_bytes(w->dtype), count),
            .read_once = rows <= WIDE_ROWS && streams_past_caches(),
        };
        for (i64 column = columns.first, width; column < columns.end; column += width) {
            width = min(strip_width(rows, columns.end - column), columns.end - column);
            tile.panels = w->panels + start + column / PANEL * panel_bytes;
            // The tiles share the fetching of the next strip, so that memory is never idle.
            tile.upcoming = tile.panels + ceil_div(width, PANEL) * panel_bytes;
            if (rows <= WIDE_ROWS) {  // Memory is the limit, and it is fastest read just ahead.
                tile.upcoming = tile.panels + STREAM_AHEAD;
                tile.stream_end = tile.panels + panel_bytes;
            }
            if (!quantised) tile.panels += column_offset(w->dtype, 0, column);
            for (i64 t = 0; t < count; t++, tile.upcoming += bytes / count) {
                const i64 height = length(tile_rows[t]);
                char *staged = staged_tile(slab, tile_rows[t]);
                tile.rows = staged + inputs.first * height * staged_input_size(w);
                tile.sums = &sums[tile_rows[t].first - first_row][column - columns.first];
                if (quantised)
                    quantised(height, width, &tile, w, column % PANEL,
                              staged_scales(w, staged, height) + spans.first * height);
                else multiply(w->dtype, height, width, &tile);
            }
        }
    }
    for (i64 r = 0; r < rows; r++) {
        if (slab->call.token_slots && slab->call.token_slots[first_row + r] >= 0)
            take_updates(&slab->call, first_row + r, sums[r], columns);
        finish_row(&slab->call, row(slab->call.out, first_row + r), sums[r], columns);
    }
}

static void multiply_part(const void *job, i64 task) {
    const Slab *slab = slab_of(job, PRODUCT, task);
    task -= slab->first[PRODUCT];
    const Range tiles = part_of(slab->tiles, slab->blocks, task / slab->column_parts);
    const i64 all_grains = units_of(&slab->call.weights) * UNIT / slab->grain;
    const Range grains = part_of(all_grains, slab->column_parts, task % slab->column_parts);
    const i64 end = grains.end * slab->grain;
    for (i64 column = grains.first * slab->grain; column < end; column += BLOCK_COLUMNS)
        multiply_block(slab, tiles, (Range){column, min(column + BLOCK_COLUMNS, end)});
}

// Cuts one of a job's `count` slabs into tasks.
static void divide_slab(Slab *slab, i64 count) {
    const Weights *w = &slab->call.weights;
    const i64 rows = slab->call.tokens, units = units_of(w), threads = pool_threads();
    slab->chunks = ceil_div(w->inputs, CHUNK);
    slab->tiles = ceil_div(rows, TILE_ROWS);
    // With few outputs for the threads, a task gets a single panel, or else fewer rows.
    const bool narrow = units * count < FEW_TASKS * threads && rows <= WIDE_ROWS && !w->gated;
    slab->grain = narrow ? PANEL : UNIT;
    slab->blocks = max(ceil_div(slab->tiles, BLOCK_ROWS / TILE_ROWS),
                       min(slab->tiles, threads / (units * count)));
    const i64 work = rows / slab->blocks * units * UNIT * w->inputs * count;
    const i64 parts_each = min(ceil_div(work, threads * MIN_TASK_WORK), TASKS_PER_THREAD);
    slab->column_parts = min(units * UNIT / slab->grain, ceil_div(threads * parts_each, count));
    // One more block, of fewer rows, may fill the threads' last round.
    const i64 blocks = slab->blocks, parts = slab->column_parts;
    if (count == 1 && blocks > 1 && blocks < slab->tiles &&
        ceil_div((blocks + 1) * parts, threads) == ceil_div(blocks * parts, threads))
        slab->blocks++;
}

// No slab may be empty. `staging` has staged_row_bytes for each of their rows.
static void multiply_slabs(Slab *slabs, i64 count, char *staging) {
    i64 tiles = 0, tasks = 0;
    for (Slab *slab = slabs; slab < slabs + count; slab++) {
        divide_slab(slab, count);
        slab->staged = staging;
        staging += slab->call.tokens * staged_row_bytes(&slab->call.weights);
        slab->first[STAGING] = tiles, tiles += slab->tiles;
        slab->first[PRODUCT] = tasks, tasks += slab->blocks * slab->column_parts;
    }
    pool_run(stage_tile, &(Slabs){slabs, count}, tiles);
    pool_run(multiply_part, &(Slabs){slabs, count}, tasks);
}

static Error head_linear(const void *arguments) {
    const HeadLinear *call = arguments;
    const Linear *first = &call->first;
    const i64 most = max(SLAB_ROWS / call->heads, BLOCK_ROWS);
    const i64 staged = min(first->tokens, most) * call->heads * staged_row_bytes(&first->weights);
    char *staging = pool_workspace(staged + call->heads * sizeof(Slab));
    if (!staging) return OUT_OF_MEMORY;
    Slab *slabs = (Slab *)(staging + staged);
    for (i64 parts = ceil_div(first->tokens, most), i = 0; i < parts; i++) {
        Range rows = part_of(first->tokens, parts, i);
        for (i64 head = 0; head < call->heads; head++) {
            slabs[head] = (Slab){.call = *first};
            Linear *own = &slabs[head].call;
            own->weights = nth_matrix(first->weights, head);
            own->tokens = rows.end - rows.first;
            own->x.data = row(first->x, rows.first) + head * call->x_step;
            own->out.data = row(first->out, rows.first) + head * call->out_step;
            if (own->token_slots)
                own->token_slots += rows.first, own->updates.data = row(first->updates, rows.first);
        }
        multiply_slabs(slabs, call->heads, staging);
    }
    return NULL;
}

static Error linear(const void *arguments) {
    return head_linear(&(HeadLinear){.first = *(const Linear *)arguments, .heads = 1});
}
