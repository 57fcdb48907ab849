// A mixture's router in two launches: every expert's logit, then each token's best few and their softmax weights.
#pragma once

#include "common/chain.cuh"
#include "common/eight.cuh"
#include "common/warp.cuh"

namespace dq {

struct Routing {
  const void *x, *weight;  // [tokens][width] and [experts][width]
  float* logits;           // [tokens][experts]
  int* choices;            // [tokens][top_k], the best first
  float* weights;
  int tokens, experts, width, top_k;  // `width` is in vectors of eight elements
  int normalized;                     // the softmax is over the chosen experts alone
};

constexpr int kRouterWarps = 4, kRouterTokens = 8;

// A warp multiplies one expert's row by kRouterTokens tokens.
template <class T>
__global__ void __launch_bounds__(32 * kRouterWarps) score_experts(const __grid_constant__ Routing p) {
  admit_next_kernel();
  const int lane = threadIdx.x % 32, expert = min(blockIdx.y * kRouterWarps + threadIdx.x / 32, p.experts - 1);
  const int first = blockIdx.x * kRouterTokens, tokens = min(p.tokens - first, kRouterTokens);
  const auto* row = static_cast<const Eight<T>*>(p.weight) + int64_t(expert) * p.width;
  const auto* x = static_cast<const Eight<T>*>(p.x) + int64_t(first) * p.width;
  if (blockIdx.x == 0 && lane == 0) prefetch_to_l2(row, p.width * sizeof(*row));
  wait_for_previous_kernel();

  float sums[kRouterTokens] = {};
#pragma unroll 4
  for (int at = lane; at < p.width; at += 32) {
    const Eight<T> weights = row[at];
#pragma unroll
    for (int i = 0; i < kRouterTokens; ++i)
      sums[i] = weights.dot(Eight<T>(x[min(i, tokens - 1) * p.width + at]), sums[i]);
  }
#pragma unroll
  for (int i = 0; i < kRouterTokens; ++i) {
    const float logit = warp_sum(sums[i]);
    if (lane == 0 && i < tokens) p.logits[int64_t(first + i) * p.experts + expert] = logit;
  }
}

// A warp for each token, with its logits in shared memory. Of equal ones the lowest expert wins.
__global__ void __launch_bounds__(32) choose_experts(const __grid_constant__ Routing p) {
  extern __shared__ float logits[];
  constexpr float kTaken = -__builtin_bit_cast(float, 0x7f800000);
  admit_next_kernel();
  wait_for_previous_kernel();
  const int lane = threadIdx.x;
  const int64_t token = blockIdx.x;
  float largest = kTaken, total = 0;
  for (int e = lane; e < p.experts; e += 32) largest = fmaxf(largest, logits[e] = p.logits[token * p.experts + e]);
  largest = warp_max(largest);
  for (int e = lane; e < p.experts && !p.normalized; e += 32) total += __expf(logits[e] - largest);
  total = warp_sum(total);

  float own_weight = 0;
  for (int choice = 0; choice < p.top_k; ++choice) {
    float own = kTaken;
    unsigned expert = ~0u;  // none, if all are NaN
    for (int e = lane; e < p.experts; e += 32) {
      if (logits[e] > own) own = logits[e], expert = e;
    }
    const float best = warp_max(own), weight = __expf(best - largest);
    const unsigned winner = __reduce_min_sync(~0u, own == best ? expert : ~0u);
    if (winner == expert && winner < p.experts) logits[winner] = kTaken;
    if (p.normalized) total += weight;
    if (lane == choice) p.choices[token * p.top_k + choice] = winner, own_weight = weight;
  }
  if (lane < p.top_k) p.weights[token * p.top_k + lane] = __fdividef(own_weight, total);
}

}  // namespace dq
