// Mixture of experts: each token's weighted sum of its experts' results, in the order of its choices.
#pragma once

#include "common/chain.cuh"
#include "gemm/choices.cuh"

namespace dq {

struct Combine {
  const void* results;   // [rows][stride]
  const int* places;     // [pairs]: the pair's row of results; null if they were not sorted
  const void* choices;   // [pairs]
  const void* weights;   // [pairs]; null if they were applied to the inputs
  void* out;             // [tokens][width]
  const void* residual;  // likewise; may be null, or the output itself
  ChoiceFormat format;
  int stride, width, top_k;
  FloatType weight_type;
  int wide_results;  // they are float32, and otherwise of the output's type
};

constexpr int kCombineThreads = 128;
constexpr int kChoicesAtOnce = 8;

template <class Result>
struct alignas(4 * sizeof(Result)) FourResults {
  Result values[4];
};

// Blocks along x are tokens; a thread takes four channels.
template <class T, class Result>
__device__ void sum_results(const Combine& p) {
  const int channel = (blockIdx.y * kCombineThreads + threadIdx.x) * 4;
  const int lane = threadIdx.x % 32, column = min(channel, p.stride - 4);  // lanes past the end stay for the shuffles
  const int64_t out_place = int64_t(blockIdx.x) * p.width + channel;
  T residuals[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (p.residual && channel + i < p.width) residuals[i] = static_cast<const T*>(p.residual)[out_place + i];
  }
  float totals[4] = {};
  for (int first = 0; first < p.top_k; first += kChoicesAtOnce) {
    // Each lane looks up one choice for all, so that the loads are in flight together.
    const int count = min(kChoicesAtOnce, p.top_k - first);
    const int pair = blockIdx.x * p.top_k + first + min(lane, count - 1);
    const int place = p.places ? p.places[pair] : pair;
    FourResults<Result> results[kChoicesAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const Result* row = static_cast<const Result*>(p.results) + int64_t(__shfl_sync(~0u, place, i)) * p.stride;
      if (i < count) results[i] = *reinterpret_cast<const FourResults<Result>*>(row + column);
    }
    const int expert = p.format.expert_of(p.choices, pair);
    const float weight = p.weights ? load_float(p.weights, p.weight_type, pair) : 1.f;
    const uint32_t chosen = __ballot_sync(~0u, expert >= 0 && lane < count);
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const float factor = __shfl_sync(~0u, weight, i);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        totals[j] = chosen >> i & 1 ? fmaf(factor, float(results[i].values[j]), totals[j]) : totals[j];
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < p.width) static_cast<T*>(p.out)[out_place + i] = totals[i] + float(residuals[i]);
  }
}

// The launch bound frees registers for the loads in flight.
template <class T>
__global__ void __launch_bounds__(kCombineThreads, 1) combine(const __grid_constant__ Combine p) {
  admit_next_kernel();
  wait_for_previous_kernel();
  if (p.wide_results) sum_results<T, float>(p);
  else sum_results<T, T>(p);
}

}  // namespace dq
