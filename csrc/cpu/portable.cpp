// The kernel for any processor, on vectors of 4 floats: SSE2 on x86-64, NEON on Arm.
#include "convert.h"
#include "tile.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace dq::cpu {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

constexpr int kFewTokens = 2, kSweepTokens = 2, kStepRows = 4, kStepTokens = 2;

DQ_INLINE Floats splat(float value) { return Floats{value, value, value, value}; }
DQ_INLINE Floats splat_four(const float* values) { return Floats{values[0], values[1], values[2], values[3]}; }
DQ_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
DQ_INLINE float total(Floats lanes) { return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]); }

DQ_INLINE Floats look_up(Floats table, Ints indices) {
  return Floats{table[indices[0] & 3], table[indices[1] & 3], table[indices[2] & 3], table[indices[3] & 3]};
}

// Explicit wherever the processor can fuse: a compiler left to choose may round the two paths differently.
DQ_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#elif defined(__FP_FAST_FMAF)
  for (int lane = 0; lane < 4; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

#include "multiply.h"
// The formats use the loops above.
#include "formats.h"

}  // namespace

Formats portable_formats() { return kFormats; }

}  // namespace dq::cpu
