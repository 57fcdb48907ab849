// Finishes a multistage GEMM whose K was split over blocks. A launch of its own needs no lock and no zeroed counter,
// so any number of streams and graphs can share a layer.
#pragma once

#include "common/chain.cuh"
#include "gemm/epilogue.cuh"

namespace dq {

constexpr int kReduceThreads = 128;

// The workspace is [tile][split][Tokens][Rows]. The blocks along y share a tile's tokens.
template <class T, int Tokens, int Rows>
__global__ void __launch_bounds__(kReduceThreads) reduce(const __grid_constant__ Problem p) {
  admit_next_kernel();
  wait_for_previous_kernel();
  const TileWriter<T> writer(p, locate(p, blockIdx.x), Rows, kReduceThreads);
  const float* tile = p.workspace + int64_t(blockIdx.x) * p.splits * Tokens * Rows;
  writer.template write<1>(blockIdx.y, gridDim.y, [&](int token, int row) {
    float4 total = {};
#pragma unroll 4
    for (int split = 0; split < p.splits; ++split) {
      add(total, reinterpret_cast<const float4&>(tile[(split * Tokens + token) * Rows + row]));
    }
    return total;
  });
}

}  // namespace dq
