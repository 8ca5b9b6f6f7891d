// The gated delta rule, in one pass over its state.
//
// llama.cpp copies each sequence's state out of the cache, walks it four times for each token, and
// copies it back. The rows of a state are independent, so here a few at a time come into the L1
// cache, meet all tokens there, and are written where the cache keeps them.

#include "fusion.h"
#include "tile.h"

enum { BLOCK_ROWS = 32, MOST_SEQUENCES = 256 };

typedef struct {
    Tensor replacement;
    const Tensor *node;
    int64_t size, heads, tokens, sequences;
    const char *sources[MOST_SEQUENCES];
    // The states after the last `kept` tokens, the latest first. Drafts are taken back with them.
    char *targets;
    size_t sequence_stride, snapshot_stride;
    int64_t kept;
} DeltaNet;

// Heads may share their queries and keys.
static const float *vector_of(const DeltaNet *net, int source, int64_t head, int64_t token,
                              int64_t sequence) {
    const Tensor *t = net->node->src[source];
    return (const float *)((const char *)t->data + head % t->ne[1] * t->nb[1] + token * t->nb[2] +
                           sequence / (net->sequences / t->ne[3]) * t->nb[3]);
}

static char *target_of(const DeltaNet *net, int64_t sequence, int64_t snapshot) {
    return net->targets + sequence * net->sequence_stride + snapshot * net->snapshot_stride;
}

// Each row decays, and then moves along the key until it answers that with more of its value.
// Its answer to the query follows from the old row too, so both come from one reading.
static void advance(const DeltaNet *net, int64_t sequence, int64_t head, int64_t token, int64_t top,
                    const float *from, float *to) {
    enum { QUERY, KEY, VALUE, GATE, RATE };
    const int64_t size = net->size, vectors = size / LANES, rows = min(BLOCK_ROWS, size - top);
    const float *query = vector_of(net, QUERY, head, token, sequence);
    const float *key = vector_of(net, KEY, head, token, sequence);
    const float *value = vector_of(net, VALUE, head, token, sequence) + top;
    const float *gate = vector_of(net, GATE, head, token, sequence);
    const float rate = *vector_of(net, RATE, head, token, sequence);

    Floats decays[vectors], keys[vectors], queries[vectors], overlaps = {0};
    const Floats shared = splat(expf(*gate));
    const bool has_own_gates = net->node->src[GATE]->ne[0] > 1;
    for (int64_t i = 0; has_own_gates && i < size; i++) ((float *)decays)[i] = expf(gate[i]);
    for (int64_t i = 0; i < vectors; i++) {
        const Floats k = load_floats(key + i * LANES), q = load_floats(query + i * LANES);
        if (!has_own_gates) decays[i] = shared;
        keys[i] = k * decays[i];
        queries[i] = q * decays[i];
        overlaps = multiply_add(k, q, overlaps);
    }

    float recalled[BLOCK_ROWS], answers[BLOCK_ROWS];
    for (int64_t r = 0; r < rows; r += 4) {
        Floats for_key[4] = {0}, for_query[4] = {0};
        for (int64_t i = 0; i < vectors; i++) {
            if (!token)
                fetch(from + (r + BLOCK_ROWS / 4) * size + 4 * i * LANES, 4 * sizeof(Floats));
            UNROLL for (int j = 0; j < 4; j++) {
                const Floats row = load_floats(from + (r + j) * size + i * LANES);
                for_key[j] = multiply_add(row, keys[i], for_key[j]);
                for_query[j] = multiply_add(row, queries[i], for_query[j]);
            }
        }
        store_four_sums(recalled + r, for_key);
        store_four_sums(answers + r, for_query);
    }

    const float overlap = sum_of(overlaps), scale = 1 / sqrtf(size);
    float *output = (float *)net->node->data +
                    ((sequence * net->tokens + token) * net->heads + head) * size + top;
    for (int64_t r = 0; r < rows; r += 4) {
        Floats deltas[4];
        UNROLL for (int j = 0; j < 4; j++) {
            const float delta = (value[r + j] - recalled[r + j]) * rate;
            output[r + j] = (answers[r + j] + delta * overlap) * scale;
            deltas[j] = splat(delta);
        }
        for (int64_t i = 0; i < vectors; i++) {
            const Floats k = load_floats(key + i * LANES), decay = decays[i];
            UNROLL for (int j = 0; j < 4; j++) {
                const int64_t at = (r + j) * size + i * LANES;
                store_floats(to + at, multiply_add(load_floats(from + at), decay, deltas[j] * k));
            }
        }
    }
}

static void run(Tensor *replacement, int thread, int threads, void *argument) {
    const DeltaNet *net = argument;
    const int64_t blocks = divide_up(net->size, BLOCK_ROWS),
                  jobs = net->sequences * net->heads * blocks;
    for (int64_t job = jobs * thread / threads; job < jobs * (thread + 1) / threads; job++) {
        const int64_t top = job % blocks * BLOCK_ROWS, head = job / blocks % net->heads;
        const int64_t sequence = job / blocks / net->heads,
                      start = (head * net->size + top) * net->size;
        const float *from = (const float *)net->sources[sequence] + start;
        for (int64_t token = 0; token < net->tokens; token++) {
            const int64_t snapshot = min(net->tokens - 1 - token, net->kept - 1);
            float *to = (float *)target_of(net, sequence, snapshot) + start;
            advance(net, sequence, head, token, top, from, to);
            from = to;
        }
    }
}

// The states follow the outputs in the node's result. If the next node only copies them away, and
// no other reads them, they are written there at once.
static void skip_scatter(DeltaNet *net, struct ggml_cgraph *graph, int index) {
    const int next = next_at_work(graph, index);
    if (next == graph->n_nodes || graph->nodes[next]->op != GGML_OP_CPY) return;
    const Tensor *states = graph->nodes[next]->src[0], *target = graph->nodes[next]->src[1];
    if (states->src[0] != net->node || states->data != net->targets ||
        !ggml_is_contiguous(states) || uses_of(graph, states) != 1 || !has_float_rows(target) ||
        target->ne[0] * sizeof(float) != net->sequence_stride || target->ne[1] != net->sequences ||
        ggml_nrows(target) != net->sequences * net->kept)
        return;
    int others = uses_of(graph, net->node) - 1;
    for (int at = index + 1; others > 0 && at < graph->n_nodes; at++) {
        const Tensor *view = graph->nodes[at];
        others -= view->src[0] == net->node && view->op == GGML_OP_VIEW &&
                  (char *)view->data + ggml_nbytes(view) <= net->targets;
    }
    if (others) return;
    net->targets = target->data;
    net->sequence_stride = target->nb[1];
    net->snapshot_stride = target->nb[2];
    drop_node(graph, next);
}

// Likewise, states that were gathered from the cache for this node alone are read where they are.
static void skip_gather(DeltaNet *net, struct ggml_cgraph *graph, int index) {
    const Tensor *states = net->node->src[5], *gather = owner_of(states);
    const int start = index_before(graph, gather, index);
    if (start < 0 || gather->op != GGML_OP_GET_ROWS || ggml_nbytes(gather) != ggml_nbytes(states))
        return;
    const Tensor *cache = gather->src[0], *rows = gather->src[1];
    if (!has_float_rows(cache) || !ggml_is_vector(rows) || rows->ne[0] != net->sequences ||
        owner_of(rows)->op != GGML_OP_NONE || owner_of(cache)->op != GGML_OP_NONE)
        return;
    for (; states != gather; states = states->src[0])
        if (uses_of(graph, states) != 1) return;
    int others = uses_of(graph, gather) - 1;
    for (int at = start + 1; at < index; at++) {
        const Tensor *node = graph->nodes[at];
        if (computes(node) && owner_of(node) == owner_of(cache)) return;
        others -= node->src[0] == gather && ggml_is_empty(node);
    }
    if (others) return;

    const char *sources[MOST_SEQUENCES];
    for (int64_t own = 0; own < net->sequences; own++) {
        const int32_t row = *(const int32_t *)((const char *)rows->data + own * rows->nb[0]);
        sources[own] = (const char *)cache->data + row * cache->nb[1];
        // A sequence that moves, or starts as a copy, may read where another writes.
        for (int64_t other = 0; other < net->sequences; other++)
            for (int64_t snapshot = 0; snapshot < net->kept; snapshot++)
                if (other != own && sources[own] == target_of(net, other, snapshot)) return;
    }
    memcpy(net->sources, sources, net->sequences * sizeof *sources);
    drop_node(graph, start);
}

static void fuse(struct ggml_cgraph *graph, int index, void *memory) {
    const Tensor *node = graph->nodes[index], *states = node->src[5];
    const int64_t *shape = node->src[2]->ne;
    DeltaNet *net = memory;
    *net = (DeltaNet){
        .node = node,
        .size = shape[0],
        .heads = shape[1],
        .tokens = shape[2],
        .sequences = shape[3],
        .targets = (char *)node->data + ggml_nelements(node->src[2]) * sizeof(float),
        .sequence_stride = states->nb[3],
        .snapshot_stride = ggml_nbytes(states),
        .kept = min(ggml_get_op_params_i32(node, 0), shape[2]),
    };
    for (int64_t i = 0; i < net->sequences; i++)
        net->sources[i] = (const char *)states->data + i * states->nb[3];
    skip_scatter(net, graph, index);
    skip_gather(net, graph, index);
    replace_node(graph, index, &net->replacement, run, net);
}

static bool accepts(const Tensor *node, const Format *format) {
    return node->src[2]->ne[0] % LANES == 0 && node->src[2]->ne[3] <= MOST_SEQUENCES;
}

const Operation DELTA_NET = {0, accepts, .fuse = fuse, .fusion_bytes = sizeof(DeltaNet)};
