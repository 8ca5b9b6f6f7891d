// The short causal convolution of recurrent layers.
//
// llama.cpp transposes a batch to put it behind each channel's last values, copies the new last
// ones to the cache, and convolves one value at a time. Here the batch is read as it lies, with a
// channel in each lane.

#include "fusion.h"
#include "tile.h"

enum { CHANNELS = 256, MOST_TAPS = 8, MOST_SNAPSHOTS = 32 };

typedef struct {
    // In place of the concatenation, the work is done into its memory. In place of the convolution,
    // whose memory is free only by then, it is copied.
    Tensor work, done, copy;
    const Tensor *history, *batch, *weights;
    // Each is where `taps - 1` values of every channel go, from that position on.
    struct {
        const Tensor *target;
        int64_t position;
    } snapshots[MOST_SNAPSHOTS];
    int snapshot_count;
} Convolution;

static void convolve(const Convolution *c, int64_t sequence, int64_t first) {
    const int64_t taps = c->weights->ne[0], kept = taps - 1, tokens = c->batch->ne[0];
    const int64_t channels = c->weights->ne[1], count = min(CHANNELS, channels - first);
    const float *own_weights = (const float *)c->weights->data + first * taps;
    const float *own_history =
        (const float *)c->history->data + (sequence * channels + first) * kept;
    float weights[MOST_TAPS][CHANNELS], history[MOST_TAPS][CHANNELS];
    for (int64_t tap = 0; tap < taps; tap++)
        for (int64_t i = 0; i < count; i++) weights[tap][i] = own_weights[i * taps + tap];
    for (int64_t tap = 0; tap < kept; tap++)
        for (int64_t i = 0; i < count; i++) history[tap][i] = own_history[i * kept + tap];

    const char *batch = (const char *)c->batch->data + sequence * c->batch->nb[2];
#define VALUES_AT(position)                \
    ((position) < kept ? history[position] \
                       : (const float *)(batch + ((position) - kept) * c->batch->nb[0]) + first)
    for (int64_t token = 0; token < tokens; token++) {
        float *output = (float *)c->done.data + (sequence * tokens + token) * channels + first;
        const float *values[MOST_TAPS];
        for (int64_t tap = 0; tap < taps; tap++) values[tap] = VALUES_AT(token + tap);
        for (int64_t i = 0; i < count; i += LANES) {
            Floats sum = {0};
            for (int64_t tap = 0; tap < taps; tap++)
                sum =
                    multiply_add(load_floats(values[tap] + i), load_floats(weights[tap] + i), sum);
            store_floats(output + i, sum);
        }
    }
    for (int s = 0; s < c->snapshot_count; s++) {
        const Tensor *target = c->snapshots[s].target;
        float *saved = (float *)((char *)target->data + sequence * target->nb[1]) + first * kept;
        for (int64_t tap = 0; tap < kept; tap++) {
            const float *values = VALUES_AT(c->snapshots[s].position + tap);
            for (int64_t i = 0; i < count; i++) saved[i * kept + tap] = values[i];
        }
    }
}

static void run(Tensor *work, int thread, int threads, void *argument) {
    const Convolution *c = argument;
    const int64_t blocks = divide_up(c->weights->ne[1], CHANNELS), jobs = c->batch->ne[2] * blocks;
    for (int64_t job = jobs * thread / threads; job < jobs * (thread + 1) / threads; job++)
        convolve(c, job / blocks, job % blocks * CHANNELS);
}

// Whether `node` copies a window of every channel to a row of the cache for each sequence.
static bool is_snapshot(const struct ggml_cgraph *graph, const Tensor *node, const Tensor *joined) {
    const Tensor *window = node->src[0], *target = node->src[1], *history = joined->src[0];
    return node->op == GGML_OP_CPY && window->src[0] == joined && uses_of(graph, window) == 1 &&
           ggml_are_same_shape(window, history) &&
           !memcmp(window->nb, joined->nb, 3 * sizeof(size_t)) && has_float_rows(target) &&
           target->ne[0] == history->ne[0] * history->ne[1] && target->ne[1] == history->ne[2] &&
           owner_of(target) != owner_of(history);
}

static void fuse(struct ggml_cgraph *graph, int index, void *memory) {
    const Tensor *node = graph->nodes[index], *joined = node->src[0];
    const int start = index_before(graph, joined, index);
    if (start < 0) return;
    Convolution *c = memory;
    *c = (Convolution){.done = *node, *node, joined->src[0], joined->src[1], node->src[1]};
    int end = next_at_work(graph, start);
    while (end < index && c->snapshot_count < MOST_SNAPSHOTS &&
           is_snapshot(graph, graph->nodes[end], joined)) {
        c->snapshots[c->snapshot_count].target = graph->nodes[end]->src[1];
        c->snapshots[c->snapshot_count++].position =
            graph->nodes[end]->src[0]->view_offs / sizeof(float);
        end = next_at_work(graph, end);
    }
    if (uses_of(graph, joined) != 1 + c->snapshot_count) return;

    for (int at = start + 1; at < end; at++) drop_node(graph, at);
    replace_node(graph, start, &c->work, run, c);
    c->done.data = joined->data;
    c->copy.op = GGML_OP_DUP;
    c->copy.src[0] = &c->done;
    graph->nodes[index] = &c->copy;
}

static bool accepts(const Tensor *node, const Format *format) {
    const Tensor *joined = node->src[0], *weights = node->src[1];
    if (joined->op != GGML_OP_CONCAT || ggml_get_op_params_i32(joined, 0)) return false;
    const Tensor *history = joined->src[0], *batch = joined->src[1];
    return has_float_rows(weights) && ggml_is_contiguous(weights) && weights->ne[0] <= MOST_TAPS &&
           weights->ne[1] % LANES == 0 && history->ne[0] == weights->ne[0] - 1 &&
           ggml_is_contiguous(history) && batch->nb[1] == sizeof(float) &&
           owner_of(weights)->op == GGML_OP_NONE;
}

const Operation CONVOLUTION = {0, accepts, .fuse = fuse, .fusion_bytes = sizeof(Convolution)};
