// The scales of activations that were rounded to 8 bits. They follow the last token's codes, as floats: one for each
// token with e4m3, and [tokens][groups of 128 columns] with int8. A tile may read past them, into spare room.
#pragma once

#include "gemm/problem.cuh"

namespace dq {

__device__ inline const float* scales_after_codes(const Problem& p) {
  return reinterpret_cast<const float*>(static_cast<const char*>(p.x) + p.tokens * p.x_stride);
}

// Multiplies finished sums by their tokens' scales. With activations of any type but e4m3 it does nothing.
template <class F>
class TokenScales {
  static constexpr bool kExist = cute::is_same_v<typename F::Input, e4m3>;

 public:
  __device__ TokenScales(const Problem& p, int64_t first_token) : scales_(scales_after_codes(p) + first_token) {}

  // Brings a tile's scales to L1 while its sums are computed. This must follow the wait for the previous kernel.
  __device__ void prefetch(int tokens) const {
    if (const int token = threadIdx.x % 128 * 8; kExist && token < tokens + 8) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(scales_ + token));
    }
  }

  template <int Tokens, int Fragments, int Count>
  __device__ void apply(float (&sums)[Fragments][Count]) const {
    if constexpr (kExist) {
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i) {
        const float scale = scales_[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
#pragma unroll
        for (auto& fragment : sums) fragment[i] = __fmul_rn(fragment[i], scale);
      }
    }
  }

 private:
  const float* scales_;
};

}  // namespace dq
