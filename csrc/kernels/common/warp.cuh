// Sums over the lanes of a warp.
#pragma once

namespace dq {

// Over each run of so many adjacent lanes, which all get exactly the same result. The lanes of `mask` take part.
template <int Lanes = 32>
__device__ float warp_sum(float value, unsigned mask = ~0u) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(mask, value, distance);
  return value;
}

// The sum of the values of the lanes before this one.
__device__ inline int warp_prefix_sum(int value) {
  int total = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(~0u, total, distance);
    if (threadIdx.x % 32 >= distance) total += before;
  }
  return total - value;
}

}  // namespace dq
