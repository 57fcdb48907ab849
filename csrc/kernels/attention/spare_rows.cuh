// Rows of packed queries that belong to no request get the result of a query that sees no key: zeros, and a
// log-sum-exp of -inf. The attention kernels write it themselves, because a fill would cost a launch.
#pragma once

#include "attention/problem.cuh"

namespace dq {

constexpr unsigned kClearingBlocks = 128;  // later blocks do not even wait to read the offsets

// Every block calls this with `warps` of its warps, numbered by `warp`. A warp clears one row at a time.
__device__ inline void clear_spare_rows(const Attention& p, int warp, int warps) {
  if (!p.q_offsets || blockIdx.x >= kClearingBlocks) return;
  const int first = clamp(p.q_offsets[0], 0, p.q_inner), used = clamp(p.q_offsets[p.batch], first, p.q_inner) - first;
  const int lane = threadIdx.x % 32, row_vectors = p.heads * (p.v_features / 8);
#pragma unroll 1
  for (int spare = blockIdx.x * warps + warp; spare < p.q_inner - used;
       spare += min(gridDim.x, kClearingBlocks) * warps) {
    const int64_t row = spare < first ? spare : spare + used;
#pragma unroll 1
    for (int i = lane; i < row_vectors; i += 32) static_cast<uint4*>(p.out)[row * row_vectors + i] = {};
#pragma unroll 1
    for (int head = lane; head < p.heads; head += 32) p.lse[int64_t(head) * p.q_inner + row] = -kInfinity;
  }
}

}  // namespace dq
