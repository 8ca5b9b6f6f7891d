// What attention's driver shares with its two kernels.
//
// A job takes a run of tokens that see much the same cells of the cache, and walks only the cells
// that one of them sees. So other sequences in a unified cache, and what a sliding window has left
// behind, cost nothing. A row is one token's query for one head. Scores are in base 2.

#pragma once

#include "tile.h"

#define LOG2_E 1.44269504f
// Below any score, but finite, so that subtracting it from a masked one is not NaN.
#define NO_SCORE -1e30f

typedef struct {
    const struct ggml_tensor *queries, *keys, *values, *mask, *result;
    const float *sinks;
    float scale, cap, max_bias;
    int tokens;                  // Of all streams. A split cache has a stream for each sequence.
    int heads, kv_heads, group;  // `group` heads share each head of the cache.
    int key_length, value_length;
    // For each token: `words` of bits for the cells that it sees, how many those are, and whether
    // its mask has anything but 0 for them.
    int words;
    uint64_t *visible;
    int *visible_counts;
    bool *biased;
    // Where a run's cells are split among jobs, their results meet here.
    int most_splits;
    float *partials;
} Attention;

typedef struct {
    int token, tokens;
    int split, splits;
    // A bit for each cell that some token sees. The job has `left` more of them, from `next` on.
    const uint64_t *cells;
    int next, left;
} Job;

// Up to `most` of the job's next cells. The rest of `cells` repeats the last. Returns the count.
int take_cells(Job *job, int32_t *cells, int most);
// What the mask adds to a token's scores for those cells, before a head's slope.
void read_mask(const Attention *a, int token, const int32_t *cells, int count, float *out,
               int stride);
float slope_of(const Attention *a, int head);
// A row's result: the values, weighted by 2^(score - peak), and the sum of those weights.
void deliver(const Attention *a, const Job *job, int token, int head, float peak, float total,
             const float *sums, int stride);

// For at most this many rows to a head of the cache. It does all heads, to read the cache in order.
enum { MOST_DECODE_ROWS = LANES };
void reserve_decode(const Attention *a, Arena *scratch);
void attend_decode(const Attention *a, Job *job, Arena scratch);

enum { MOST_PREFILL_ROWS = 256 };
void reserve_prefill(const Attention *a, Arena *scratch);
void attend_prefill(const Attention *a, Job *job, int kv_head, Arena scratch);

INLINE int stream_of(const Attention *a, int token) { return token / a->queries->ne[1]; }

INLINE const float *query_of(const Attention *a, int token, int head) {
    const struct ggml_tensor *q = a->queries;
    return (const float *)((const char *)q->data + token % q->ne[1] * q->nb[1] + head * q->nb[2] +
                           stream_of(a, token) * q->nb[3]);
}

// The first cell of one head's keys or values.
INLINE const char *head_of(const struct ggml_tensor *cache, int stream, int kv_head) {
    return (const char *)cache->data + kv_head * cache->nb[2] + stream * cache->nb[3];
}

// 2^x for x below 128, to 3 parts in a million. It is 0 from -127 down.
INLINE Floats power_of_two(Floats x) {
    // Adding this leaves the nearest integer, with the exponent's bias, in the lowest bits.
    const Floats shift = splat(0x1.8p23f + 127);
    x = larger(splat(-127), x);
    const Floats shifted = x + shift, rest = x - (shifted - shift);
    static const float series[] = {9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
    Floats sum = splat(1.3333558e-3f);
    UNROLL for (int i = 0; i < 5; i++) sum = multiply_add(sum, rest, splat(series[i]));
    return sum * (Floats)((Bits)shifted << 23);
}

// cap * tanh(score / cap), which holds in any base.
INLINE Floats capped(Floats scores, float cap) {
    const Floats growth = power_of_two(smaller(splat(64), scores * (2 * LOG2_E / cap)));
    return cap * (growth - 1) / (growth + 1);
}
