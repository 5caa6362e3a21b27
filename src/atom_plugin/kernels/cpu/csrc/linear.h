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

INLINE i64 staged_row_bytes(const Weights *w) {
    i64 scales = w->element == INT8 ? ceil_div(w->inputs, w->span) * 4 : 0;
    i64 values = ceil_div(w->inputs, CHUNK) * staged_chunk_bytes(w->element);
    return values + round_up(scales, CACHE_LINE);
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

static void multiply_block(const Slab *slab, Range tiles, Range columns) {
    ALIGNED float sums[BLOCK_ROWS][SUMS_STEP];
    const Weights *w = &slab->call.weights;
    const i64 dtype = w->element, count = tiles.end - tiles.first;
    const i64 span_chunks = w->span / CHUNK, panel_bytes = panel_bytes_of(w);
    Range tile_rows[BLOCK_ROWS / TILE_ROWS] = {0};
    for (i64 t = 0; t < count; t++)
        tile_rows[t] = part_of(slab->call.tokens, slab->tiles, tiles.first + t);
    const i64 first_row = tile_rows[0].first, rows = tile_rows[count - 1].end - first_row;
    const i64 passes = count <= 2 ? 1 : ceil_div(slab->chunks, BLOCK_CHUNKS);

    for (i64 pass = 0; pass < passes; pass++) {
        Range spans = part_of(ceil_div(slab->chunks, span_chunks), passes, pass);
        Range chunks = {spans.first * span_chunks, min(spans.end * span_chunks, slab->chunks)};
        const char *start = w->panels + span_offset(w, chunks.first * CHUNK);
        Tile tile = {
            .panel_bytes = panel_bytes,
            .chunks = chunks.end - chunks.first,
            .sums_step = SUMS_STEP,
            .resume = pass > 0,
            .upcoming_step = ceil_div(pair_bytes(dtype), count),
            .read_once = rows <= WIDE_ROWS && streams_past_caches(),
            .span_chunks = span_chunks,
        };
        for (i64 column = columns.first, width; column < columns.end; column += width) {
            width = strip_width(rows, columns.end - column);
            tile.panels = start + column_offset(dtype, panel_bytes, column);
            tile.scales = start + scale_offset(dtype, panel_bytes, column);
            // The tiles share the fetching of the next strip, so that memory is never idle.
            tile.upcoming = tile.panels + ceil_div(width, PANEL) * panel_bytes;
            if (tile.read_once) tile.upcoming = tile.panels + STREAM_AHEAD;
            tile.stream_end = tile.panels + panel_bytes;
            for (i64 t = 0; t < count; t++) {
                i64 height = tile_rows[t].end - tile_rows[t].first;
                char *staged = staged_tile(slab, tile_rows[t]);
                tile.rows = staged + chunks.first * height * staged_chunk_bytes(dtype);
                tile.row_scales = staged_scales(w, staged, height) + spans.first * height;
                tile.sums = &sums[tile_rows[t].first - first_row][column - columns.first];
                multiply(dtype, height, width, &tile);
                tile.upcoming += tile.chunks * CHUNK / 2 * tile.upcoming_step;
            }
        }
    }
    for (i64 r = 0; r < rows; r++)
        finish_row(&slab->call, row(slab->call.out, first_row + r), sums[r], columns);
}

static void multiply_part(const void *job, i64 task) {
    const Slab *slab = slab_of(job, PRODUCT, task);
    task -= slab->first[PRODUCT];
    Range tiles = part_of(slab->tiles, slab->blocks, task / slab->column_parts);
    i64 all_units = units_of(&slab->call.weights);
    Range units = part_of(all_units, slab->column_parts, task % slab->column_parts);
    for (i64 column = units.first * UNIT; column < units.end * UNIT; column += BLOCK_COLUMNS)
        multiply_block(slab, tiles, (Range){column, min(column + BLOCK_COLUMNS, units.end * UNIT)});
}

// No slab may be empty. `staging` has staged_row_bytes for each of their rows.
static void multiply_slabs(Slab *slabs, i64 count, char *staging) {
    i64 tiles = 0, tasks = 0, threads = pool_threads();
    for (Slab *slab = slabs; slab < slabs + count; slab++) {
        const Weights *w = &slab->call.weights;
        const i64 rows = slab->call.tokens;
        slab->staged = staging, staging += rows * staged_row_bytes(w);
        slab->chunks = ceil_div(w->inputs, CHUNK);
        slab->tiles = ceil_div(rows, TILE_ROWS);
        slab->blocks = ceil_div(slab->tiles, BLOCK_ROWS / TILE_ROWS);
        i64 work = rows / slab->blocks * units_of(w) * UNIT * w->inputs * count;
        i64 parts_each = min(ceil_div(work, threads * MIN_TASK_WORK), TASKS_PER_THREAD);
        slab->column_parts = min(units_of(w), ceil_div(threads * parts_each, count));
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
        }
        multiply_slabs(slabs, call->heads, staging);
    }
    return NULL;
}

static Error linear(const void *arguments) {
    return head_linear(&(HeadLinear){.first = *(const Linear *)arguments, .heads = 1});
}
