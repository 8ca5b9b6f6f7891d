// Flash attention: reads the mask, groups the tokens into jobs, and joins their results.

#include "attention.h"

enum {
    MASKED = 0xFC00,  // Minus infinity in 16 bits.
    JOBS_PER_THREAD = 4,
    FEWEST_CELLS = 16,         // In one split.
    PARTIALS_PER_THREAD = 32,  // Of one token each.
};

typedef struct {
    float peak, total, sums[];
} Partial;

typedef struct {
    int token, tokens, splits;
    int heads;  // Jobs for each split.
} Run;

// What each thread has to itself.
typedef struct {
    Run *runs;
    uint64_t *cells;
    Arena kernel;
} Scratch;

static Attention lay_out(const struct ggml_tensor *node, int threads, Arena *work) {
    const struct ggml_tensor *queries = node->src[0], *keys = node->src[1], *sinks = node->src[4];
    float params[3];
    memcpy(params, node->op_params, sizeof params);
    Attention a = {
        .queries = queries,
        .keys = keys,
        .values = node->src[2],
        .mask = node->src[3],
        .result = node,
        .sinks = sinks ? sinks->data : NULL,
        .scale = params[0] * LOG2_E,
        .max_bias = params[1],
        .cap = params[2] * LOG2_E,
        .tokens = queries->ne[1] * queries->ne[3],
        .heads = queries->ne[2],
        .kv_heads = keys->ne[2],
        .group = queries->ne[2] / keys->ne[2],
        .key_length = keys->ne[0],
        .value_length = node->ne[0],
        .words = divide_up(keys->ne[1], 64),
    };
    a.visible = take(work, (size_t)a.tokens * a.words * sizeof *a.visible);
    a.visible_counts = take(work, a.tokens * sizeof *a.visible_counts);
    a.biased = take(work, a.tokens * sizeof *a.biased);
    a.most_splits = threads > 1 ? max(1, PARTIALS_PER_THREAD * threads / a.tokens) : 1;
    const size_t partials = a.most_splits > 1 ? (size_t)a.tokens * a.heads * a.most_splits : 0;
    a.partials = take(work, partials * (sizeof(Partial) + a.value_length * sizeof(float)));
    return a;
}

static Scratch take_scratch(const Attention *a, Arena *work) {
    Scratch scratch;
    scratch.runs = take(work, a->tokens * sizeof *scratch.runs);
    scratch.cells = take(work, a->words * sizeof *scratch.cells);
    Arena decode = *work, prefill = *work;
    scratch.kernel = *work;
    reserve_decode(a, &decode);
    reserve_prefill(a, &prefill);
    work->next = max(decode.next, prefill.next);
    return scratch;
}

static const uint16_t *mask_of(const Attention *a, int token) {
    const struct ggml_tensor *mask = a->mask;
    return (const uint16_t *)((const char *)mask->data + token % a->queries->ne[1] * mask->nb[1] +
                              stream_of(a, token) % mask->ne[3] * mask->nb[3]);
}

static void find_visible(const Attention *a, int token) {
    const uint16_t *mask = a->mask ? mask_of(a, token) : NULL;
    uint64_t *visible = a->visible + (size_t)token * a->words, biased = 0;
    int count = 0;
    for (int word = 0; word < a->words; word++) {
        const int cells = min(64, a->keys->ne[1] - 64 * word);
        uint64_t seen = UINT64_MAX >> (64 - cells);
        if (mask) {
            uint16_t last[64];
            const uint16_t *at = mask + 64 * word;
            if (cells < 64) at = memcpy(memset(last, 0, sizeof last), at, cells * sizeof *at);
            seen &= ~(find_shorts(at, MASKED) | (uint64_t)find_shorts(at + 32, MASKED) << 32);
            biased |= seen & ~(find_shorts(at, 0) | (uint64_t)find_shorts(at + 32, 0) << 32);
        }
        visible[word] = seen;
        count += __builtin_popcountll(seen);
    }
    a->visible_counts[token] = count;
    a->biased[token] = biased;
}

void read_mask(const Attention *a, int token, const int32_t *cells, int count, float *out,
               int stride) {
    const uint16_t *mask = a->mask ? mask_of(a, token) : NULL;
    for (int i = 0; i < count; i++)
        out[i * stride] = mask ? half_to_float(mask[cells[i]]) * LOG2_E : 0;
}

// ALiBi's, which scales the mask.
float slope_of(const Attention *a, int head) {
    if (a->max_bias <= 0) return 1;
    const int regular = 1 << (31 - __builtin_clz(a->heads));
    const float step = head < regular ? head + 1 : head - regular + 0.5f;
    return exp2f(-a->max_bias * step / regular);
}

// Whether a token and the one before it have at least half of their cells in common.
static bool continues_run(const Attention *a, int token) {
    if (token % a->queries->ne[1] == 0) return false;
    const uint64_t *own = a->visible + (size_t)token * a->words, *before = own - a->words;
    int common = 0;
    for (int i = 0; i < a->words; i++) common += __builtin_popcountll(own[i] & before[i]);
    return 3 * common >= a->visible_counts[token] + a->visible_counts[token - 1];
}

static bool is_decode(const Attention *a, const Run *run) {
    return run->tokens * a->group <= MOST_DECODE_ROWS;
}

// Every thread finds the same. Returns their count.
static int find_runs(const Attention *a, int threads, Run *runs) {
    // Longer runs share more work, and shorter ones give every thread some.
    const int fair_rows =
        GGML_PAD(divide_up(a->tokens * a->heads, JOBS_PER_THREAD * threads), ROWS);
    const int longest = max(1, min(max(fair_rows, 4 * ROWS), MOST_PREFILL_ROWS) / a->group);
    int count = 0;
    int64_t all_cells = 1;
    for (int token = 0; token < a->tokens; token++) {
        all_cells += a->visible_counts[token];
        if (count && runs[count - 1].tokens < longest && continues_run(a, token))
            runs[count - 1].tokens++;
        else runs[count++] = (Run){token, 1};
    }
    for (Run *run = runs; run < runs + count; run++) {
        const int64_t cells = a->visible_counts[run->token];
        run->heads = is_decode(a, run) ? 1 : a->kv_heads;
        const int fair =
            divide_up(cells * run->tokens * JOBS_PER_THREAD * threads, all_cells * run->heads);
        run->splits = max(1, min(fair, min(a->most_splits, cells / FEWEST_CELLS)));
    }
    return count;
}

static Job start_job(const Attention *a, const Run *run, int split, uint64_t *cells) {
    const uint64_t *visible = a->visible + (size_t)run->token * a->words;
    memset(cells, 0, a->words * sizeof *cells);
    for (int i = 0; i < run->tokens; i++, visible += a->words)
        for (int word = 0; word < a->words; word++) cells[word] |= visible[word];
    int64_t count = 0;
    for (int word = 0; word < a->words; word++) count += __builtin_popcountll(cells[word]);
    int skipped = count * split / run->splits, word = 0;
    Job job = {run->token, run->tokens, split, run->splits, cells};
    if (!(job.left = count * (split + 1) / run->splits - skipped)) return job;
    for (int here; skipped >= (here = __builtin_popcountll(cells[word])); word++) skipped -= here;
    uint64_t bits = cells[word];
    while (skipped--) bits &= bits - 1;
    job.next = 64 * word + __builtin_ctzll(bits);
    return job;
}

int take_cells(Job *job, int32_t *cells, int most) {
    const int count = min(most, job->left);
    if (!count) return 0;
    int word = job->next / 64;
    uint64_t bits = job->cells[word] & UINT64_MAX << job->next % 64;
    for (int i = 0; i < count; i++, bits &= bits - 1) {
        while (!bits) bits = job->cells[++word];
        cells[i] = 64 * word + __builtin_ctzll(bits);
    }
    for (int i = count; i < most; i++) cells[i] = cells[count - 1];
    job->next = cells[count - 1] + 1;
    job->left -= count;
    return count;
}

static Partial *partial_of(const Attention *a, int token, int head, int split) {
    const size_t index = ((size_t)split * a->tokens + token) * a->heads + head;
    return (Partial *)(a->partials + index * (sizeof(Partial) / sizeof(float) + a->value_length));
}

static void finish(const Attention *a, int token, int head, float peak, float total,
                   const float *sums, int stride) {
    // A sink is one more score, with no value.
    if (a->sinks) total += exp2f(a->sinks[head] * LOG2_E - peak);
    const float factor = total == 0 ? 0 : 1 / total;
    float *out = (float *)a->result->data + ((size_t)token * a->heads + head) * a->value_length;
    for (int i = 0; i < a->value_length; i++) out[i] = sums[i * stride] * factor;
}

void deliver(const Attention *a, const Job *job, int token, int head, float peak, float total,
             const float *sums, int stride) {
    if (job->splits == 1) return finish(a, token, head, peak, total, sums, stride);
    Partial *partial = partial_of(a, token, head, job->split);
    partial->peak = peak;
    partial->total = total;
    for (int i = 0; i < a->value_length; i++) partial->sums[i] = sums[i * stride];
}

static void join_splits(const Attention *a, int token, int head, int splits) {
    float peak = NO_SCORE, total = 0, sums[a->value_length];
    memset(sums, 0, sizeof sums);
    for (int i = 0; i < splits; i++) peak = fmaxf(peak, partial_of(a, token, head, i)->peak);
    for (int i = 0; i < splits; i++) {
        const Partial *partial = partial_of(a, token, head, i);
        const float weight = exp2f(partial->peak - peak);
        total += weight * partial->total;
        for (int at = 0; at < a->value_length; at += LANES)
            store_floats(sums + at,
                         load_floats(sums + at) + weight * load_floats(partial->sums + at));
    }
    finish(a, token, head, peak, total, sums, 1);
}

static void run(const struct ggml_tensor *node, const Format *format, const Team *team,
                Arena *work) {
    const Attention a = lay_out(node, team->threads, work);
    for (int other = 0; other < team->thread; other++) take_scratch(&a, work);
    const Scratch scratch = take_scratch(&a, work);
    const int end = (int64_t)a.tokens * (team->thread + 1) / team->threads;
    for (int token = (int64_t)a.tokens * team->thread / team->threads; token < end; token++)
        find_visible(&a, token);
    if (!team->thread) reset_jobs(team);
    wait_for_team(team);

    // From the last run back, since later tokens see more.
    const int count = find_runs(&a, team->threads, scratch.runs);
    bool any_split = false;
    for (int at = count - 1, passed = 0, claimed = team->thread; at >= 0; at--) {
        const Run *run = &scratch.runs[at];
        for (; claimed < passed + run->splits * run->heads; claimed = claim_job(team)) {
            Job job = start_job(&a, run, (claimed - passed) / run->heads, scratch.cells);
            if (is_decode(&a, run)) attend_decode(&a, &job, scratch.kernel);
            else attend_prefill(&a, &job, (claimed - passed) % run->heads, scratch.kernel);
        }
        passed += run->splits * run->heads;
        any_split |= run->splits > 1;
    }
    if (!any_split) return;
    wait_for_team(team);
    for (const Run *run = scratch.runs; run < scratch.runs + count; run++) {
        const int rows = run->splits > 1 ? run->tokens * a.heads : 0;
        for (int row = team->thread; row < rows; row += team->threads)
            join_splits(&a, run->token + row / a.heads, row % a.heads, run->splits);
    }
}

static bool accepts(const struct ggml_tensor *node, const Format *format) {
    const struct ggml_tensor *queries = node->src[0], *keys = node->src[1], *values = node->src[2];
    const struct ggml_tensor *mask = node->src[3];
    return queries->type == GGML_TYPE_F32 && queries->nb[0] == sizeof(float) &&
           values->type == keys->type && keys->nb[0] == ggml_type_size(keys->type) &&
           values->nb[0] == keys->nb[0] && values->ne[2] == keys->ne[2] &&
           keys->ne[0] % LANES == 0 && values->ne[0] % LANES == 0 &&
           queries->ne[2] / keys->ne[2] <= MOST_PREFILL_ROWS && (!mask || mask->ne[2] == 1) &&
           ggml_is_contiguous(node);
}

static void reserve(const struct ggml_tensor *node, const Format *format, int threads,
                    Arena *work) {
    const Attention a = lay_out(node, threads, work);
    for (int thread = 0; thread < threads; thread++) take_scratch(&a, work);
}

const Operation ATTENTION = {1, accepts, reserve, run};
