// Things that llama.cpp can do and its server does not offer. This library is loaded ahead
// of the wheel, so the wheel's calls to the functions below arrive here first.
//
// It is built with no headers of llama.cpp, so the declarations hold for the pinned release only.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

enum { MOST_SLOTS = 256, FEWEST_ROWS = 32, MOST_ROWS = 512 };
// In tokens, each of which is worth a step.
enum { SHORTEST_DRAFT = 3, MOST_CREDIT = 8, MOST_DEBT = 2, REST = 24 };

// The start of the engine's `common_speculative_draft_params`.
typedef struct {
    bool drafting;
    int32_t most_tokens;
} DraftParams;

typedef struct {
    int32_t total, per_slot;
} Outputs;

typedef struct {
    int32_t token;
    float logprob;
} Score;

static struct {
    void (*buffer_clear)(void *buffer, uint8_t value);
    const char *(*buffer_name)(void *buffer);
    void *(*buffer_base)(void *buffer);
    size_t (*buffer_size)(void *buffer);
    void (*draft)(void *speculation);
    DraftParams *(*draft_params)(void *speculation, int32_t slot);
    void (*begin)(void *speculation, int32_t slot, const void *prompt);
    void (*accept)(void *speculation, int32_t slot, uint16_t count);
    size_t (*load_file)(void *, const char *, int32_t, int32_t *, size_t, size_t *);
    void *(*get_memory)(const void *context);
    int32_t (*seq_pos_max)(void *memory, int32_t slot);
    bool (*seq_rm)(void *memory, int32_t slot, int32_t start, int32_t end);
    void (*seq_cp)(void *memory, int32_t source, int32_t target, int32_t start, int32_t end);
    int32_t (*detokenize)(const void *, const int32_t *, int32_t, char *, int32_t, bool, bool);
    int32_t (*to_piece)(const void *, int32_t, char *, int32_t, int32_t, bool);
    Outputs (*output_limits)(int32_t batch, int32_t slots, int32_t draft);
    int (*can_remove)(void *context);
    int32_t (*add_token)(void *batch, int32_t slot, int32_t token);
    bool (*set_position)(void *batch, int32_t index, const int32_t *position);
    bool (*set_output)(void *batch, int32_t index, bool is_output);
    int32_t (*process)(void *context, int type, void *batch);
    const float *(*logits)(void *context, int32_t index);
    const void *(*model)(const void *context);
    const void *(*vocabulary)(const void *model);
    int32_t (*token_count)(const void *vocabulary);
    double (*sum_exp)(int count, float *each, const float *values, float less);
} engine;

// Memory that Corral shares, as `Board` in process/board.py.
static volatile struct {
    uint8_t no_drafts[MOST_SLOTS];
    // What the shortest draft adds to a step, in steps.
    float draft_price;
    int32_t most_rows;
    // An order to score the tokens that follow `rows` positions of a slot, from `first` on.
    int32_t slot, first, alternatives, rows;
    // For each row, the token that follows, and then the likeliest ones.
    Score scores[];
} *board;

typedef struct {
    int32_t limit;  // How long the next may be. 0 for a slot that has not begun a reply.
    int32_t rest;   // Steps until then.
    float credit;   // Steps that the latest ones have saved.
} Drafts;

static Drafts drafts[MOST_SLOTS];
static bool called;

#define DRAFT "_Z24common_speculative_draftP18common_speculative"
#define DRAFT_PARAMS "_Z35common_speculative_get_draft_paramsP18common_speculativei"
#define BEGIN "_Z24common_speculative_beginP18common_speculativeiRKSt6vectorIiSaIiEE"
#define ACCEPT "_Z25common_speculative_acceptP18common_speculativeit"
#define OUTPUT_LIMITS "_Z36common_speculative_get_output_limitsiii"
#define CAN_REMOVE "_Z25common_context_can_seq_rmP13llama_context"

// Call it once the wheel is imported, and before any other use of it.
bool corral_attach(const char *wheel_path, const char *board_path) {
    void *wheel = dlopen(wheel_path, RTLD_NOW | RTLD_NOLOAD);
    const int file = open(board_path, O_RDWR | O_CLOEXEC);
    if (!wheel || file < 0) return false;
    board = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
#define FIND(field, name) (*(void **)&engine.field = dlsym(wheel, name))
    return board != MAP_FAILED && FIND(buffer_clear, "ggml_backend_buffer_clear") &&
           FIND(buffer_name, "ggml_backend_buffer_name") &&
           FIND(buffer_base, "ggml_backend_buffer_get_base") &&
           FIND(buffer_size, "ggml_backend_buffer_get_size") && FIND(draft, DRAFT) &&
           FIND(begin, BEGIN) && FIND(accept, ACCEPT) && FIND(draft_params, DRAFT_PARAMS) &&
           FIND(detokenize, "llama_detokenize") && FIND(to_piece, "llama_token_to_piece") &&
           FIND(load_file, "llama_state_seq_load_file") && FIND(get_memory, "llama_get_memory") &&
           FIND(seq_rm, "llama_memory_seq_rm") && FIND(seq_pos_max, "llama_memory_seq_pos_max") &&
           FIND(seq_cp, "llama_memory_seq_cp") && FIND(output_limits, OUTPUT_LIMITS) &&
           FIND(can_remove, CAN_REMOVE) && FIND(add_token, "llama_batch_ext_add_token") &&
           FIND(set_position, "llama_batch_ext_set_pos") &&
           FIND(set_output, "llama_batch_ext_set_output_logits") &&
           FIND(process, "llama_process") && FIND(logits, "llama_get_logits_ith") &&
           FIND(model, "llama_get_model") && FIND(vocabulary, "llama_model_get_vocab") &&
           FIND(token_count, "llama_vocab_n_tokens") && FIND(sum_exp, "ggml_vec_soft_max_f32");
}

// Every load clears a buffer. If none came here, this build of the wheel binds its own calls.
bool corral_is_called(void) { return called; }

// Zeroes RAM by handing its pages back, so a KV cache takes memory only as it fills.
void ggml_backend_buffer_clear(void *buffer, uint8_t value) {
    called = true;
    const uintptr_t page = sysconf(_SC_PAGESIZE), size = engine.buffer_size(buffer);
    if (!value && size >= 2 * page && !strcmp(engine.buffer_name(buffer), "CPU")) {
        const uintptr_t start = (uintptr_t)engine.buffer_base(buffer), end = start + size;
        const uintptr_t first = (start + page - 1) / page * page, last = end / page * page;
        if (!madvise((void *)first, last - first, MADV_DONTNEED)) {
            memset((void *)start, 0, first - start);
            memset((void *)last, 0, end - last);
            return;
        }
    }
    engine.buffer_clear(buffer, value);
}

// llguidance learns each token's text by detokenizing it alone, which may tidy " ." into ".".
int32_t llama_detokenize(const void *vocabulary, const int32_t *tokens, int32_t count, char *text,
                         int32_t room, bool remove_special, bool show_special) {
    if (count == 1 && !remove_special)
        return engine.to_piece(vocabulary, *tokens, text, room, 0, show_special);
    return engine.detokenize(vocabulary, tokens, count, text, room, remove_special, show_special);
}

// Drafted tokens have no logprobs, and change the rounding of their batch. They also take the
// room for logits that scoring needs.
void draft_where_allowed(void *speculation) __asm__(DRAFT);
void draft_where_allowed(void *speculation) {
    for (int32_t slot = 0; speculation && slot < MOST_SLOTS; slot++) {
        Drafts *own = &drafts[slot];
        if (!own->limit) continue;
        DraftParams *params = engine.draft_params(speculation, slot);
        params->drafting &= !board->no_drafts[slot] && !board->rows && !own->rest;
        params->most_tokens = MIN(params->most_tokens, own->limit);
        own->rest -= own->rest > 0;
    }
    engine.draft(speculation);
}

// A wrong draft costs as much as a right one, so a reply's drafts start short. With the token
// before them they fill batches of 4, 8 and 16, which suit the kernels.
void begin_drafts(void *speculation, int32_t slot, const void *prompt) __asm__(BEGIN);
void begin_drafts(void *speculation, int32_t slot, const void *prompt) {
    drafts[slot] = (Drafts){SHORTEST_DRAFT};
    engine.begin(speculation, slot, prompt);
}

void accept_draft(void *speculation, int32_t slot, uint16_t count) __asm__(ACCEPT);
void accept_draft(void *speculation, int32_t slot, uint16_t count) {
    Drafts *own = &drafts[slot];
    if (count >= own->limit) own->limit = 2 * own->limit + 1;
    else if (count < own->limit / 2 && own->limit > SHORTEST_DRAFT) own->limit /= 2;
    own->credit = MIN(own->credit + count - board->draft_price, MOST_CREDIT);
    if (own->credit < -MOST_DEBT) own->credit = -MOST_DEBT, own->rest = REST;
    engine.accept(speculation, slot, count);
}

// In place of a saved slot, a file may hold this and then `count` tokens. Restoring it gives the
// slot the first cells of another, with no copy. The other slot may be busy.
typedef struct {
    char magic[4];
    int32_t source, count;
} Share;

static bool share(void *context, Share order, FILE *file, int32_t slot, int32_t *tokens) {
    void *memory = engine.get_memory(context);
    // The engine empties idle slots by itself when the cache is full.
    if (engine.seq_pos_max(memory, order.source) < order.count - 1) return false;
    if (fread(tokens, sizeof *tokens, order.count, file) != (size_t)order.count) return false;
    engine.seq_rm(memory, slot, -1, -1);
    engine.seq_cp(memory, order.source, slot, 0, order.count);
    return true;
}

// The server calls this twice: with no `tokens` for their count, and then to load.
size_t llama_state_seq_load_file(void *context, const char *path, int32_t slot, int32_t *tokens,
                                 size_t capacity, size_t *count) {
    Share order;
    FILE *file = fopen(path, "rbe");
    if (!file) return 0;
    if (!fread(&order, sizeof order, 1, file) || memcmp(order.magic, "SHRE", 4)) {
        fclose(file);
        return engine.load_file(context, path, slot, tokens, capacity, count);
    }
    *count = order.count;
    const bool done = !tokens || (*count <= capacity && share(context, order, file, slot, tokens));
    fclose(file);
    return done ? sizeof order + *count * sizeof *tokens : 0;
}

// The server asks for logits only where it samples. To score a prompt, more are asked for here, as
// each batch is built and run.
static struct {
    void *context;
    int32_t most_outputs;
    // Of the batch that is being built.
    int32_t slot, outputs, count;
    struct {
        int32_t index, row;
    } wanted[MOST_ROWS];
} scoring;

Outputs leave_room_to_score(int32_t batch, int32_t slots, int32_t draft) __asm__(OUTPUT_LIMITS);
Outputs leave_room_to_score(int32_t batch, int32_t slots, int32_t draft) {
    Outputs limits = engine.output_limits(batch, slots, draft);
    limits.total = MAX(limits.total, MIN(slots + FEWEST_ROWS, batch));
    scoring.most_outputs = limits.total;
    board->most_rows = MAX(1, MIN(limits.total - slots, MOST_ROWS));
    return limits;
}

// The server asks this of the model's own context before any drafter's.
int note_context(void *context) __asm__(CAN_REMOVE);
int note_context(void *context) {
    if (!scoring.context) scoring.context = context;
    return engine.can_remove(context);
}

int32_t llama_batch_ext_add_token(void *batch, int32_t slot, int32_t token) {
    scoring.slot = slot;
    return engine.add_token(batch, slot, token);
}

bool llama_batch_ext_set_pos(void *batch, int32_t index, const int32_t *position) {
    if (!index) scoring.outputs = scoring.count = 0;
    const int32_t rows = board->rows, row = *position - board->first;
    if (scoring.slot == board->slot && row >= 0 && row < rows && scoring.count < MOST_ROWS) {
        scoring.wanted[scoring.count].index = index;
        scoring.wanted[scoring.count++].row = row;
    }
    scoring.slot = -1;
    return engine.set_position(batch, index, position);
}

bool llama_batch_ext_set_output_logits(void *batch, int32_t index, bool is_output) {
    scoring.outputs += is_output;
    return engine.set_output(batch, index, is_output);
}

static void score(const float *logits, int32_t tokens, volatile Score *row, int32_t alternatives) {
    Score best[alternatives];
    for (int32_t i = 0; i < alternatives; i++) best[i] = (Score){-1, -INFINITY};
    float least = -INFINITY;
    for (int32_t token = 0; token < tokens; token++) {
        if (!(logits[token] > least)) continue;
        int32_t at = alternatives - 1;
        for (; at && logits[token] > best[at - 1].logprob; at--) best[at] = best[at - 1];
        best[at] = (Score){token, logits[token]};
        least = best[alternatives - 1].logprob;
    }
    enum { PIECE = 1024 };
    const float largest = best[0].logprob;
    float each[PIECE];
    double sum = 0;
    for (int32_t at = 0; at < tokens; at += PIECE)
        sum += engine.sum_exp(MIN(PIECE, tokens - at), each, logits + at, largest);
    const double total = largest + log(sum);
    row[0].logprob = logits[row[0].token] - total;
    for (int32_t i = 0; i < alternatives; i++)
        row[1 + i] = (Score){best[i].token, best[i].logprob - total};
}

int32_t llama_process(void *context, int type, void *batch) {
    // Too many outputs would abort the engine. Corral orders again what it did not get.
    const int32_t room = scoring.most_outputs - scoring.outputs;
    const int32_t count = context == scoring.context ? MIN(scoring.count, room) : 0;
    for (int32_t i = 0; i < count; i++) engine.set_output(batch, scoring.wanted[i].index, true);
    const int32_t fault = engine.process(context, type, batch);
    for (int32_t i = 0; i < count && !fault; i++) {
        const int32_t tokens = engine.token_count(engine.vocabulary(engine.model(context)));
        const int32_t alternatives = board->alternatives;
        score(engine.logits(context, scoring.wanted[i].index), tokens,
              board->scores + scoring.wanted[i].row * (1 + alternatives), alternatives);
    }
    scoring.count = 0;
    return fault;
}
