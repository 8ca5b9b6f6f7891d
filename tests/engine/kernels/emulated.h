// Put ahead of each of the kernels' sources, it has SIMDe emulate the intrinsics in plain C.
// The command line gives VECTOR_BITS and VNNI.

#define _GNU_SOURCE
// llama.cpp's headers include this one, which must come before SIMDe's aliases.
#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// SIMDe lacks these two.
#define _mm512_cvtepi8_epi32(bytes) simde_mm512_cvtepi16_epi32(simde_mm256_cvtepi8_epi16(bytes))
#define _mm512_cvtepi32_epi16(ints) \
    simde_mm512_cvtsepi32_epi16(simde_mm512_srai_epi32(simde_mm512_slli_epi32(ints, 16), 16))
