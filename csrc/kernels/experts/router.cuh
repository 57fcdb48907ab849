// A mixture's router in one launch: every expert's logit, then each token's best few and their softmax weights.
//
// A cluster takes eight tokens. Its blocks share out first the experts, to score them, and then the tokens, to choose
// for them. Without clusters, one block does it all, with the same result.
//
// It can do the RMSNorm before it: the gains go on the token, and the token's factor on its logits. It then also writes
// the norm's result, for the experts.
#pragma once

#include "common/chain.cuh"
#include "common/cluster.cuh"
#include "common/eight.cuh"
#include "common/ordered.cuh"
#include "common/sm80.cuh"
#include "common/warp.cuh"

namespace dq {

struct Routing {
  const uint4* x;       // [tokens][width]
  const uint4* gain;    // [width]; null if no norm comes first
  const uint4* weight;  // [experts][width]
  const float* bias;    // [experts]; may be null
  uint4* normed;        // [tokens][width]
  int* choices;         // [tokens][top_k], the best first
  float* weights;
  int tokens, experts, width, top_k;  // `width` is in vectors of eight elements
  int normalized;                     // the softmax is over the chosen experts alone
  int blocks;                         // in a cluster: a power of two
  float epsilon;
};

constexpr int kRouterWarps = 16, kRouterThreads = 32 * kRouterWarps;
constexpr int kRouterExperts = 16, kRouterTokens = 8;  // a tile, which is one tensor core instruction's result

struct RouterStorage {
  float4 parts[kRouterWarps][32];
  float squares[kRouterWarps][kRouterTokens];
  float factors[kRouterTokens];
  int best[kRouterTokens][32];
};

// A warp's share of a tile's sums, as an accumulator fragment. A dot product may take its columns in any order, so a
// lane passes the eight adjacent ones of each load to the tensor core as they are.
template <class T>
__device__ void sum_share(const Routing& p, int first_expert, int first_token, RouterStorage& shared) {
  constexpr int kInFlight = 4, kWarpVectors = 4 * kInFlight;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = lane / 4;
  const uint4* upper = p.weight + int64_t(min(first_expert + row, p.experts - 1)) * p.width;
  const uint4* lower = p.weight + int64_t(min(first_expert + row + 8, p.experts - 1)) * p.width;
  const int64_t token = int64_t(min(first_token + row, p.tokens - 1)) * p.width;
  float sums[4] = {}, squares = 0;
#pragma unroll 1
  for (int start = warp * kWarpVectors; start < p.width; start += kRouterWarps * kWarpVectors) {
    uint4 a[kInFlight][2] = {}, b[kInFlight] = {}, gains[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = start + 4 * i + lane % 4;
      if (at < p.width) a[i][0] = upper[at], a[i][1] = lower[at];
      if (at < p.width && p.gain) gains[i] = p.gain[at];
    }
    wait_for_previous_kernel();  // in a Decoder that kernel never writes the weights
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = start + 4 * i + lane % 4;
      if (at < p.width) b[i] = p.x[token + at];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto values = bit_cast<Eight<T>>(b[i]);
      if (p.gain) squares = values.dot(values, squares), b[i] = bit_cast<uint4>(values * bit_cast<Eight<T>>(gains[i]));
      const uint32_t columns[] = {b[i].x, b[i].y, b[i].z, b[i].w};
      mma<T>({a[i][0].x, a[i][1].x, a[i][0].y, a[i][1].y}, columns, sums);
      mma<T>({a[i][0].z, a[i][1].z, a[i][0].w, a[i][1].w}, columns + 2, sums);
    }
  }
  shared.parts[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  squares = warp_sum<4>(squares);
  if (lane % 4 == 0) shared.squares[warp][row] = squares;
}

// Fills a tile of logits[kRouterTokens][experts], which are kept as ordered integers.
template <class T>
__device__ void score_tile(const Routing& p, int first_expert, int first_token, RouterStorage& shared,
                           uint32_t* logits) {
  // Thread i adds up value i % 4 of lane i / 4's fragments.
  const int lane = threadIdx.x / 4, value = threadIdx.x % 4;
  const int expert = first_expert + lane / 4 + value / 2 * 8, token = lane % 4 * 2 + value % 2;
  const bool has_logit = lane < 32 && expert < p.experts;
  const float bias = has_logit && p.bias ? p.bias[expert] : 0;
  sum_share<T>(p, first_expert, first_token, shared);
  __syncthreads();
  if (has_logit) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int warp = 0; warp < kRouterWarps; ++warp) {
      sum += reinterpret_cast<const float*>(shared.parts[warp])[threadIdx.x];
      squares += shared.squares[warp][token];
    }
    const float factor = p.gain ? rsqrtf(__fdividef(squares, 8 * p.width) + p.epsilon) : 1.f;
    logits[token * p.experts + expert] = to_ordered(sum * factor + bias);
    if (expert == first_expert) shared.factors[token] = factor;
  }
  __syncthreads();
}

template <class T>
__device__ void write_normed(const Routing& p, int64_t token, float factor) {
  for (int at = threadIdx.x; at < p.width; at += kRouterThreads) {
    const uint4 x = p.x[token * p.width + at], gain = p.gain[at];
    Eight<T> values = bit_cast<Eight<T>>(x) * bit_cast<Eight<T>>(gain);
#pragma unroll
    for (Pair<T>& pair : values.pairs) pair = narrow<T>(widen(pair).x * factor, widen(pair).y * factor);
    p.normed[token * p.width + at] = bit_cast<uint4>(values);
  }
}

// Lists a token's best experts. Four lanes count the experts that beat one; of equal ones, the lowest wins.
__device__ inline void rank_experts(const Routing& p, const uint32_t* logits, int* best) {
  for (int first = 0; first < p.experts; first += kRouterThreads / 4) {
    const int expert = first + threadIdx.x / 4;
    const uint32_t own = logits[min(expert, p.experts - 1)];
    int place = 0;
#pragma unroll 8
    for (int other = threadIdx.x % 4; other < p.experts; other += 4) place += logits[other] > own - (other < expert);
    place += __shfl_xor_sync(~0u, place, 1);
    place += __shfl_xor_sync(~0u, place, 2);
    if (threadIdx.x % 4 == 0 && expert < p.experts && place < p.top_k) best[place] = expert;
  }
}

// By one warp, in which a lane takes one choice.
__device__ inline void write_choices(const Routing& p, const uint32_t* logits, const int* best, int64_t token) {
  const int lane = threadIdx.x % 32, expert = best[min(lane, p.top_k - 1)];
  const float largest = from_ordered(logits[best[0]]);
  const auto share = [&](int of) { return __expf(from_ordered(logits[of]) - largest); };
  float total = p.normalized && lane < p.top_k ? share(expert) : 0;
#pragma unroll 1
  for (int other = lane; other < p.experts && !p.normalized; other += 32) total += share(other);
  total = warp_sum(total);
  if (lane >= p.top_k) return;
  p.choices[token * p.top_k + lane] = expert;
  p.weights[token * p.top_k + lane] = __fdividef(share(expert), total);
}

template <class T>
__global__ void __launch_bounds__(kRouterThreads, 1) route(const __grid_constant__ Routing p) {
  extern __shared__ uint32_t logits[];
  __shared__ RouterStorage shared;
  admit_next_kernel();
  const int rank = blockIdx.x % p.blocks, warp = threadIdx.x / 32;
  const int first_token = blockIdx.x / p.blocks * kRouterTokens, tokens = min(p.tokens - first_token, kRouterTokens);
  if (first_token == 0 && threadIdx.x % 32 == 0) {
    for (int expert = rank * kRouterExperts + warp; expert < p.experts; expert += p.blocks * kRouterExperts)
      prefetch_to_l2(p.weight + int64_t(expert) * p.width, p.width * sizeof(uint4));
  }

  for (int expert = rank * kRouterExperts; expert < p.experts; expert += p.blocks * kRouterExperts)
    score_tile<T>(p, expert, first_token, shared, logits);
  for (int token = rank; token < tokens && p.gain; token += p.blocks)
    write_normed<T>(p, first_token + token, shared.factors[token]);
  if (p.blocks > 1) {
    cluster_sync_shared();
    for (int token = rank; token < tokens; token += p.blocks) {
      for (int expert = threadIdx.x; expert < p.experts; expert += kRouterThreads) {
        uint32_t& logit = logits[token * p.experts + expert];
        logit = in_block(expert / kRouterExperts & p.blocks - 1, logit);
      }
    }
    leave_cluster();
    __syncthreads();
  }
  for (int token = rank; token < tokens; token += p.blocks)
    rank_experts(p, logits + token * p.experts, shared.best[token]);
  __syncthreads();
  if (const int token = rank + warp * p.blocks; token < tokens)
    write_choices(p, logits + token * p.experts, shared.best[token], first_token + token);
}

}  // namespace dq
