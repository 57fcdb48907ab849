// Expands a packed weight to a dense one: all of it, or pieces such as a token's row or an expert's matrix.
#pragma once

#include "common/chain.cuh"
#include "gemm/encoding.cuh"

namespace dq {

struct Dense {
  const char* words;
  const char* records;
  const int* exponent;
  const int* columns;    // null for the natural order; -1 marks padding
  const int64_t* picks;  // the pieces to expand; null if the whole weight is one piece
  void* out;
  int piece_rows;  // with picks, 1 or a multiple of kPanelRows
  int stored_pieces, in_features, chunks, records_per_panel;
};

constexpr int kDenseThreads = 128, kTileColumns = kChunkColumns + 8;  // the padding avoids bank conflicts

// Copies rows of a tile to their place in `out`, one Vector for each thread at a time.
template <class Vector, class T>
__device__ void store_rows(const Dense& p, const T (*tile)[kTileColumns], int rows, int chunk, T* out) {
  constexpr int kWidth = sizeof(Vector) / sizeof(T), kRowThreads = kChunkColumns / kWidth;
  const int local = threadIdx.x % kRowThreads * kWidth, stored = chunk * kChunkColumns + local;
  const unsigned column = p.columns ? p.columns[stored] : stored;
  if (column >= p.in_features) return;
#pragma unroll 4
  for (int row = threadIdx.x / kRowThreads; row < rows; row += kDenseThreads / kRowThreads)
    reinterpret_cast<Vector&>(out[int64_t(row) * p.in_features + column]) =
        reinterpret_cast<const Vector&>(tile[row][local]);
}

// A block of four warps takes one chunk of one panel, and turns it through shared memory into whole rows.
template <class F>
__global__ void __launch_bounds__(kDenseThreads) dequantize(const __grid_constant__ Dense p) {
  using T = typename F::Output;
  using Record = typename F::template Record<Scaling::kSums>;  // with kSums the fragments are unscaled, and so exact
  __shared__ alignas(16) T tile[kPanelRows][kTileColumns];
  const int strip = threadIdx.x / 32, lane = threadIdx.x % 32, chunk = blockIdx.x % p.chunks;
  const unsigned piece_panels = ceil_div(p.piece_rows, kPanelRows), piece = blockIdx.x / p.chunks / piece_panels;
  const int row_in_piece = blockIdx.x / p.chunks % piece_panels * kPanelRows;
  wait_for_previous_kernel();
  const uint64_t pick = p.picks ? p.picks[piece] : 0;
  if (pick >= p.stored_pieces)
    __assertfail("index out of range", "dequantize.cuh", __LINE__, "dequantize", sizeof(char));
  const uint64_t first_row = pick * p.piece_rows + row_in_piece, panel = first_row / kPanelRows;
  const double2 channels = ChannelScales<F>(p.records, p.records_per_panel, panel, lane_rows(strip)).load_exact();
  typename F::Codes codes;
  codes.load(p.words + (panel * p.chunks + chunk) * F::kChunkBytes, strip);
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

  const int rows = min(kPanelRows, p.piece_rows - row_in_piece);
  T* out = static_cast<T*>(p.out) + (int64_t(piece) * p.piece_rows + row_in_piece) * p.in_features;
  if (p.columns || p.in_features % 8) store_rows<T>(p, tile + first_row % kPanelRows, rows, chunk, out);
  else store_rows<uint4>(p, tile + first_row % kPanelRows, rows, chunk, out);
}

}  // namespace dq
