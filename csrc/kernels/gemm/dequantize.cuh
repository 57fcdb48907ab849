// Expands a packed weight to a dense one, for the backward pass.
#pragma once

#include "common/chain.cuh"
#include "gemm/encoding.cuh"

namespace dq {

struct Dense {
  const char* words;
  const char* records;
  const int* exponent;
  const int* columns;  // null for the natural order; -1 marks padding
  void* out;
  int out_features, in_features, chunks, records_per_panel;
};

// A block of four warps takes one chunk of one panel, and turns it through shared memory into whole rows.
template <class F>
__global__ void __launch_bounds__(128) dequantize(const __grid_constant__ Dense p) {
  using T = typename F::Output;
  using Record = typename F::template Record<Scaling::kSums>;  // with kSums the fragments are unscaled, and so exact
  __shared__ alignas(4) T tile[kPanelRows][kChunkColumns + 8];
  const int strip = threadIdx.x / 32, lane = threadIdx.x % 32, chunk = blockIdx.x % p.chunks;
  const int64_t panel = blockIdx.x / p.chunks;
  wait_for_previous_kernel();
  const double2 channels = ChannelScales<F>(p.records, p.records_per_panel, panel, strip).load_exact();
  typename F::Codes codes;
  codes.load(p.words + int64_t(blockIdx.x) * F::kChunkBytes, strip);
  Record record;
  record.start(p.exponent);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int index = F::record_at(chunk * kChunkColumns + 16 * k);
    record.load(p.records + (panel * p.records_per_panel + index) * F::kRecordBytes, strip);
    const float2 scales = Record::kScalesSums ? record.scales() : record.final_factors();
    uint32_t fragment[4];
    record.fragment(codes, k, fragment);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 exact = widen(bit_cast<Pair<typename F::Mma>>(fragment[i]));
      const auto scaled = [&](float value) -> float {
        value *= of_row(scales, 2 * i);
        return F::kHasChannelScales ? value * (i % 2 ? channels.y : channels.x) : value;
      };
      T& first = tile[strip * 16 + i % 2 * 8 + lane / 4][16 * k + i / 2 * 8 + lane % 4 * 2];
      reinterpret_cast<Pair<T>&>(first) = narrow<T>(scaled(exact.x), scaled(exact.y));
    }
  }
  __syncthreads();

  const int local = threadIdx.x % kChunkColumns, stored = chunk * kChunkColumns + local;
  const unsigned column = p.columns ? p.columns[stored] : stored;
  if (column >= p.in_features) return;
  const int rows = min(int64_t(kPanelRows), p.out_features - panel * kPanelRows);
  T* out = static_cast<T*>(p.out) + panel * kPanelRows * p.in_features + column;
#pragma unroll 8
  for (int row = threadIdx.x / kChunkColumns; row < rows; row += 2)
    out[int64_t(row) * p.in_features] = tile[row][local];
}

}  // namespace dq
