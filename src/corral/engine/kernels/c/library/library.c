// The one entry to Corral's kernels.
//
// ggml-cpu offers each node of a graph to its "extra" code first. Loaded ahead of it, this library
// takes those calls. A node that no enabled kernel accepts goes on to llama.cpp's own. It also
// takes the call that runs a graph, for kernels that do the work of several nodes.

#define _GNU_SOURCE
#include "library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-cpu-impl.h"
#include "ggml-cpu.h"

#define EXPORT __attribute__((visibility("default")))

typedef struct {
    const char *name;
    const Operation *operation;
    enum ggml_type type;
    const Format *format;
    bool enabled;
} Kernel;

static Kernel kernels[] = {
    {"attention F16", &ATTENTION, GGML_TYPE_F16},
    {"attention Q8_0", &ATTENTION, GGML_TYPE_Q8_0},
    {"delta_net F32", &DELTA_NET, GGML_TYPE_F32},
    {"convolution F32", &CONVOLUTION, GGML_TYPE_F32},
// llama.cpp multiplies faster with AMX.
#ifndef __AMX_INT8__
    {"matmul Q2_K", &MATMUL, GGML_TYPE_Q2_K, &Q2_K},
    {"matmul Q3_K", &MATMUL, GGML_TYPE_Q3_K, &Q3_K},
    {"matmul Q4_K", &MATMUL, GGML_TYPE_Q4_K, &Q4_K},
    {"matmul Q5_K", &MATMUL, GGML_TYPE_Q5_K, &Q5_K},
    {"matmul Q6_K", &MATMUL, GGML_TYPE_Q6_K, &Q6_K},
    {"matmul IQ2_XXS", &MATMUL, GGML_TYPE_IQ2_XXS, &IQ2_XXS},
    {"matmul IQ2_XS", &MATMUL, GGML_TYPE_IQ2_XS, &IQ2_XS},
    {"matmul IQ2_S", &MATMUL, GGML_TYPE_IQ2_S, &IQ2_S},
    {"matmul IQ3_XXS", &MATMUL, GGML_TYPE_IQ3_XXS, &IQ3_XXS},
    {"matmul IQ3_S", &MATMUL, GGML_TYPE_IQ3_S, &IQ3_S},
    {"matmul IQ4_XS", &MATMUL, GGML_TYPE_IQ4_XS, &IQ4_XS},
    {"matmul IQ4_NL", &MATMUL, GGML_TYPE_IQ4_NL, &IQ4_NL},
    {"matmul Q4_0", &MATMUL, GGML_TYPE_Q4_0, &Q4_0},
    {"matmul Q4_1", &MATMUL, GGML_TYPE_Q4_1, &Q4_1},
    {"matmul Q5_0", &MATMUL, GGML_TYPE_Q5_0, &Q5_0},
    {"matmul Q5_1", &MATMUL, GGML_TYPE_Q5_1, &Q5_1},
    {"matmul Q8_0", &MATMUL, GGML_TYPE_Q8_0, &Q8_0},
    {"matmul MXFP4", &MATMUL, GGML_TYPE_MXFP4, &MXFP4},
    {"matmul F16", &MATMUL, GGML_TYPE_F16, &F16},
    {"matmul BF16", &MATMUL, GGML_TYPE_BF16, &BF16},
#endif
};

enum { KERNELS = sizeof kernels / sizeof *kernels };

// NULL past the last.
EXPORT const char *corral_kernel_name(int index) {
    return index < KERNELS ? kernels[index].name : NULL;
}

// Every kernel starts off, so that only those which passed their self-test ever run.
EXPORT void corral_enable_kernel(const char *name, bool enabled) {
    for (Kernel *kernel = kernels; kernel < kernels + KERNELS; kernel++)
        if (!strcmp(kernel->name, name)) kernel->enabled = enabled;
}

static const Operation *operation_of(const struct ggml_tensor *node) {
    switch (node->op) {
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID: return &MATMUL;
        case GGML_OP_FLASH_ATTN_EXT: return &ATTENTION;
        case GGML_OP_GATED_DELTA_NET: return &DELTA_NET;
        case GGML_OP_SSM_CONV: return &CONVOLUTION;
        default: return NULL;
    }
}

static const Kernel *kernel_for(const struct ggml_tensor *node) {
    const Operation *operation = operation_of(node);
    if (!operation || ggml_is_empty(node)) return NULL;
    const enum ggml_type type = node->src[operation->source]->type;
    for (const Kernel *kernel = kernels; kernel < kernels + KERNELS; kernel++)
        if (kernel->operation == operation && kernel->type == type)
            return kernel->enabled && operation->accepts(node, kernel->format) ? kernel : NULL;
    return NULL;
}

EXPORT bool corral_takes_node(const struct ggml_tensor *node) { return kernel_for(node); }

// These take the weights that llama.cpp has repacked, which only it can read.
static bool (*extra_work_size)(int threads, const struct ggml_tensor *node, size_t *size);
static bool (*extra_compute)(struct ggml_compute_params *params, struct ggml_tensor *node);
static enum ggml_status (*graph_compute)(struct ggml_cgraph *graph, struct ggml_cplan *plan);

__attribute__((constructor)) static void find_originals(void) {
    *(void **)&extra_work_size = dlsym(RTLD_NEXT, "ggml_cpu_extra_work_size");
    *(void **)&extra_compute = dlsym(RTLD_NEXT, "ggml_cpu_extra_compute_forward");
    *(void **)&graph_compute = dlsym(RTLD_NEXT, "ggml_graph_compute");
}

EXPORT bool ggml_cpu_extra_work_size(int threads, const struct ggml_tensor *node, size_t *size) {
    if (extra_work_size(threads, node, size)) return true;
    const Kernel *kernel = kernel_for(node);
    if (!kernel || !kernel->operation->run) return false;
    Arena work = {0};
    kernel->operation->reserve(node, kernel->format, threads, &work);
    // The real buffer may start anywhere in a line.
    *size = work.next + CACHE_LINE;
    return true;
}

EXPORT bool ggml_cpu_extra_compute_forward(struct ggml_compute_params *params,
                                           struct ggml_tensor *node) {
    if (extra_compute(params, node)) return true;
    const Kernel *kernel = kernel_for(node);
    if (!kernel || !kernel->operation->run) return false;
    const Team team = {params->ith, params->nth, params->threadpool};
    kernel->operation->run(node, kernel->format, &team, &(Arena){(uintptr_t)params->wdata});
    return true;
}

static const Operation *fusion_for(const struct ggml_tensor *node) {
    const Operation *operation = operation_of(node);
    const bool runs = operation && operation->fuse && node->flags & GGML_TENSOR_FLAG_COMPUTE;
    return runs && kernel_for(node) ? operation : NULL;
}

// llama.cpp keeps a graph from one batch to the next, so it is left as it is.
EXPORT enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    const size_t list_bytes = graph->n_nodes * sizeof *graph->nodes;
    Arena memory = {list_bytes};
    const Operation *operation;
    for (int i = 0; i < graph->n_nodes; i++)
        if ((operation = fusion_for(graph->nodes[i]))) take(&memory, operation->fusion_bytes);
    struct ggml_cgraph fused = *graph;
    if (memory.next == list_bytes || !(fused.nodes = malloc(memory.next + CACHE_LINE)))
        return graph_compute(graph, plan);

    memory.next = (uintptr_t)memcpy(fused.nodes, graph->nodes, list_bytes) + list_bytes;
    for (int i = 0; i < graph->n_nodes; i++)
        if ((operation = fusion_for(graph->nodes[i])))
            operation->fuse(&fused, i, take(&memory, operation->fusion_bytes));
    const enum ggml_status status = graph_compute(&fused, plan);
    free(fused.nodes);
    return status;
}

void wait_for_team(const Team *team) { ggml_barrier(team->pool); }
void reset_jobs(const Team *team) { ggml_threadpool_chunk_set(team->pool, team->threads); }
int claim_job(const Team *team) { return ggml_threadpool_chunk_add(team->pool, 1); }
