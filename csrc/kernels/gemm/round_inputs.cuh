// Rounds activations to 8 bits, in the weight's column order. gemm/token_scales.cuh describes the result.
//
// Each 16 columns are shuffled too, into the order in which Codes::four finds the weights, so that the packed layout
// serves 8-bit instructions as it is.
#pragma once

#include "common/chain.cuh"
#include "common/eight.cuh"
#include "gemm/rows.cuh"

namespace dq {

struct Rounding {
  const uint16_t* x;
  const int* columns;  // null for the natural order; -1 marks padding
  uint4* out;          // [tokens][out_vectors], and then the scales
  int64_t x_stride;
  int in_features, out_vectors;
};

constexpr int kMostRoundingThreads = 512;

// Sixteen of a token's activations, which round to one vector.
template <class T>
class Sixteen {
 public:
  Sixteen() = default;

  // Zeros, for a vector past the end.
  __device__ Sixteen(const Rounding& p, int vector) : halves_{} {
    if (vector >= p.out_vectors) return;
    const uint16_t* row = p.x + blockIdx.x * p.x_stride;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      halves_[i] = bit_cast<Eight<T>>(p.columns ? load_reordered(row, p.in_features, p.columns, 2 * vector + i)
                                                : load_padded(row, p.in_features, 2 * vector + i));
    }
  }

  // The largest magnitude's float32 bits. As integers these compare like the floats, and NaN is the largest of all.
  __device__ uint32_t largest() const {
    Pair<T> both = __habs2(halves_[0].pairs[0]);
#pragma unroll
    for (int i = 1; i < 8; ++i) both = __hmax2_nan(both, __habs2(halves_[i / 4].pairs[i % 4]));
    return __float_as_uint(fabsf(__hmax_nan(both.x, both.y)));
  }

  template <class Rounded>
  __device__ uint4 rounded(float factor) const {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 first = widen(halves_[0].pairs[i]), second = widen(halves_[1].pairs[i]);
      words[i] = __byte_perm(two_codes<Rounded>(first.x * factor, second.x * factor),
                             two_codes<Rounded>(first.y * factor, second.y * factor), 0x5410);
    }
    return bit_cast<uint4>(words);
  }

 private:
  template <class Rounded>
  static __device__ uint32_t two_codes(float low, float high) {
    if constexpr (cute::is_same_v<Rounded, int8_t>) {
      return __byte_perm(__float2int_rn(low), __float2int_rn(high), 0x40);
    } else {
      uint16_t codes;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
      return codes;
    }
  }

  Eight<T> halves_[2];
};

// Takes a largest magnitude to the type's largest value, and back. The floor keeps both finite for a row of zeros.
struct RoundingScale {
  float factor, scale;

  __device__ RoundingScale(uint32_t largest_bits, float limit) {
    const float largest = __uint_as_float(max(largest_bits, __float_as_uint(0x1p-100f)));
    factor = __fdiv_rn(limit, largest), scale = __fdiv_rn(largest, limit);
  }
};

// e4m3, with one scale for the token. Threads keep their first vectors in registers, and read any others twice.
template <class T>
__device__ void round_whole_row(const Rounding& p, uint4* out, float* scales) {
  constexpr int kKept = 2;
  __shared__ uint32_t of_warps[kMostRoundingThreads / 32];
  const int lane = threadIdx.x % 32, first_other = kKept * blockDim.x + threadIdx.x;
  Sixteen<T> kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i] = Sixteen<T>(p, i * blockDim.x + threadIdx.x);
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kKept; ++i) largest = max(largest, kept[i].largest());
#pragma unroll 1
  for (int i = first_other; i < p.out_vectors; i += blockDim.x) largest = max(largest, Sixteen<T>(p, i).largest());
  largest = __reduce_max_sync(~0u, largest);
  if (lane == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();

  const auto [factor, scale] = RoundingScale(__reduce_max_sync(~0u, lane < blockDim.x / 32 ? of_warps[lane] : 0), 448);
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    const int vector = i * blockDim.x + threadIdx.x;
    if (vector < p.out_vectors) out[vector] = kept[i].template rounded<e4m3>(factor);
  }
#pragma unroll 1
  for (int i = first_other; i < p.out_vectors; i += blockDim.x)
    out[i] = Sixteen<T>(p, i).template rounded<e4m3>(factor);
}

// int8, with a scale for every 128 columns, which eight adjacent lanes hold.
template <class T>
__device__ void round_groups(const Rounding& p, uint4* out, float* scales) {
  scales += int64_t(blockIdx.x) * ceil_div(p.out_vectors, 8);
#pragma unroll 1
  for (int vector = threadIdx.x; vector - int(threadIdx.x) < p.out_vectors; vector += blockDim.x) {
    const Sixteen<T> values(p, vector);
    uint32_t largest = values.largest();
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
    const auto [factor, scale] = RoundingScale(largest, 127);
    if (vector < p.out_vectors) out[vector] = values.template rounded<int8_t>(factor);
    if (vector < p.out_vectors && vector % 8 == 0) scales[vector / 8] = scale;
  }
}

// One block for each token.
template <class T, class Rounded>
__global__ void __launch_bounds__(kMostRoundingThreads) round_inputs(const __grid_constant__ Rounding p) {
  admit_next_kernel();
  wait_for_previous_kernel();
  uint4* out = p.out + int64_t(blockIdx.x) * p.out_vectors;
  float* scales = reinterpret_cast<float*>(p.out + int64_t(gridDim.x) * p.out_vectors);
  if constexpr (cute::is_same_v<Rounded, int8_t>) round_groups<T>(p, out, scales);
  else round_whole_row<T>(p, out, scales);
}

}  // namespace dq
