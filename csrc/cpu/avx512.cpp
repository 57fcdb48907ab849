// The kernel for AVX-512: 32 registers of 16 floats.
#ifdef __x86_64__

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 finds these in its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

// Shared headers come first, so that only this file's own functions use the wider instructions.
#include <immintrin.h>

#include "convert.h"
#include "tile.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512vl")
#endif

namespace dq::cpu {
namespace {

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

constexpr int kFewTokens = 20, kSweepTokens = 4, kStepRows = 4, kStepTokens = 6;

DQ_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
DQ_INLINE Floats splat_four(const float* values) { return _mm512_broadcast_f32x4(_mm_loadu_ps(values)); }
DQ_INLINE Floats look_up(Floats table, Ints indices) { return _mm512_permutexvar_ps(__m512i(indices), table); }
DQ_INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
DQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
DQ_INLINE float total(Floats lanes) { return _mm512_reduce_add_ps(lanes); }

#include "multiply.h"
// The formats use the loops above.
#include "formats.h"
// The loops for bfloat16 activations build on both.
#include "bfloat16/chunk.h"
#include "bfloat16/multiply.h"
#include "bfloat16/readers.h"

}  // namespace
}  // namespace dq::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

dq::cpu::Formats dq::cpu::avx512_formats() { return kFormats; }
dq::cpu::Formats dq::cpu::avx512_bfloat16_formats() { return kBfloat16Formats; }

#endif  // __x86_64__
