// The rotation of a rotated cache: each 32 features times Sylvester's orthonormal Hadamard matrix, its own inverse.
#pragma once

#include "attention/problem.cuh"

namespace dq {

// Four adjacent lanes hold 8 of the features each, and the whole warp calls this. The matrix treats the five bits of a
// feature's index alike, so any two of them may pick the lane. With the highest two, the sums have the order, and so
// the bits, of dqgemm/attention/hadamard.py.
__device__ inline void hadamard(float (&x)[8]) {
  static_assert(kInt4Group == 32);
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i & distance) continue;
      const float first = x[i], second = x[i + distance];
      x[i] = first + second, x[i + distance] = first - second;
    }
  }
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.f : 1.f;
#pragma unroll
    for (float& value : x) value = fmaf(value, sign, __shfl_xor_sync(~0u, value, distance));
  }
  constexpr float kNormalizer = 0.17677669529663687f;  // 32 ** -0.5
#pragma unroll
  for (float& value : x) value *= kNormalizer;
}

// The same for both rows of a strip's accumulators.
template <int Count>
__device__ void hadamard_of_strip(float (&values)[Count]) {
#pragma unroll
  for (int run = 0; run < Count / 8; ++run) {
    const auto value = [&](int i) -> float& { return values[run / 2 * 16 + i / 2 * 4 + run % 2 * 2 + i % 2]; };
    float x[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = value(i);
    hadamard(x);
#pragma unroll
    for (int i = 0; i < 8; ++i) value(i) = x[i];
  }
}

}  // namespace dq
