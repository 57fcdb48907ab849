// Floats as unsigned integers in the same order, which warps can reduce and radix selection can split into digits.
#pragma once

#include "common/numeric.cuh"

namespace dq {

// NaN is the largest, as in PyTorch's argmax and topk. No result is 0.
__device__ inline uint32_t to_ordered(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0.f));  // the sum turns -0 into 0, and makes a NaN positive
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float from_ordered(uint32_t key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

}  // namespace dq
