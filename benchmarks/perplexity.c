// Prints a model's perplexity on a text: perplexity MODEL TEXT CHUNKS [KERNEL...]
//
// Kernels are named where Corral's library is preloaded. As in llama.cpp's own tool, only the
// second half of each chunk is scored. Its last tokens go one at a time, as in a reply.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "llama.h"

enum { CHUNK = 512, SINGLY = 32, MOST_BYTES = 1 << 16 };

static double surprise(const float *logits, int count, llama_token next) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += exp((double)logits[i] - logits[next]);
    return log(sum);
}

int main(int argc, char **argv) {
    void (*enable)(const char *, bool) = dlsym(RTLD_DEFAULT, "corral_enable_kernel");
    for (int i = 4; i < argc; i++) enable(argv[i], true);

    struct llama_model_params load = llama_model_default_params();
    load.use_extra_bufts = argc == 4;
    struct llama_model *model = llama_model_load_from_file(argv[1], load);
    struct llama_context_params run = llama_context_default_params();
    run.n_ctx = CHUNK;
    run.n_threads = run.n_threads_batch = sysconf(_SC_NPROCESSORS_ONLN);
    struct llama_context *context = llama_init_from_model(model, run);
    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);

    static char text[MOST_BYTES];
    static llama_token tokens[MOST_BYTES];
    const int bytes = fread(text, 1, sizeof text, fopen(argv[2], "rb")), chunks = atoi(argv[3]);
    if (llama_tokenize(vocabulary, text, bytes, tokens, MOST_BYTES, false, false) <= chunks * CHUNK)
        return 1;

    struct llama_batch batch = llama_batch_init(CHUNK, 0, 1);
    double total = 0;
    for (const llama_token *chunk = tokens; chunk < tokens + chunks * CHUNK; chunk += CHUNK) {
        llama_memory_clear(llama_get_memory(context), true);
        for (int done = 0; done < CHUNK; done += batch.n_tokens) {
            batch.n_tokens = done ? 1 : CHUNK - SINGLY;
            for (int i = 0; i < batch.n_tokens; i++) {
                batch.token[i] = chunk[batch.pos[i] = done + i];
                batch.n_seq_id[i] = 1;
                batch.seq_id[i][0] = 0;
                batch.logits[i] = done + i >= CHUNK / 2;
            }
            if (llama_decode(context, batch)) return 1;
            for (int i = 0; i < batch.n_tokens; i++)
                if (batch.logits[i])
                    total += surprise(llama_get_logits_ith(context, i),
                                      llama_vocab_n_tokens(vocabulary), chunk[done + i + 1]);
        }
    }
    printf("%f\n", exp(total / (chunks * CHUNK / 2)));
}
