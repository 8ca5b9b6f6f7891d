// Matmuls, dense and per expert: which column meets which matrix, and on which thread.

#include "matmul.h"

enum {
    MOST_COLUMNS = 128,  // Columns that share one unpacking. Their results stay in the L1 cache.
    JOBS_PER_THREAD = 16,
    LEAD_BYTES = 6144,  // How far ahead of a row's dot product the weights are fetched.
};

// Some columns, in the order of `Matmul.offsets`, and the matrix that they meet.
typedef struct {
    const uint8_t *matrix;
    int first, count;
} Task;

typedef struct {
    const struct ggml_tensor *weights, *columns, *experts, *result;
    const Format *format;
    int64_t matrices, input_count, output_count, slabs, panels;
    size_t slab_bytes, row_bytes;
    // Slab by slab, so that the columns of a task are read in one sweep.
    char *inputs;
    size_t input_bytes, slab_stride;
    // For each output, sorted by matrix: where its input is in a slab, and where it goes.
    size_t *offsets;
    float **outputs;
    int *matrix_ends, *task_count;
    Task *tasks;
} Matmul;

static Matmul lay_out(const struct ggml_tensor *node, const Format *format, Arena *work) {
    const struct ggml_tensor *weights = node->src[0];
    Matmul p = {
        .weights = weights,
        .columns = node->src[1],
        .experts = node->op == GGML_OP_MUL_MAT_ID ? node->src[2] : NULL,
        .result = node,
        .format = format,
        .matrices = weights->ne[2] * weights->ne[3],
        .input_count = ggml_nrows(node->src[1]),
        .output_count = ggml_nrows(node),
        .slabs = divide_up(weights->ne[0], SLAB),
        .panels = divide_up(weights->ne[1], ROWS),
        .slab_bytes = ggml_row_size(weights->type, SLAB),
        .row_bytes = ggml_row_size(weights->type, weights->ne[0]),
        .input_bytes = sizeof(Input) + SLAB * (format->packing == BYTES ? 1 : 2),
    };
    p.slab_stride = p.input_count * p.input_bytes;
    p.inputs = take(work, p.slabs * p.slab_stride);
    p.offsets = take(work, p.output_count * sizeof *p.offsets);
    p.outputs = take(work, p.output_count * sizeof *p.outputs);
    p.matrix_ends = take(work, p.matrices * sizeof *p.matrix_ends);
    p.task_count = take(work, sizeof *p.task_count);
    p.tasks = take(work, (p.matrices + p.output_count / MOST_COLUMNS) * sizeof *p.tasks);
    return p;
}

// A tensor's row, counting through its three outer dimensions.
static char *row_of(const struct ggml_tensor *tensor, int64_t index) {
    const int64_t i1 = index % tensor->ne[1], outer = index / tensor->ne[1];
    return (char *)tensor->data + i1 * tensor->nb[1] + outer % tensor->ne[2] * tensor->nb[2] +
           outer / tensor->ne[2] * tensor->nb[3];
}

static int64_t matrix_of(const Matmul *p, int64_t output) {
    const int64_t *ne = p->result->ne, outer = output / ne[1];
    if (p->experts) return ((const int32_t *)row_of(p->experts, outer))[output % ne[1]];
    const int64_t *shared = p->weights->ne;
    return outer % ne[2] / (ne[2] / shared[2]) + outer / ne[2] / (ne[3] / shared[3]) * shared[2];
}

// A token's experts may all read one input.
static int64_t input_of(const Matmul *p, int64_t output) {
    const int64_t outputs = p->result->ne[1], inputs = p->columns->ne[1];
    return output / outputs * inputs + output % outputs % inputs;
}

static void sort_into_tasks(const Matmul *p) {
    int *ends = p->matrix_ends, tasks = 0;
    memset(ends, 0, p->matrices * sizeof *ends);
    for (int64_t output = 0; output < p->output_count; output++) ends[matrix_of(p, output)]++;
    for (int64_t matrix = 0, start = 0; matrix < p->matrices; matrix++) {
        const int count = ends[matrix];
        ends[matrix] = start;
        if (!count) continue;
        const uint8_t *data = (const uint8_t *)row_of(p->weights, matrix * p->weights->ne[1]);
        const int each = GGML_PAD(divide_up(count, divide_up(count, MOST_COLUMNS)), TILE);
        for (int done = 0; done < count; done += each)
            p->tasks[tasks++] = (Task){data, start + done, min(each, count - done)};
        start += count;
    }
    *p->task_count = tasks;
    for (int64_t output = 0; output < p->output_count; output++) {
        const int at = ends[matrix_of(p, output)]++;
        p->offsets[at] = input_of(p, output) * p->input_bytes;
        p->outputs[at] = (float *)row_of(p->result, output);
    }
}

// Without VNNI, half of a run's products add up in 16 bits. That could overflow with the widest
// weights, if many of its values were near the slab's largest. They are then rounded more coarsely.
float byte_scale(const Format *format, const float *column, int values) {
    Floats largest = {0};
    for (int i = 0; i < values; i += LANES)
        largest = larger(largest, absolute(load_floats(column + i)));
    const float scale = largest_of(largest) / 127;
    const int widest = max(format->zero, format->largest - format->zero), terms = format->run / 2;
    if (VNNI || format->packing != BYTES || widest * terms * 127 <= INT16_MAX) return scale;

    // Each value may be rounded up by a half. One instruction adds the products of two neighbours.
    const float for_sums = 1 / (INT16_MAX / widest - terms / 2.0f);
    const float for_pairs = 1 / (INT16_MAX / format->largest - 1.0f);
    Floats needed = splat(scale);
    for (int start = 0; start < values; start += format->run) {
        Floats sums = {0};
        for (int i = start; i < start + format->run; i += LANES) {
            const Floats x = load_floats(column + i);
            needed = larger(needed, absolute(x + swap_neighbours(x)) * for_pairs);
            sums += absolute(x);
        }
        needed = larger(needed, add_quarters(sums + swap_neighbours(sums)) * for_sums);
    }
    return largest_of(needed);
}

static void quantise_share(const Matmul *p, const Team *team) {
    const int64_t all = p->input_count * p->slabs, end = all * (team->thread + 1) / team->threads;
    for (int64_t at = all * team->thread / team->threads; at < end;) {
        const int64_t index = at / p->slabs;
        const float *column = (const float *)row_of(p->columns, index);
        for (int64_t slab = at % p->slabs; slab < p->slabs && at < end; slab++, at++) {
            char *input = p->inputs + slab * p->slab_stride + index * p->input_bytes;
            const int values = min(SLAB, p->columns->ne[0] - slab * SLAB);
            p->format->quantise(p->format, (Input *)input, column + slab * SLAB, values);
        }
    }
}

// Panels are numbered through all tasks.
static const uint8_t *weights_of(const Matmul *p, int64_t index) {
    return p->tasks[index / p->panels].matrix + index % p->panels * ROWS * p->weights->nb[1];
}

// A band that would pass the last row ends there instead, and repeats some results.
static int64_t top_of(const Matmul *p, int64_t index, int band) {
    return min(index % p->panels * ROWS + band * LANES, p->weights->ne[1] - LANES);
}

static Dot dot_of(const Matmul *p, const Task *task) {
    Dot dot = {.input_stride = p->slab_stride, p->weights->ne[0]};
    for (int c = 0; c < task->count; c++)
        dot.inputs[c] = (const Input *)(p->inputs + p->offsets[task->first + c]);
    return dot;
}

static void dot_rows(const Matmul *p, const Task *task, int64_t index, const uint8_t *next) {
    const size_t stride = p->weights->nb[1];
    const int64_t top = index % p->panels * ROWS, rows = min(ROWS, p->weights->ne[1] - top);
    const int64_t lead = min(rows, divide_up(LEAD_BYTES, stride));
    const Dot dot = dot_of(p, task);
    for (int64_t r = 0; r < rows; r++) {
        const uint8_t *row = task->matrix + (top + r) * stride;
        const uint8_t *ahead =
            r + lead < rows ? row + lead * stride : next + (r + lead - rows) * stride;
        p->outputs[task->first][top + r] = ROW_DOTS[p->weights->type](&dot, row, ahead);
    }
}

static void dot_panel(const Matmul *p, const Task *task, int64_t index, const uint8_t *next) {
    const size_t stride = p->weights->nb[1];
    const Dot dot = dot_of(p, task);
    for (int b = 0; b < BANDS; b++) {
        const int64_t top = top_of(p, index, b);
        const uint8_t *first = task->matrix + top * stride;
        const uint8_t *ahead = b + 1 < BANDS ? first + LANES * stride : next;
        Floats results[DOT_COLUMNS];
        p->format->dots[task->count - 1](&dot, (Slab){first, stride}, ahead, results);
        for (int c = 0; c < task->count; c++)
            store_floats(p->outputs[task->first + c] + top, results[c]);
    }
}

static void multiply_panel(const Matmul *p, const Task *task, int64_t index, const uint8_t *ahead) {
    const size_t slab_bytes = p->slab_bytes, stride = p->weights->nb[1];
    int64_t tops[BANDS];
    for (int b = 0; b < BANDS; b++) tops[b] = top_of(p, index, b);

    Panel panel;
    Floats results[MOST_COLUMNS][BANDS];
    memset(results, 0, task->count * sizeof *results);
    Columns columns = {p->inputs, p->offsets + task->first, task->count, results};
    for (int64_t slab = 0; slab < p->slabs; slab++) {
        const int values = min(SLAB, p->weights->ne[0] - slab * SLAB);
        const size_t start = slab * slab_bytes;
        for (int b = 0; b < BANDS; b++) {
            const uint8_t *first = task->matrix + tops[b] * stride + start;
            p->format->unpack(&panel, b, (Slab){first, stride}, values, ahead);
            ahead += LANES * min(slab_bytes, p->row_bytes - start);
        }
        p->format->multiply(p->format, &panel, &columns, values);
        columns.inputs += p->slab_stride;
    }
    for (int c = 0; c < task->count; c++)
        for (int b = 0; b < BANDS; b++)
            store_floats(p->outputs[task->first + c] + tops[b], results[c][b]);
}

static void run(const struct ggml_tensor *node, const Format *format, const Team *team,
                Arena *work) {
    const Matmul p = lay_out(node, format, work);
    if (!team->thread) {
        sort_into_tasks(&p);
        reset_jobs(team);
    }
    quantise_share(&p, team);
    wait_for_team(team);

    // A job is a run of panels. The next is claimed early, so that its weights can be fetched.
    const int64_t panels = *p.task_count * p.panels;
    const int64_t span = divide_up(panels, JOBS_PER_THREAD * team->threads);
    for (int64_t index = team->thread * span, next; index < panels; index = next) {
        next = (index + 1) % span ? index + 1 : claim_job(team) * span;
        const Task *task = &p.tasks[index / p.panels];
        const uint8_t *ahead = weights_of(&p, next < panels ? next : index);
        if (task->count == 1 && ROW_DOTS[p.weights->type]) dot_rows(&p, task, index, ahead);
        else if (task->count <= DOT_COLUMNS && format->dots[0]) dot_panel(&p, task, index, ahead);
        else multiply_panel(&p, task, index, ahead);
    }
}

static bool accepts(const struct ggml_tensor *node, const Format *format) {
    const struct ggml_tensor *weights = node->src[0], *columns = node->src[1];
    const int64_t matrices = weights->ne[2] * weights->ne[3];
    return columns->type == GGML_TYPE_F32 && node->type == GGML_TYPE_F32 &&
           columns->nb[0] == sizeof(float) && weights->nb[0] == ggml_type_size(weights->type) &&
           weights->ne[0] % GROUP == 0 && weights->ne[1] >= LANES &&
           divide_up(ggml_nrows(node), matrices) >= format->fewest_columns;
}

static void reserve(const struct ggml_tensor *node, const Format *format, int threads,
                    Arena *work) {
    lay_out(node, format, work);
}

const Operation MATMUL = {0, accepts, reserve, run};
