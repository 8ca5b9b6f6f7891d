// Lets a slot share the start of another's KV cache entries.

#include "hook.h"

static struct {
    size_t (*load_file)(void *, const char *, int32_t, int32_t *, size_t, size_t *);
    void *(*get_memory)(const void *context);
    int32_t (*seq_pos_max)(void *memory, int32_t slot);
    bool (*seq_rm)(void *memory, int32_t slot, int32_t start, int32_t end);
    void (*seq_cp)(void *memory, int32_t source, int32_t target, int32_t start, int32_t end);
} engine;

NEEDS({&engine.load_file, "llama_state_seq_load_file"}, {&engine.get_memory, "llama_get_memory"},
      {&engine.seq_pos_max, "llama_memory_seq_pos_max"}, {&engine.seq_rm, "llama_memory_seq_rm"},
      {&engine.seq_cp, "llama_memory_seq_cp"})

// In place of a saved slot, a file may hold this and then `count` tokens. Restoring it gives the
// slot the first entries of another, with no copy. The other slot may be busy.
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
