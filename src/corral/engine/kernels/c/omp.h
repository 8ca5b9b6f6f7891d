// The little of OpenMP that ggml uses, for Zig, which has none.
//
// Its clang turns the pragmas into calls of LLVM's runtime. These pass them on to GNU's, which the
// wheel needs in any case. So threads start, spin and sleep just as in a build by gcc.

#pragma once

#include <dlfcn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

// Every file that includes this has a copy, and the linker keeps one.
#define OMP_SHARED __attribute__((weak, visibility("hidden")))
#define OMP_MOST_SHARED 12

OMP_SHARED struct GnuOpenMp {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    void (*barrier)(void);
    bool (*single)(void);
    int (*thread)(void);
    int (*threads)(void);
} gnu_openmp;
OMP_SHARED __thread unsigned wanted_threads;

__attribute__((constructor)) static void find_gnu_openmp(void) {
    void *library = dlopen("libgomp.so.1", RTLD_NOW);
    if (!library) abort();
    *(void **)&gnu_openmp.parallel = dlsym(library, "GOMP_parallel");
    *(void **)&gnu_openmp.barrier = dlsym(library, "GOMP_barrier");
    *(void **)&gnu_openmp.single = dlsym(library, "GOMP_single_start");
    *(void **)&gnu_openmp.thread = dlsym(library, "omp_get_thread_num");
    *(void **)&gnu_openmp.threads = dlsym(library, "omp_get_num_threads");
}

// A parallel block, and the addresses of the variables that it uses.
struct OmpRegion {
    void (*run)(int32_t *, int32_t *, void *, void *, void *, void *, void *, void *, void *,
                void *, void *, void *, void *, void *);
    void *shared[OMP_MOST_SHARED];
};

static void run_omp_region(void *given) {
    const struct OmpRegion *region = (const struct OmpRegion *)given;
    void *const *v = region->shared;
    int32_t id = gnu_openmp.thread();
    region->run(&id, &id, v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7], v[8], v[9], v[10], v[11]);
}

OMP_SHARED void __kmpc_fork_call(void *place, int32_t count, void *run, ...) {
    if (count > OMP_MOST_SHARED) abort();
    struct OmpRegion region = {0, {0}};
    *(void **)&region.run = run;
    va_list given;
    va_start(given, run);
    for (int i = 0; i < count; i++) region.shared[i] = va_arg(given, void *);
    va_end(given);
    const unsigned threads = wanted_threads;
    wanted_threads = 0;
    gnu_openmp.parallel(run_omp_region, &region, threads, 0);
}

OMP_SHARED void __kmpc_push_num_threads(void *place, int32_t id, int32_t count) {
    wanted_threads = count;
}
OMP_SHARED int32_t __kmpc_global_thread_num(void *place) { return 0; }
OMP_SHARED void __kmpc_barrier(void *place, int32_t id) { gnu_openmp.barrier(); }
OMP_SHARED int32_t __kmpc_single(void *place, int32_t id) { return gnu_openmp.single(); }
OMP_SHARED void __kmpc_end_single(void *place, int32_t id) {}
OMP_SHARED int omp_get_thread_num(void) { return gnu_openmp.thread(); }
OMP_SHARED int omp_get_num_threads(void) { return gnu_openmp.threads(); }

#ifdef __cplusplus
}
#endif
