// Mixture of experts: sorts tokens by expert before the grouped GEMMs.
// The host learns nothing of the routing, so a CUDA graph can replay it.
#pragma once

#include "common/chain.cuh"
#include "common/eight.cuh"
#include "common/warp.cuh"
#include "gemm/problem.cuh"
#include "gemm/rows.cuh"

namespace dq {

struct Dispatch {
  const uint16_t* x;
  const void* choices;  // [pairs] experts; one out of range is ignored
  const void* weights;  // [pairs]; if not null, each multiplies its pair's row of x
  uint4* sorted_x;      // [rows][out_vectors]
  int* places;          // [pairs]: the pair's row of sorted_x; 0 if it names no expert
  Route* routes;        // [max_routes]
  int64_t x_stride;
  ChoiceFormat format;
  int in_features, out_vectors, pairs, top_k, tile_tokens, max_routes;
  int rows, row_multiple;  // each expert's rows start at such a multiple; those in between are left as they are
  FloatType x_type, weight_type;
  int token_scales;  // each token's, if x has been rounded to 8 bits; its sizes then count pairs of codes
};

constexpr int kDispatchThreads = 512;

// By one warp. The usual, aligned row has no branch between its loads, so they are all in flight at once.
__device__ inline void copy_row(const uint16_t* from, int length, uint4* to, int vectors) {
  constexpr int kInFlight = 8;
  const int lane = threadIdx.x % 32, whole = reinterpret_cast<uint64_t>(from) % 16 ? 0 : length / 8;
  for (int first = lane; first < whole; first += 32 * kInFlight) {
    uint4 values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      values[i] = reinterpret_cast<const uint4*>(from)[min(first + 32 * i, whole - 1)];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + 32 * i < whole) to[first + 32 * i] = values[i];
    }
  }
  for (int vector = whole + lane; vector < vectors; vector += 32) to[vector] = load_padded(from, length, vector);
}

// By one warp: a copy of the row times `factor`, rounded to its own type.
template <class T>
__device__ void copy_scaled_row(const uint16_t* from, int length, float factor, uint4* to, int vectors) {
  for (int vector = threadIdx.x % 32; vector < vectors; vector += 32) {
    auto values = bit_cast<Eight<T>>(load_padded(from, length, vector));
#pragma unroll
    for (auto& pair : values.pairs) pair = narrow<T>(widen(pair).x * factor, widen(pair).y * factor);
    to[vector] = bit_cast<uint4>(values);
  }
}

// By one warp. Routing weights go into the scales, which lie as gemm/token_scales.cuh describes.
__device__ inline void copy_token_scales(const Dispatch& p, int pair, int64_t place) {
  const auto* from = reinterpret_cast<const float*>(p.x + p.pairs / p.top_k * p.x_stride);
  auto* to = reinterpret_cast<float*>(p.sorted_x + int64_t(p.rows) * p.out_vectors);
  const float factor = p.weights ? load_float(p.weights, p.weight_type, pair) : 1.f;
  for (int i = threadIdx.x % 32; i < p.token_scales; i += 32) {
    to[place * p.token_scales + i] = from[int64_t(pair / p.top_k) * p.token_scales + i] * factor;
  }
}

__device__ inline void copy_pair(const Dispatch& p, int pair, int64_t place) {
  const uint16_t* from = p.x + pair / p.top_k * p.x_stride;
  uint4* to = p.sorted_x + place * p.out_vectors;
  if (p.token_scales) copy_token_scales(p, pair, place);
  if (p.token_scales || !p.weights) return copy_row(from, p.in_features, to, p.out_vectors);
  const float factor = load_float(p.weights, p.weight_type, pair);
  if (p.x_type == FloatType::kF16) copy_scaled_row<f16>(from, p.in_features, factor, to, p.out_vectors);
  else copy_scaled_row<bf16>(from, p.in_features, factor, to, p.out_vectors);
}

// By one warp: adds each expert's first row to next_rows, and in the first block lists the tiles that have tokens.
__device__ inline void lay_out_experts(const Dispatch& p, const int* counts, int* next_rows) {
  const int lane = threadIdx.x % 32;
  int rows = 0, routes = 0;
  for (int expert = lane; expert - lane < p.format.experts; expert += 32) {
    const int count = expert < p.format.experts ? counts[expert] : 0, tiles = ceil_div(count, p.tile_tokens);
    const int room = ceil_div(count, p.row_multiple) * p.row_multiple;
    const int first_row = rows + warp_prefix_sum(room), first_route = routes + warp_prefix_sum(tiles);
    if (count > 0) next_rows[expert] += first_row;
    for (int i = 0; blockIdx.x == 0 && i < tiles; ++i) {
      const int done = i * p.tile_tokens;
      p.routes[first_route + i] = {expert, first_row + done, min(count - done, p.tile_tokens)};
    }
    rows = __shfl_sync(~0u, first_row + room, 31);
    routes = __shfl_sync(~0u, first_route + tiles, 31);
  }
  for (int i = routes + lane; blockIdx.x == 0 && i < p.max_routes; i += 32) p.routes[i] = {};
}

// A block copies the rows of one run of pairs. It counts all the pairs for itself, which is quicker than a second
// launch. The order of an expert's rows within a run varies, but no result depends on a row's place.
__global__ void __launch_bounds__(kDispatchThreads) dispatch(const __grid_constant__ Dispatch p) {
  extern __shared__ int counts[];
  int* next_rows = counts + p.format.experts;
  const int run = ceil_div(p.pairs, gridDim.x), first = blockIdx.x * run, end = min(first + run, p.pairs);
  admit_next_kernel();
  for (int i = threadIdx.x; i < 2 * p.format.experts; i += kDispatchThreads) counts[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  for (int pair = threadIdx.x; pair < p.pairs; pair += kDispatchThreads) {
    const int expert = p.format.expert_of(p.choices, pair);
    if (expert >= 0) atomicAdd(counts + expert, 1);
    if (expert >= 0 && pair < first) atomicAdd(next_rows + expert, 1);
  }
  __syncthreads();
  if (threadIdx.x < 32) lay_out_experts(p, counts, next_rows);
  __syncthreads();

  for (int pair = first + threadIdx.x / 32; pair < end; pair += kDispatchThreads / 32) {
    const int expert = p.format.expert_of(p.choices, pair);
    int place = 0;
    if (threadIdx.x % 32 == 0) p.places[pair] = place = expert < 0 ? 0 : atomicAdd(next_rows + expert, 1);
    place = __shfl_sync(~0u, place, 0);
    if (expert >= 0) copy_pair(p, pair, place);
  }
}

}  // namespace dq
