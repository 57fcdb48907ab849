// The kernel for AVX2: 16 registers of 8 floats.
#ifdef __x86_64__

// Shared headers come first, so that only this file's own functions use the wider instructions.
#include <immintrin.h>

#include "convert.h"
#include "tile.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma")
#endif

namespace dq::cpu {
namespace {

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

constexpr int kFewTokens = 2, kSweepTokens = 2, kStepRows = 4, kStepTokens = 3;

DQ_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
DQ_INLINE Floats splat_four(const float* values) {
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(values));
}
DQ_INLINE Floats look_up(Floats table, Ints indices) { return _mm256_permutevar8x32_ps(table, __m256i(indices)); }
DQ_INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
DQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

DQ_INLINE float total(Floats lanes) {
  __m128 four = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
  four += _mm_movehl_ps(four, four);
  return four[0] + four[1];
}

#include "multiply.h"
// The formats use the loops above.
#include "formats.h"

}  // namespace
}  // namespace dq::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

dq::cpu::Formats dq::cpu::avx2_formats() { return kFormats; }

#endif  // __x86_64__
