// Things that llama.cpp can do and its server does not offer. This library is loaded ahead
// of the wheel, so the wheel's calls to the functions below arrive here first.
//
// It is built with no headers of llama.cpp, so the declarations hold for the pinned release only.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_SLOTS = 256, SHORTEST_DRAFT = 3 };

// The start of the engine's `common_speculative_draft_params`.
typedef struct {
    bool drafting;
    int32_t most_tokens;
} DraftParams;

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
} engine;

// A byte for each slot, which Corral sets to keep the slot from drafting.
static const volatile uint8_t *no_drafts;
// How long each slot's next draft may be. 0 for a slot that has not begun a reply.
static int32_t draft_limits[MOST_SLOTS];
static bool called;

#define DRAFT "_Z24common_speculative_draftP18common_speculative"
#define DRAFT_PARAMS "_Z35common_speculative_get_draft_paramsP18common_speculativei"
#define BEGIN "_Z24common_speculative_beginP18common_speculativeiRKSt6vectorIiSaIiEE"
#define ACCEPT "_Z25common_speculative_acceptP18common_speculativeit"

// Call it once the wheel is imported, and before any other use of it.
bool corral_attach(const char *wheel_path, const char *switches_path) {
    void *wheel = dlopen(wheel_path, RTLD_NOW | RTLD_NOLOAD);
    const int switches = open(switches_path, O_RDONLY | O_CLOEXEC);
    if (!wheel || switches < 0) return false;
    no_drafts = mmap(NULL, MOST_SLOTS, PROT_READ, MAP_SHARED, switches, 0);
    close(switches);
#define FIND(field, name) (*(void **)&engine.field = dlsym(wheel, name))
    return no_drafts != MAP_FAILED && FIND(buffer_clear, "ggml_backend_buffer_clear") &&
           FIND(buffer_name, "ggml_backend_buffer_name") &&
           FIND(buffer_base, "ggml_backend_buffer_get_base") &&
           FIND(buffer_size, "ggml_backend_buffer_get_size") && FIND(draft, DRAFT) &&
           FIND(begin, BEGIN) && FIND(accept, ACCEPT) && FIND(draft_params, DRAFT_PARAMS) &&
           FIND(detokenize, "llama_detokenize") && FIND(to_piece, "llama_token_to_piece") &&
           FIND(load_file, "llama_state_seq_load_file") &&
           FIND(get_memory, "llama_get_memory") && FIND(seq_rm, "llama_memory_seq_rm") &&
           FIND(seq_pos_max, "llama_memory_seq_pos_max") && FIND(seq_cp, "llama_memory_seq_cp");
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

// Drafted tokens have no logprobs, and change the rounding of their batch.
void draft_where_allowed(void *speculation) __asm__(DRAFT);
void draft_where_allowed(void *speculation) {
    for (int32_t slot = 0; speculation && slot < MOST_SLOTS; slot++) {
        if (!draft_limits[slot]) continue;
        DraftParams *params = engine.draft_params(speculation, slot);
        params->drafting &= !no_drafts[slot];
        if (params->most_tokens > draft_limits[slot]) params->most_tokens = draft_limits[slot];
    }
    engine.draft(speculation);
}

// A wrong draft costs as much as a right one, so a reply's drafts start short. With the token
// before them they fill batches of 4, 8 and 16, which suit the kernels.
void begin_drafts(void *speculation, int32_t slot, const void *prompt) __asm__(BEGIN);
void begin_drafts(void *speculation, int32_t slot, const void *prompt) {
    draft_limits[slot] = SHORTEST_DRAFT;
    engine.begin(speculation, slot, prompt);
}

void accept_draft(void *speculation, int32_t slot, uint16_t count) __asm__(ACCEPT);
void accept_draft(void *speculation, int32_t slot, uint16_t count) {
    int32_t *limit = &draft_limits[slot];
    if (count >= *limit)
        *limit = 2 * *limit + 1;
    else if (count < *limit / 2 && *limit > SHORTEST_DRAFT)
        *limit /= 2;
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
