// Attention for a few rows, which is bound by memory. Each row of the cache is fetched once, for
// all the heads and tokens that share it, and the lanes of a vector run along it.

#include "attention.h"

enum {
    CELLS = 32,    // In a block, which takes one step of the softmax.
    TOGETHER = 3,  // Rows whose sums are held in registers, four for each.
};

typedef struct {
    Floats weights[CELLS / LANES], totals;
    const float *query;
    float *sums;
    float peak, slope;
} Row;

// One head's keys or values for a block, and those to fetch meanwhile.
typedef struct {
    const char *head, *ahead[CELLS];
    const int32_t *cells;
    size_t stride, row_bytes;
    int vectors;
} Block;

INLINE const char *cell_of(const Block *block, int i) {
    return block->head + block->cells[i] * block->stride;
}

INLINE size_t bytes_before(enum ggml_type type, size_t vector) {
    return vector * LANES * (type == GGML_TYPE_F16 ? 64 : 34) / 32;
}

INLINE void score(Row *rows, int count, enum ggml_type type, const Block *keys, int cells,
                  bool fetches) {
    for (int first = 0; first < cells; first += 4) {
        const char *key[4];
        UNROLL for (int c = 0; c < 4; c++) {
            key[c] = cell_of(keys, first + c);
            if (fetches) fetch(keys->ahead[first + c], keys->row_bytes);
        }
        Floats sums[TOGETHER][4] = {0};
        for (size_t i = 0; i < keys->vectors; i++) {
            Floats queries[TOGETHER];
            UNROLL for (int r = 0; r < count; r++) {
                queries[r] = (Floats)in_register((Ints)load_floats(rows[r].query + i * LANES));
            }
            UNROLL for (int c = 0; c < 4; c++) {
                const Floats part = load_as(type, key[c], i);
                UNROLL for (int r = 0; r < count; r++) {
                    sums[r][c] = multiply_add(part, queries[r], sums[r][c]);
                }
            }
        }
        UNROLL for (int r = 0; r < count; r++)
            store_four_sums((float *)rows[r].weights + first, sums[r]);
    }
}

// Turns a row's scores into weights. What it has summed so far shrinks only at a new peak.
INLINE void soften(const Attention *a, Row *row, const Floats *mask) {
    Floats scores[CELLS / LANES], peaks = splat(row->peak);
    UNROLL for (int i = 0; i < CELLS / LANES; i++) {
        scores[i] = row->weights[i] * a->scale;
        if (a->cap) scores[i] = capped(scores[i], a->cap);
        scores[i] = multiply_add(mask[i], splat(row->slope), scores[i]);
        peaks = larger(scores[i], peaks);
    }
    const float peak = largest_of(peaks);
    if (peak > row->peak) {
        const Floats shrink = power_of_two(splat(row->peak - peak));
        for (int i = 0; i < a->value_length / LANES; i++) ((Floats *)row->sums)[i] *= shrink;
        row->totals *= shrink;
        row->peak = peak;
    }
    UNROLL for (int i = 0; i < CELLS / LANES; i++) {
        row->totals += row->weights[i] = power_of_two(scores[i] - peak);
    }
}

INLINE void add_vectors(Row *rows, int count, enum ggml_type type, const Block *values, int cells,
                        size_t first, int width, bool fetches) {
    Floats sums[TOGETHER][4];
    UNROLL for (int r = 0; r < count; r++) UNROLL for (int i = 0; i < width; i++) {
        sums[r][i] = ((Floats *)rows[r].sums)[first + i];
    }
    const size_t start = bytes_before(type, first), bytes = bytes_before(type, width);
    for (int c = 0; c < cells; c++) {
        if (fetches) fetch(values->ahead[c] + start, bytes);
        UNROLL for (int i = 0; i < width; i++) {
            const Floats part = load_as(type, cell_of(values, c), first + i);
            UNROLL for (int r = 0; r < count; r++) {
                sums[r][i] = multiply_add(part, splat(((float *)rows[r].weights)[c]), sums[r][i]);
            }
        }
    }
    UNROLL for (int r = 0; r < count; r++)
        UNROLL for (int i = 0; i < width; i++)((Floats *)rows[r].sums)[first + i] = sums[r][i];
}

INLINE void add_values(Row *rows, int count, enum ggml_type type, const Block *values, int cells,
                       bool fetches) {
    const size_t fours = values->vectors / 4;
    for (size_t i = 0; i < fours; i++)
        add_vectors(rows, count, type, values, cells, 4 * i, 4, fetches);
    for (size_t i = 4 * fours; i < values->vectors; i++)
        add_vectors(rows, count, type, values, cells, i, 1, fetches);
}

// Calls `function(rows, count, ...)` over all rows, each time with a constant count.
#define EACH_FEW(rows, count, function, ...)                           \
    for (int done = 0, few; done < (count); done += few) {             \
        few = (count) - done == 4 ? 2 : min((count) - done, TOGETHER); \
        if (few == 1) function(rows + done, 1, __VA_ARGS__);           \
        else if (few == 2) function(rows + done, 2, __VA_ARGS__);      \
        else function(rows + done, 3, __VA_ARGS__);                    \
    }

INLINE void attend_block(const Attention *a, Row *rows, int count, enum ggml_type type,
                         const Block *keys, const Block *values, int cells,
                         const Floats (*masks)[CELLS / LANES]) {
    EACH_FEW(rows, count, score, type, keys, cells, !done);
    for (int r = 0, token = 0; r < count; token++)
        for (int i = 0; i < a->group; i++) soften(a, &rows[r++], masks[token]);
    EACH_FEW(rows, count, add_values, type, values, cells, !done);
}

static Row *take_rows(const Attention *a, int count, Arena *scratch, float **sums) {
    *sums = take(scratch, (size_t)count * a->value_length * sizeof **sums);
    return take(scratch, count * sizeof(Row));
}

void reserve_decode(const Attention *a, Arena *scratch) {
    float *sums;
    take_rows(a, a->kv_heads * MOST_DECODE_ROWS, scratch, &sums);
}

static Block block_of(const struct ggml_tensor *cache) {
    const size_t row_bytes = ggml_row_size(cache->type, cache->ne[0]);
    return (Block){.stride = cache->nb[1], .row_bytes = row_bytes, .vectors = cache->ne[0] / LANES};
}

void attend_decode(const Attention *a, Job *job, Arena scratch) {
    const int each = job->tokens * a->group, stream = stream_of(a, job->token);
    float *sums;
    Row *const rows = take_rows(a, a->kv_heads * each, &scratch, &sums);
    memset(sums, 0, (size_t)a->kv_heads * each * a->value_length * sizeof *sums);
#define EACH_ROW                                                                \
    for (int kv_head = 0, r = 0; kv_head < a->kv_heads; kv_head++)              \
        for (int token = job->token; token < job->token + job->tokens; token++) \
            for (int head = kv_head * a->group; head < (kv_head + 1) * a->group; head++, r++)
    EACH_ROW
        rows[r] = (Row){.query = query_of(a, token, head),
                        .sums = sums + r * a->value_length,
                        .peak = NO_SCORE,
                        .slope = slope_of(a, head)};

    int32_t lists[2][CELLS], *cells = lists[0], *next = lists[1];
    Block keys = block_of(a->keys), values = block_of(a->values);
    for (int count = take_cells(job, cells, CELLS), next_count; count; count = next_count) {
        if (!(next_count = take_cells(job, next, CELLS))) next = cells;
        Floats masks[MOST_DECODE_ROWS][CELLS / LANES];
        for (int i = 0; i < job->tokens; i++) {
            // A token that is alone in its job sees all of the job's cells.
            if (job->tokens == 1 && !a->biased[job->token]) memset(masks, 0, sizeof *masks);
            else read_mask(a, job->token + i, cells, count, (float *)masks[i], 1);
            for (int c = count; c < CELLS; c++) ((float *)masks[i])[c] = -INFINITY;
        }
        keys.cells = values.cells = cells;
        for (int kv_head = 0, cell_ahead = 0, head_ahead = 0; kv_head < a->kv_heads; kv_head++) {
            keys.head = head_of(a->keys, stream, kv_head);
            values.head = head_of(a->values, stream, kv_head);
            // The next block is fetched in the order of memory: all heads of a cell, then the next.
            for (int i = 0; i < CELLS; i++) {
                keys.ahead[i] =
                    head_of(a->keys, stream, head_ahead) + next[cell_ahead] * keys.stride;
                values.ahead[i] =
                    head_of(a->values, stream, head_ahead) + next[cell_ahead] * values.stride;
                if (++head_ahead == a->kv_heads) head_ahead = 0, cell_ahead++;
            }
            Row *own = rows + kv_head * each;
            if (a->keys->type == GGML_TYPE_F16)
                attend_block(a, own, each, GGML_TYPE_F16, &keys, &values, count, masks);
            else attend_block(a, own, each, GGML_TYPE_Q8_0, &keys, &values, count, masks);
        }
        int32_t *spent = cells;
        cells = next;
        next = spent;
    }
    EACH_ROW
        deliver(a, job, token, head, rows[r].peak, sum_of(rows[r].totals), rows[r].sums, 1);
}
