// For ThreadSanitizer: ranks as threads, each with a pool of its own from its copy of the library.
// The arguments are those copies. It fails if a task did not run exactly once, or a sum is wrong.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "abi.h"

enum { MOST_RANKS = 8, BYTES_EACH = 200 << 10, ROUNDS = 150, ROWS = 1100, WIDTH = 64 };

typedef struct {
    Ranks ranks;
    const Op *tier;
    __typeof__(atom_run) *run;
    float ones[ROWS][WIDTH], x[ROWS][WIDTH], gathered[ROWS][MOST_RANKS * WIDTH];
} Rank;

static void run(const Rank *own, i64 threads, i64 op, const void *arguments) {
    Error error = own->run(own->tier, threads, &(Call){op, arguments}, 1);
    if (error) exit(puts(error) | 1);
}

static void *take_part(void *data) {
    static const i64 pool_sizes[] = {2, 64, 3, 9, 1, 20};
    Rank *own = data;
    const i64 rank = own->ranks.rank, size = own->ranks.size;
    const Rows x = {(char *)own->x, sizeof *own->x}, ones = {(char *)own->ones, x.stride};
    const Rows gathered = {(char *)own->gathered, sizeof *own->gathered};
    for (i64 round = 0; round < ROUNDS; round++) {
        const i64 threads = pool_sizes[(round / 5 + rank) % 6];
        const i64 rows = 1 + round * 397 % (round % 2 ? ROWS : 90);
        for (i64 r = 0; r < rows; r++)
            for (i64 i = 0; i < WIDTH; i++) own->x[r][i] = round + r + rank, own->ones[r][i] = 1;
        for (int i = 0; i < 3; i++)
            run(own, threads, COPY, &(Copy){F32, rows, 1, WIDTH, 1, ones, x, 0, 0});
        if (round % 7 == rank) usleep(2000);  // so that workers and other ranks fall asleep
        run(own, threads, ALL_GATHER,
            &(AllGather){own->ranks, rows, x.stride, size * x.stride, x.data, gathered});
        run(own, threads, ALL_REDUCE, &(AllReduce){own->ranks, F32, rows * WIDTH, x.data});
        for (i64 r = 0; r < rows; r++)
            for (i64 i = 0; i < size * WIDTH; i++)
                if (own->gathered[r][i] != round + r + 3 + i / WIDTH ||
                    own->x[r][i % WIDTH] != (round + r + 3) * size + size * (size - 1) / 2)
                    exit(printf("round %ld is wrong in row %ld\n", round, r) | 1);
    }
    return NULL;
}

int main(int count, char **arguments) {
    static Rank ranks[MOST_RANKS];
    pthread_t threads[MOST_RANKS];
    const int size = count - 1, file = memfd_create("ranks", 0);
    if (ftruncate(file, size * BYTES_EACH)) return 1;
    char *memory = mmap(NULL, size * BYTES_EACH, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    for (int r = 0; r < size; r++) {
        void *library = dlopen(arguments[r + 1], RTLD_NOW);
        if (!library) return puts(dlerror()) | 1;
        ranks[r].tier = ((__typeof__(atom_tier) *)dlsym(library, "atom_tier"))("portable");
        ranks[r].run = dlsym(library, "atom_run");
        ranks[r].ranks = (Ranks){r, size, open(path, O_RDWR), BYTES_EACH, memory, 600};
        run(&ranks[r], 1, JOIN_RANKS, &ranks[r].ranks);
    }
    for (int r = 0; r < size; r++) pthread_create(&threads[r], NULL, take_part, &ranks[r]);
    for (int r = 0; r < size; r++) pthread_join(threads[r], NULL);
    return 0;
}
