// Copies activations into the form that the GEMMs load: aligned, padded with zeros, and in the weight's column order.
#pragma once

#include "common/chain.cuh"
#include "gemm/rows.cuh"

namespace dq {

struct Gather {
  const uint16_t* x;
  const int* columns;  // null for the natural order; -1 marks padding
  uint4* out;
  int64_t x_stride;
  int in_features, out_vectors;
  int staged;  // the row fits in shared memory, where scattered reads are cheap
};

constexpr int kGatherThreads = 512;

// One block for each token.
__global__ void __launch_bounds__(kGatherThreads) gather(const __grid_constant__ Gather p) {
  extern __shared__ uint4 staged_row[];
  admit_next_kernel();
  wait_for_previous_kernel();
  const uint16_t* row = p.x + blockIdx.x * p.x_stride;
  uint4* out = p.out + int64_t(blockIdx.x) * p.out_vectors;
  if (!p.columns) {
    for (int i = threadIdx.x; i < p.out_vectors; i += kGatherThreads) out[i] = load_padded(row, p.in_features, i);
    return;
  }
  if (p.staged) {
    for (int i = threadIdx.x; 8 * i < p.in_features; i += kGatherThreads)
      staged_row[i] = load_padded(row, p.in_features, i);
    __syncthreads();
    row = reinterpret_cast<const uint16_t*>(staged_row);
  }
  for (int i = threadIdx.x; i < p.out_vectors; i += kGatherThreads) {
    out[i] = load_reordered(row, p.in_features, p.columns, i);
  }
}

}  // namespace dq
