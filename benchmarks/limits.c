// What one thread can do at best, with the instructions that the kernels use.

#include "simd.h"

enum { SUMS = 10 };

// Keeps the compiler from knowing a value, so that it repeats every instruction.
#define HIDE(x) __asm__ volatile("" : "+v"(x))

#define PEAK(name, Type, each, step)                    \
    double name(long rounds) {                          \
        Type sums[SUMS] = {0}, x = {0};                 \
        for (long round = 0; round < rounds; round++) { \
            UNROLL for (int i = 0; i < SUMS; i++) {     \
                HIDE(x);                                \
                sums[i] = step;                         \
                HIDE(sums[i]);                          \
            }                                           \
        }                                               \
        return (double)rounds * SUMS * LANES * each;    \
    }

// Each returns how many multiply-adds it did.
PEAK(bytes, Ints, 4, add_byte_products(sums[i], x, x))
PEAK(shorts, Ints, 2, add_short_products(sums[i], x, x))
PEAK(floats, Floats, 1, multiply_add(x, x, sums[i]))

double stream(const char *memory, long size) {
    Floats sums[2] = {0};
    for (long at = 0; at < size; at += sizeof sums) {
        __builtin_prefetch(memory + at + 4096);
        UNROLL for (int i = 0; i < 2; i++) sums[i] +=
            load_floats((const float *)(memory + at) + i * LANES);
    }
    HIDE(sums[0]);
    HIDE(sums[1]);
    return size;
}
