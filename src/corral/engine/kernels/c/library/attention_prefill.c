// Attention for many rows, which is bound by arithmetic: prompts, drafts and encoders.
//
// Each lane has a row, so the softmax never crosses lanes. Both matmuls are in 16-bit integers.
// A block of the cache is converted once, and every panel of ROWS rows then meets it.

#include "attention.h"

enum { CELLS = 64, MOST_PANELS = MOST_PREFILL_ROWS / ROWS };

typedef struct {
    Floats query_scales[BANDS], slopes[BANDS], peaks[BANDS], totals[BANDS];
    Ints (*queries)[BANDS];
    Floats (*sums)[BANDS];
    int row, rows;  // Counted through the job's tokens, and within each through a group's heads.
} Panel;

typedef struct {
    int32_t cells[CELLS];
    int count;
    int padded;  // To whole tiles. The extra cells repeat the last, and get no weight.
    int32_t *keys;
    float key_scales[CELLS];
    // For each vector of a value, a step for every two cells. Each dimension has its own scale.
    Ints (*values)[CELLS / 2];
    Floats *value_scales;
} Block;

static Panel *lay_out(const Attention *a, Block *block, int count, Arena *scratch, bool fill) {
    const int steps = short_steps(a->key_length), vectors = a->value_length / LANES;
    block->keys = take(scratch, CELLS * steps * sizeof *block->keys);
    block->values = take(scratch, vectors * sizeof *block->values);
    block->value_scales = take(scratch, vectors * sizeof *block->value_scales);
    Panel *panels = take(scratch, count * sizeof *panels);
    for (int i = 0; i < count; i++) {
        void *queries = take(scratch, steps * sizeof *panels->queries);
        void *sums = take(scratch, a->value_length * sizeof *panels->sums);
        if (fill) panels[i] = (Panel){.queries = queries, .sums = sums, .row = i * ROWS};
    }
    return panels;
}

void reserve_prefill(const Attention *a, Arena *scratch) {
    const int panels = min(MOST_PANELS, divide_up(a->tokens * a->group, ROWS));
    lay_out(a, &(Block){0}, panels, scratch, false);
}

// Lanes past the last row stay zero, and are never delivered.
static void start_panel(const Attention *a, const Job *job, int kv_head, Panel *panel) {
    const int count = short_steps(a->key_length);
    panel->rows = min(ROWS, job->tokens * a->group - panel->row);
    memset(panel->queries, 0, count * sizeof *panel->queries);
    memset(panel->sums, 0, a->value_length * sizeof *panel->sums);
    for (int b = 0; b < BANDS; b++) panel->peaks[b] = splat(NO_SCORE);
    for (int lane = 0; lane < panel->rows; lane++) {
        const int row = panel->row + lane, head = kv_head * a->group + row % a->group;
        const float *query = query_of(a, job->token + row / a->group, head);
        int32_t steps[count];
        const float scale = to_shorts(steps, GGML_TYPE_F32, query, a->key_length);
        for (int i = 0; i < count; i++) ((int32_t *)panel->queries[i])[lane] = steps[i];
        ((float *)panel->query_scales)[lane] = scale * a->scale;
        ((float *)panel->slopes)[lane] = slope_of(a, head);
    }
}

INLINE void convert_block(const Attention *a, Block *block, enum ggml_type type, const char *keys,
                          const char *values) {
    const int steps = short_steps(a->key_length);
    const char *rows[CELLS];
    for (int c = 0; c < block->padded; c++) {
        const char *key = keys + block->cells[c] * a->keys->nb[1];
        block->key_scales[c] = to_shorts(block->keys + c * steps, type, key, a->key_length);
        rows[c] = values + block->cells[c] * a->values->nb[1];
    }
    for (int i = 0; i < a->value_length / LANES; i++) {
        Floats floats[CELLS], largest = splat(1e-20f);
        for (int c = 0; c < block->padded; c++)
            largest = larger(absolute(floats[c] = load_as(type, rows[c], i)), largest);
        const Floats factor = SHORT_LENGTH / largest;
        for (int c = 0; c < block->padded; c += 2)
            block->values[i][c / 2] =
                pair_up(nearest(floats[c] * factor), nearest(floats[c + 1] * factor));
        block->value_scales[i] = largest * (1 / SHORT_LENGTH);
    }
}

typedef enum { HIDDEN, MIXED, PLAIN } Sight;

// What a panel's tokens see of a block: nothing, or all of it with nothing added, or neither.
static Sight sight_of(const Attention *a, const Job *job, const Panel *panel, const Block *block) {
    const int first = block->cells[0], last = block->cells[block->count - 1];
    const int end = job->token + divide_up(panel->row + panel->rows, a->group);
    bool any = false, all = true;
    for (int token = job->token + panel->row / a->group; token < end; token++) {
        all &= !a->biased[token];
        for (int word = first / 64; word <= last / 64; word++) {
            uint64_t cells = job->cells[word];
            if (word == first / 64) cells &= UINT64_MAX << first % 64;
            if (word == last / 64) cells &= UINT64_MAX >> (63 - last % 64);
            const uint64_t seen = a->visible[(size_t)token * a->words + word] & cells;
            any |= seen != 0;
            all &= seen == cells;
        }
    }
    return all ? PLAIN : any ? MIXED : HIDDEN;
}

static void score(const Panel *panel, const Block *block, int steps, Floats scores[CELLS][BANDS]) {
    for (int first = 0; first < block->padded; first += TILE) {
        const int32_t *keys[TILE];
        UNROLL for (int c = 0; c < TILE; c++) keys[c] = block->keys + (first + c) * steps;
        Ints sums[TILE][BANDS] = {0};
        NO_UNROLL for (int64_t step = 0; step < steps; step += 8)
            add_steps(sums, TILE, SHORTS, panel->queries, keys, 1, step, 8);
        EACH_SUM(TILE)
            scores[first + c][b] =
                to_floats(sums[c][b]) * block->key_scales[first + c] * panel->query_scales[b];
    }
}

static void apply_mask(const Attention *a, const Job *job, const Panel *panel, const Block *block,
                       Floats scores[CELLS][BANDS]) {
    Floats masks[CELLS][BANDS] = {0};
    for (int lane = 0; lane < panel->rows; lane++) {
        const int token = job->token + (panel->row + lane) / a->group;
        read_mask(a, token, block->cells, block->count, (float *)masks + lane, ROWS);
    }
    for (int c = 0; c < block->count; c++)
        for (int b = 0; b < BANDS; b++)
            scores[c][b] = multiply_add(masks[c][b], panel->slopes[b], scores[c][b]);
}

// A block's weights, scaled to add up to SHORT_LENGTH, so that no weighted sum can overflow.
typedef struct {
    Ints steps[CELLS / 2][BANDS];
    Floats scales[BANDS];
    Floats shrink[BANDS];  // Of the earlier sums, at a new peak.
} Weights;

static void soften(Panel *panel, int cells, Floats scores[CELLS][BANDS], Weights *weights) {
    Floats peaks[TILE][BANDS], totals[BANDS] = {0};
    EACH_SUM(TILE) peaks[c][b] = panel->peaks[b];
    for (int first = 0; first < cells; first += TILE)
        EACH_SUM(TILE) peaks[c][b] = larger(scores[first + c][b], peaks[c][b]);
    EACH_SUM(TILE) peaks[0][b] = larger(peaks[c][b], peaks[0][b]);
    for (int first = 0; first < cells; first += 2)
        EACH_SUM(2)
            totals[b] += scores[first + c][b] = power_of_two(scores[first + c][b] - peaks[0][b]);
    for (int b = 0; b < BANDS; b++) {
        weights->shrink[b] = power_of_two(panel->peaks[b] - peaks[0][b]);
        panel->totals[b] = multiply_add(panel->totals[b], weights->shrink[b], totals[b]);
        panel->peaks[b] = peaks[0][b];
        weights->scales[b] = (totals[b] + 1e-12f) * (1 / SHORT_LENGTH);
        const Floats factor = 1 / weights->scales[b];
        for (int c = 0; c < cells; c += 2)
            weights->steps[c / 2][b] =
                pair_up(nearest(scores[c][b] * factor), nearest(scores[c + 1][b] * factor));
    }
}

static void add_values(Panel *panel, const Block *block, const Weights *weights, int length) {
    const int steps = block->padded / 2;
    for (size_t first = 0; first < length; first += TILE) {
        const int32_t *values[TILE];
        UNROLL for (int c = 0; c < TILE; c++) {
            values[c] = (const int32_t *)block->values[first / LANES] + first % LANES + c;
        }
        Ints sums[TILE][BANDS] = {0};
        int64_t step = 0;
        NO_UNROLL for (; step + 8 <= steps; step += 8)
            add_steps(sums, TILE, SHORTS, weights->steps, values, LANES, step, 8);
        NO_UNROLL for (; step < steps; step += 2)
            add_steps(sums, TILE, SHORTS, weights->steps, values, LANES, step, 2);
        EACH_SUM(TILE) {
            const Floats scale =
                weights->scales[b] * ((const float *)block->value_scales)[first + c];
            Floats *sum = &panel->sums[first + c][b];
            *sum = multiply_add(to_floats(sums[c][b]), scale, *sum * weights->shrink[b]);
        }
    }
}

static void attend_block(const Attention *a, const Job *job, Panel *panel, const Block *block) {
    const Sight sight = sight_of(a, job, panel, block);
    if (sight == HIDDEN) return;
    Floats scores[CELLS][BANDS];
    Weights weights;
    score(panel, block, short_steps(a->key_length), scores);
    for (int c = 0; a->cap && c < block->count; c++)
        for (int b = 0; b < BANDS; b++) scores[c][b] = capped(scores[c][b], a->cap);
    if (sight == MIXED) apply_mask(a, job, panel, block, scores);
    for (int c = block->count; c < block->padded; c++)
        for (int b = 0; b < BANDS; b++) scores[c][b] = splat(-INFINITY);
    soften(panel, block->padded, scores, &weights);
    add_values(panel, block, &weights, a->value_length);
}

void attend_prefill(const Attention *a, Job *job, int kv_head, Arena scratch) {
    const int count = divide_up(job->tokens * a->group, ROWS), stream = stream_of(a, job->token);
    const char *keys = head_of(a->keys, stream, kv_head),
               *values = head_of(a->values, stream, kv_head);
    const size_t key_bytes = ggml_row_size(a->keys->type, a->key_length);
    const size_t value_bytes = ggml_row_size(a->keys->type, a->value_length);
    Block block;
    Panel *panels = lay_out(a, &block, count, &scratch, true);
    for (int i = 0; i < count; i++) start_panel(a, job, kv_head, &panels[i]);

    int32_t next[CELLS];
    for (int coming = take_cells(job, next, CELLS); coming;) {
        memcpy(block.cells, next, sizeof next);
        block.count = coming;
        block.padded = GGML_PAD(coming, TILE);
        coming = take_cells(job, next, CELLS);
        if (a->keys->type == GGML_TYPE_F16) convert_block(a, &block, GGML_TYPE_F16, keys, values);
        else convert_block(a, &block, GGML_TYPE_Q8_0, keys, values);
        for (int i = 0; i < count; i++) {
            for (int c = coming * i / count; c < coming * (i + 1) / count; c++) {
                fetch(keys + next[c] * a->keys->nb[1], key_bytes);
                fetch(values + next[c] * a->values->nb[1], value_bytes);
            }
            attend_block(a, job, &panels[i], &block);
        }
    }
    for (int row = 0; row < job->tokens * a->group; row++) {
        const Panel *panel = &panels[row / ROWS];
        const int lane = row % ROWS;
        deliver(a, job, job->token + row / a->group, kv_head * a->group + row % a->group,
                ((const float *)panel->peaks)[lane], ((const float *)panel->totals)[lane],
                (const float *)panel->sums + lane, ROWS);
    }
}
