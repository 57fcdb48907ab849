// Sums and maxima over a whole warp. Every lane gets exactly the same result from warp_sum and warp_max.
#pragma once

namespace dq {

__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

__device__ inline float warp_max(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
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
