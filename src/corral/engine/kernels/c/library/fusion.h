// For kernels that do the work of several nodes. They edit a copy of the graph's list of nodes.
//
// The graph's memory was laid out for the original nodes, and a tensor's place is given to another
// after its last use. So a kernel reads only what is alive at the node that it replaces.

#pragma once

#include "ggml-impl.h"
#include "library.h"

typedef struct ggml_tensor Tensor;

static inline int uses_of(const struct ggml_cgraph *graph, const Tensor *tensor) {
    const size_t at = ggml_hash_find(&graph->visited_hash_set, tensor);
    const bool known = at != GGML_HASHSET_FULL && ggml_bitset_get(graph->visited_hash_set.used, at);
    // The caller reads an output.
    return known ? graph->use_counts[at] + !!(tensor->flags & GGML_TENSOR_FLAG_OUTPUT) : -1;
}

// Where `tensor` is among the nodes before `end`, or -1.
static inline int index_before(const struct ggml_cgraph *graph, const Tensor *tensor, int end) {
    while (--end >= 0 && graph->nodes[end] != tensor) continue;
    return end;
}

static inline bool computes(const Tensor *node) {
    return !ggml_op_is_empty(node->op) && !ggml_is_empty(node) &&
           node->flags & GGML_TENSOR_FLAG_COMPUTE;
}

// The next node after `index` that computes, or the count of nodes.
static inline int next_at_work(const struct ggml_cgraph *graph, int index) {
    while (++index < graph->n_nodes && !computes(graph->nodes[index])) continue;
    return index;
}

static inline const Tensor *owner_of(const Tensor *tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

static inline bool has_float_rows(const Tensor *tensor) {
    return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float);
}

static inline void drop_node(struct ggml_cgraph *graph, int index) {
    static Tensor nothing;
    graph->nodes[index] = &nothing;
}

// Every thread calls `function` in its place. `copy` holds the new node.
static inline void replace_node(struct ggml_cgraph *graph, int index, Tensor *copy,
                                ggml_custom_op_t function, void *argument) {
    *copy = *graph->nodes[index];
    copy->op = GGML_OP_CUSTOM;
    const struct ggml_custom_op_params call = {function, GGML_N_TASKS_MAX, argument};
    ggml_set_op_params(copy, &call, sizeof call);
    graph->nodes[index] = copy;
}
