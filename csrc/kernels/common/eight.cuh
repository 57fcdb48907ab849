// Eight adjacent 16-bit floats, which is one load.
#pragma once

#include "common/numeric.cuh"

namespace dq {

template <class T>
struct alignas(16) Eight {
  Pair<T> pairs[4];

  __device__ Eight operator*(Eight other) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) other.pairs[i] = __hmul2(pairs[i], other.pairs[i]);
    return other;
  }

  // `total` plus the dot product.
  __device__ float dot(const Eight& other, float total) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 a = widen(pairs[i]), b = widen(other.pairs[i]);
      total = fmaf(a.y, b.y, fmaf(a.x, b.x, total));
    }
    return total;
  }
};

}  // namespace dq
