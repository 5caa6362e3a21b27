// What crosses between Python and C. abi.py mirrors it, and checks the sizes at load.
// Python checks shapes, dtypes and strides. Indices change on every replay, so the ops check those.
#pragma once
#include <stdint.h>

typedef int64_t i64;
typedef const char *Error;  // NULL is success

enum { F32, BF16, F16, FP8, INT8, FP4, INT4 };
enum {
    PACK, EMBED, LINEAR, HEAD_LINEAR, NORM, ROUTE, EXPERTS,
    ROTATE_AND_CACHE, ATTEND, SELECT, LOG_SOFTMAX, SAMPLE,
    COPY, SCALE_BY_POSITION, JOIN_RANKS, ALL_REDUCE, ALL_GATHER, NORM_ACROSS_RANKS,
    PIN_THREADS, PLACE_MEMORY, DELTA_NET, SIGMOID_GATE, MULTI_AXIS_ROPE, LORA, OPS
};

// Weights are packed in panels of PANEL outputs, each one stream over all the inputs.
// Outputs are padded to whole units, and inputs to whole chunks.
enum { PANEL = 16, UNIT = 2 * PANEL, CHUNK = 32 };
// A quantised panel is cut into spans of inputs, each led by its outputs' scales.
enum { MAX_SPAN = 256 };  // so that a span's integer sums fit in 32 bits
enum { MAX_HEAD_DIM = 576, MAX_INDEX_HEADS = 128, MAX_EXPERTS = 1024, NO_TOKEN = -1 };
enum { MAX_KEY_DIM = 256, MAX_CONV_WIDTH = 16, PADDING_SLOT = 0, ROPE_AXES = 3, MAX_LORA_RANK = 512 };

typedef struct {
    char *data;
    i64 stride;  // in bytes, like every stride here
} Rows;

typedef struct {
    const void *data;
    i64 wide;  // int64, or else int32
} Indices;

// How a product's input is quantised.
typedef struct {
    i64 element;  // F32 leaves it as it is
    i64 group, power_of_two;
    const float *scale;  // NULL, unless it is static
} InputQuant;

typedef struct {
    char *panels;
    i64 dtype, element;  // of the inputs, and of the weights
    i64 inputs, outputs, span;
    i64 gated;    // each unit is a gate panel, then an up panel
    float *bias;  // in the panels' order, or NULL
    double scale, soft_cap;              // on a plain output; a cap of 0 is none
    double slope, cubic, limit, offset;  // of the gate
    InputQuant input_quant;
    i64 scale_dtype, has_zero_points;  // under INT4
    const int32_t *input_order;        // which feature of x each input is, or NULL
    i64 bytes;  // of the panels
} Weights;

typedef struct {
    Weights weights;
    Rows source, scales, zero_points;  // a quantised row has one of each for each span
    i64 is_up;
} Pack;

typedef struct {
    Weights weights;
    i64 first, total;  // These are a run of the vocabulary's rows. The rest give zeros.
    i64 tokens;
    Indices ids;
    Rows out;
} Embed;

typedef struct {
    Weights weights;
    i64 tokens, out_dtype;
    Rows x, out;
    // Of a gated one, or NULL. A token that has a slot has a row of updates: the gate's, then up's.
    const int32_t *token_slots;
    Rows updates;
} Linear;

typedef struct {
    Linear first;  // the first head's; the panels of the rest follow
    i64 heads, x_step, out_step;
} HeadLinear;

typedef struct {
    i64 dtype, tokens, heads, width;  // a row is `heads` times `width`
    const void *weight, *bias;  // the bias makes it a layer norm, and may be NULL
    double eps, weight_offset;
    Rows x, residual, out;  // the residual may be NULL
} Norm;

typedef struct {
    i64 tokens, experts, top_k, shared, n_group, topk_group, renormalize;
    double scale;
    const float *correction_bias;  // NULL for a softmax
    Rows scores, ids, weights;  // fp32, int32 and fp32
} Route;

typedef struct {
    Weights gate_up, down;  // the first expert's; the panels and biases of the rest follow
    i64 first, count, total;  // These are a run of the layer's. The rest add nothing.
    i64 tokens, slots;
    Rows x, out, ids, weights;
} Experts;

// Rewritten between replays: recorded calls only point to it.
typedef struct {
    i64 sequences, tokens;
    Indices query_start, seq_lens, positions, slots, block_table;
    i64 table_width, table_step;  // entries in a row, and from one row to the next
} Step;

typedef struct {
    char *data;
    i64 block_stride, head_stride, token_stride;
} Pages;

typedef struct {
    i64 dtype, cache_dtype, heads, kv_heads, head_dim, value_dim;
    i64 sliding_window, index_topk;  // 0 is none
    double scale, key_scale, value_scale;
    i64 blocks, block_size;
    Pages keys, values;
    const Step *step;
    double soft_cap;  // 0 is none
} Layer;

typedef struct {
    Layer layer;
    i64 tokens;
    Rows q, k, v;  // v is NULL if k holds it
    const float *angles;  // or NULL
    i64 angle_rows, angle_width, rope_start;
} RotateAndCache;

typedef struct {
    Layer layer;
    i64 tokens;
    Rows q, out;
    const float *sinks;  // or NULL
    Rows selected;       // int32, if the layer has a top
} Attend;

typedef struct {
    Layer layer;
    i64 tokens;
    Rows q, weights, selected;
} Select;

typedef struct {
    i64 dtype, key_heads, value_heads, key_dim, value_dim, conv_width, max_drafts;
    const float *conv_weight, *decay_rate, *dt_bias, *gain;
    double eps, l2_eps;
    i64 slots, block_size;
    Rows states, inputs, drafts, lengths;  // fp32, a row for each slot
    const Step *step;
    i64 tokens;
    Rows x, out;
} DeltaNet;

typedef struct {
    i64 dtype, tokens, width, gates;  // one gate for a token, or one for each feature
    Rows x, gate;
} SigmoidGate;

typedef struct {
    i64 dtype, tokens, heads, kv_heads, head_dim;
    Rows q, k, positions;  // ROPE_AXES int64 positions for each token
    const float *angles;
    const int32_t *axes;  // of each frequency
    i64 angle_rows, angle_width;
} MultiAxisRope;

typedef struct {
    i64 dtype, inputs, outputs, slots;
    Rows a, b;  // a row for each slot, in panels
    const int32_t *ranks;  // 0 where a slot has no update
    const float *scales;
    i64 tokens;
    const int32_t *token_slots;  // negative for none
    Rows x, out;
} Lora;

typedef struct {
    i64 rows, width;
    Rows logits, out;
} LogSoftmax;

typedef struct {
    i64 rows, width, top_p_of_whole;
    Rows logits, kept;  // `kept` may be NULL
    const float *temperature, *top_p, *min_p;
    const i64 *top_k, *seeds, *positions;
    i64 *tokens;
} Sample;

typedef struct {
    i64 dtype, tokens, heads, width, adds;
    Rows x, out;
    i64 x_step, out_step;  // from one head to the next
} Copy;

typedef struct {
    i64 dtype, tokens, width, positions;
    Rows x, scales;  // one fp32 scale for each position
    const Step *step;
} ScaleByPosition;

// The processes that share a model, and a file that all of them have mapped.
typedef struct {
    i64 rank, size, file, bytes_each;  // the last in whole pages
    char *memory;
    double timeout;  // seconds
} Ranks;

typedef struct {
    Ranks ranks;
    i64 dtype, count;
    char *x;
} AllReduce;

typedef struct {
    Ranks ranks;
    i64 rows, row_bytes, out_row_bytes;  // columns that `out` has no room for are dropped
    const char *x;
    Rows out;
} AllGather;

typedef struct {
    i64 width;
    const void *weight;
    Rows x;
} NormPart;

typedef struct {
    Ranks ranks;
    i64 dtype, tokens;
    double eps;
    NormPart q, k;
} NormAcrossRanks;

// CPUs or NUMA nodes, a bit for each.
enum { MAX_IDS = 4096 };
typedef struct {
    uint64_t words[MAX_IDS / 64];
} IdSet;

typedef struct {
    i64 threads;
    const IdSet *cpus;  // for each thread
} PinThreads;

typedef struct {
    void *memory;  // whole pages, not yet written
    i64 bytes, interleaves;
    IdSet nodes;
} PlaceMemory;

typedef struct {
    i64 op;
    const void *arguments;
} Call;

typedef Error (*Op)(const void *arguments);

#define EXPORT __attribute__((visibility("default")))

// The ops of one instruction set, or NULL if this CPU lacks it.
EXPORT const Op *atom_tier(const char *isa);
// The size of an op's arguments. For OPS, that of a Step, which they only point to.
EXPORT i64 atom_size_of(i64 op);
EXPORT Error atom_run(const Op *tier, i64 threads, const Call *calls, i64 count);
