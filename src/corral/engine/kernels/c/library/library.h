// What the library's entry needs to know of an operation, and what it gives one to run with.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "ggml.h"

enum { CACHE_LINE = 64 };

// Every thread of llama.cpp's pool runs each operation.
typedef struct {
    int thread, threads;
    struct ggml_threadpool *pool;
} Team;

void wait_for_team(const Team *team);
// Jobs are numbered from 0. A thread's first is its own number, and it claims the others. One
// thread resets the count, and the team then waits.
void reset_jobs(const Team *team);
int claim_job(const Team *team);

// Hands out parts of the buffer that the threads share. Starting from 0, it only adds up sizes.
typedef struct {
    uintptr_t next;
} Arena;

static inline void *take(Arena *arena, size_t bytes) {
    const uintptr_t start = GGML_PAD(arena->next, CACHE_LINE);
    arena->next = start + bytes;
    return (void *)start;
}

// How one type of weights is multiplied.
typedef struct Format Format;

typedef struct {
    // Which of a node's sources has the type that chooses the kernel.
    int source;
    bool (*accepts)(const struct ggml_tensor *node, const Format *format);
    void (*reserve)(const struct ggml_tensor *node, const Format *format, int threads, Arena *work);
    void (*run)(const struct ggml_tensor *node, const Format *format, const Team *team,
                Arena *work);
    // In place of those two: edits the graph around a node, with that much memory. See fusion.h.
    void (*fuse)(struct ggml_cgraph *graph, int index, void *memory);
    size_t fusion_bytes;
} Operation;

extern const Operation MATMUL, ATTENTION, DELTA_NET, CONVOLUTION;
extern const Format Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS;
extern const Format Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4, F16, BF16;

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
