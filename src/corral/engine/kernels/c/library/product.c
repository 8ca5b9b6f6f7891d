// Matrix products, dense and per expert: which column meets which matrix, and on which thread.

#include "product.h"

#include "ggml-cpu.h"

enum {
    MOST_COLUMNS = 128,  // Columns that share one unpacking. Their results stay in the L1 cache.
    JOBS_PER_THREAD = 16,
    LEAD_BYTES = 6144,  // How far ahead of a dot product its weights are fetched.
    DOT_BYTES = 1280,   // Of weights between two requests to memory, which takes only so many.
};

// Some columns, in the order of `Product.offsets`, and the matrix that they meet.
typedef struct {
    const uint8_t *matrix;
    int first, count;
} Task;

typedef struct {
    const struct ggml_tensor *weights, *columns, *experts, *result;
    const Format *format;
    int64_t matrices, input_count, output_count, slabs, panels;
    size_t slab_bytes, row_bytes;
    bool one_token;
    // Where llama.cpp's dot product is used: that, and its rounding of columns. Else NULL.
    ggml_vec_dot_t dot;
    ggml_from_float_t round;
    // Slab by slab, so that the columns of a task are read in one sweep. For one token, by column.
    char *inputs;
    size_t input_bytes, slab_stride, column_stride;
    // For each output, sorted by matrix: where its input is in a slab, and where it goes.
    size_t *offsets;
    float **outputs;
    int *matrix_ends, *task_count;
    Task *tasks;
} Product;

static Product lay_out(const struct ggml_tensor *node, const Format *format, Arena *work) {
    const struct ggml_tensor *weights = node->src[0];
    Product p = {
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
    };
    p.input_bytes = p.column_stride = format->input_bytes;
    p.slab_stride = p.input_count * p.input_bytes;
    p.one_token = node->ne[p.experts ? 2 : 1] == 1;
    if (p.one_token && !format->dot) {
        const struct ggml_type_traits_cpu *traits = ggml_get_type_traits_cpu(weights->type);
        p.dot = traits->vec_dot;
        p.round = ggml_get_type_traits_cpu(traits->vec_dot_type)->from_float;
        p.input_bytes = ggml_row_size(traits->vec_dot_type, SLAB);
    }
    if (p.one_token) p.slab_stride = p.input_bytes, p.column_stride = p.slabs * p.input_bytes;
    p.inputs = take(work, p.slabs * p.input_count * p.input_bytes);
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

static int64_t matrix_of(const Product *p, int64_t output) {
    const int64_t *ne = p->result->ne, outer = output / ne[1];
    if (p->experts) return ((const int32_t *)row_of(p->experts, outer))[output % ne[1]];
    const int64_t *shared = p->weights->ne;
    return outer % ne[2] / (ne[2] / shared[2]) + outer / ne[2] / (ne[3] / shared[3]) * shared[2];
}

// A token's experts may all read one input.
static int64_t input_of(const Product *p, int64_t output) {
    const int64_t outputs = p->result->ne[1], inputs = p->columns->ne[1];
    return output / outputs * inputs + output % outputs % inputs;
}

static void sort_into_tasks(const Product *p) {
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
        p->offsets[at] = input_of(p, output) * p->column_stride;
        p->outputs[at] = (float *)row_of(p->result, output);
    }
}

static void quantise_share(const Product *p, const Team *team) {
    const int64_t all = p->input_count * p->slabs, end = all * (team->thread + 1) / team->threads;
    for (int64_t at = all * team->thread / team->threads; at < end;) {
        const int64_t index = at / p->slabs;
        const float *column = (const float *)row_of(p->columns, index);
        for (int64_t slab = at % p->slabs; slab < p->slabs && at < end; slab++, at++) {
            char *input = p->inputs + slab * p->slab_stride + index * p->column_stride;
            const int values = min(SLAB, p->columns->ne[0] - slab * SLAB);
            if (p->dot) p->round(column + slab * SLAB, input, values);
            else p->format->quantise((Input *)input, column + slab * SLAB, values);
        }
    }
}

// Panels are numbered through all tasks.
static const uint8_t *weights_of(const Product *p, int64_t index) {
    return p->tasks[index / p->panels].matrix + index % p->panels * ROWS * p->weights->nb[1];
}

static void multiply_panel(const Product *p, int64_t index, const uint8_t *ahead) {
    const Task *task = &p->tasks[index / p->panels];
    const int64_t top = index % p->panels * ROWS, live = min(ROWS, p->weights->ne[1] - top);
    const size_t slab_bytes = p->slab_bytes, row_bytes = p->row_bytes;
    // Lanes past the last row repeat it, and are never stored.
    const uint8_t *rows[ROWS] = {weights_of(p, index)};
    for (int i = 1; i < ROWS; i++) rows[i] = rows[i - 1] + (i < live) * p->weights->nb[1];

    Panel panel;
    Floats results[MOST_COLUMNS][BANDS];
    memset(results, 0, task->count * sizeof *results);
    Columns columns = {p->inputs, p->offsets + task->first, task->count, results};
    for (int64_t slab = 0; slab < p->slabs; slab++) {
        const int values = min(SLAB, p->weights->ne[0] - slab * SLAB);
        const size_t start = slab * slab_bytes;
        for (int band = 0; band < BANDS; band++) {
            p->format->unpack(&panel, band, (Slab){rows + band * LANES, start, ahead}, values);
            ahead += LANES * min(slab_bytes, row_bytes - start);
        }
        p->format->multiply(&panel, &columns, values);
        columns.inputs += p->slab_stride;
    }
    for (int c = 0; c < task->count; c++) {
        float *output = p->outputs[task->first + c] + top;
        if (live == ROWS) memcpy(output, results[c], sizeof *results);
        else memcpy(output, results[c], live * sizeof *output);
    }
}

static float borrowed_dot(const Product *p, const uint8_t *row, const char *input,
                          const uint8_t *ahead) {
    const int64_t depth = p->weights->ne[0], slabs = max(1, DOT_BYTES / p->slab_bytes);
    float sum = 0, part;
    for (int64_t slab = 0; slab < p->slabs; slab += slabs) {
        const size_t start = slab * p->slab_bytes;
        const int values = min(slabs * SLAB, depth - slab * SLAB);
        fetch(ahead + start, min(slabs * p->slab_bytes, p->row_bytes - start));
        p->dot(values, &part, 0, row + start, 0, input + slab * p->slab_stride, 0, 1);
        sum += part;
    }
    return sum;
}

// One token is bound by memory, and unpacking would not pay. What helps is to fetch ahead.
static void dot_panel(const Product *p, int64_t index, const uint8_t *next) {
    const Task *task = &p->tasks[index / p->panels];
    const int64_t top = index % p->panels * ROWS, live = min(ROWS, p->weights->ne[1] - top);
    const size_t stride = p->weights->nb[1];
    const int64_t lead = min(live, divide_up(LEAD_BYTES, stride));
    const uint8_t *weights = weights_of(p, index);
    for (int c = task->first; c < task->first + task->count; c++) {
        const char *input = p->inputs + p->offsets[c];
        for (int64_t r = 0; r < live; r++) {
            const uint8_t *row = weights + r * stride;
            const uint8_t *ahead =
                r + lead < live ? row + lead * stride : next + (r + lead - live) * stride;
            p->outputs[c][top + r] =
                p->dot ? borrowed_dot(p, row, input, ahead)
                       : p->format->dot(row, (const Input *)input, p->weights->ne[0], ahead);
        }
    }
}

static void run(const struct ggml_tensor *node, const Format *format, const Team *team,
                Arena *work) {
    const Product p = lay_out(node, format, work);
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
        (p.one_token ? dot_panel : multiply_panel)(&p, index,
                                                   weights_of(&p, next < panels ? next : index));
    }
}

static bool accepts(const struct ggml_tensor *node, const Format *format) {
    const struct ggml_tensor *weights = node->src[0], *columns = node->src[1];
    const int64_t matrices = weights->ne[2] * weights->ne[3];
    return columns->type == GGML_TYPE_F32 && node->type == GGML_TYPE_F32 &&
           columns->nb[0] == sizeof(float) && weights->nb[0] == ggml_type_size(weights->type) &&
           weights->ne[0] % GROUP == 0 &&
           divide_up(ggml_nrows(node), matrices) >= format->fewest_columns;
}

static void reserve(const struct ggml_tensor *node, const Format *format, int threads,
                    Arena *work) {
    lay_out(node, format, work);
}

const Operation PRODUCT = {0, accepts, reserve, run};
