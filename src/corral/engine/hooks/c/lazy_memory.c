// Zeroes RAM by handing its pages back, so a KV cache takes memory only as it fills.

#include "hook.h"

static struct {
    void (*buffer_clear)(void *buffer, uint8_t value);
    const char *(*buffer_name)(void *buffer);
    void *(*buffer_base)(void *buffer);
    size_t (*buffer_size)(void *buffer);
} engine;

NEEDS({&engine.buffer_clear, "ggml_backend_buffer_clear"},
      {&engine.buffer_name, "ggml_backend_buffer_name"},
      {&engine.buffer_base, "ggml_backend_buffer_get_base"},
      {&engine.buffer_size, "ggml_backend_buffer_get_size"})

void ggml_backend_buffer_clear(void *buffer, uint8_t value) {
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
