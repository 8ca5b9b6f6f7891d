// Each hook is loaded ahead of the wheel, so the wheel's calls to its functions arrive there first.
// It is built with no headers of llama.cpp, and selftest.py finds out whether it still fits.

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

enum { MOST_SLOTS = 256, MOST_ROWS = 512 };

typedef struct {
    int32_t token;
    float logprob;
} Score;

// Memory that Corral shares, as `Board` in board.py.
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
    void *pointer;
    const char *name;
} Needed;

// Returns the name of what is missing, if anything is. The list ends with an empty entry.
static const char *attach(const char *wheel_path, const char *board_path, const Needed *needed) {
    void *wheel = dlopen(wheel_path, RTLD_NOW | RTLD_NOLOAD);
    if (!wheel) return wheel_path;
    const int file = open(board_path, O_RDWR | O_CLOEXEC);
    board = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (board == MAP_FAILED) return board_path;
    for (; needed->name; needed++)
        if (!(*(void **)needed->pointer = dlsym(wheel, needed->name))) return needed->name;
    return NULL;
}

// Lists the wheel's own functions that a hook calls. `corral_attach` finds them, and is to be
// called once the wheel is imported, before any other use of it.
#define NEEDS(...)                                                              \
    const char *corral_attach(const char *wheel_path, const char *board_path) { \
        return attach(wheel_path, board_path, (Needed[]){__VA_ARGS__, {0}});    \
    }
