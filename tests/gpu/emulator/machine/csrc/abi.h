// What Python sees. cffi parses this file, so it has no preprocessor lines.

// Operands are numbered as the ISA numbers them, with the accumulators after the vector registers.
enum { ABSENT = -1, VCC = 106, EXEC = 126, VECTOR = 256, ACCUMULATOR = 512, OPERANDS = 768 };

enum space { GLOBAL, BUFFER, SCRATCH, LDS };
enum half { WHOLE, LOW_HALF, HIGH_HALF };
enum number { U32, I8, F32, F16, BF16, FP8, FP8_FNUZ, BF8, FP4 };

struct wave;
struct step;
typedef void handler(struct wave *, const struct step *);
// One of tinygrad's. It reads its operands' numbers from the instruction at the program counter.
typedef void arithmetic(uint32_t *scalars, uint32_t *vectors, uint32_t *memory,
                        uint32_t *accumulators);

// A decoded instruction. Each handler reads only the fields that concern it.
struct step {
    handler *run;
    int size;
    bool is_vector;
    int target, sources[3];

    arithmetic *compute;
    uint32_t rewritten[4];  // what `compute` is shown, if not the instruction itself
    int first_source_bit;   // where its number is in the instruction, or ABSENT

    enum space space;
    int address, base, scalar_offset;
    int parts, offsets[2], bytes;
    bool is_signed;
    enum half half;

    int8_t from_lane[64];  // or ABSENT
    uint64_t enabled_lanes;
    bool zero_if_absent;
    uint32_t keep_bits, flip_bits;

    enum number numbers[2];
    int rows, depth, scales[2], shifts[2];
    int immediate;
};

struct span {
    uint64_t start, end;
};

struct launch {
    uint8_t *image;
    uint64_t image_bytes, entry;
    struct step **steps;  // one for each word of the image, null until it is first reached
    struct step *(*decode)(uint64_t offset);

    int lanes, grid[3], workgroup[3];
    bool is_rdna;
    bool interleaves;  // whether a wave that waits for memory gives way to the next
    uint32_t lds_bytes, scratch_bytes;
    uint32_t user_registers[32];
    int user_count;
    bool wants_workgroup_id[3];

    struct span *spans;  // the memory that the kernel was given
    int span_count;

    uint64_t executed, stray_reads, stray_read_at;
    uint64_t fault_at;
    char fault[200];
};

bool run_launch(struct launch *);

void nothing(struct wave *, const struct step *);
void end_program(struct wave *, const struct step *);
void wait_for_memory(struct wave *, const struct step *);
void barrier(struct wave *, const struct step *);
void compute(struct wave *, const struct step *);
void compute_rewritten(struct wave *, const struct step *);
void set_skipping(struct wave *, const struct step *);
void start_indexing(struct wave *, const struct step *);
void stop_indexing(struct wave *, const struct step *);
void set_overflow_mode(struct wave *, const struct step *);

void scalar_load(struct wave *, const struct step *);
void load(struct wave *, const struct step *);
void load_to_lds(struct wave *, const struct step *);
void load_transposed(struct wave *, const struct step *);
void store(struct wave *, const struct step *);
void atomic_add(struct wave *, const struct step *);
void compare_and_swap(struct wave *, const struct step *);

void compute_across_lanes(struct wave *, const struct step *);
void swizzle(struct wave *, const struct step *);
void gather_lanes(struct wave *, const struct step *);
void scatter_lanes(struct wave *, const struct step *);
void permute_rows(struct wave *, const struct step *);
void swap_rows(struct wave *, const struct step *);

void multiply_matrices(struct wave *, const struct step *);
void narrow_pair(struct wave *, const struct step *);
void widen(struct wave *, const struct step *);
