// Appends keys and values to a cache and rotates the queries, where the attention kernel does not do so itself.
#pragma once

#include "attention/new_rows.cuh"
#include "common/chain.cuh"

namespace dq {

struct Appending {
  void* rotated_q;  // contiguous
  Attention attention;
};

constexpr int kAppendThreads = 128;

// A request's rows are its new keys, its new values, and with a rotary embedding its queries.
template <class T, int Bits, int MostFeatures>
__global__ void __launch_bounds__(kAppendThreads) append(const __grid_constant__ Appending p) {
  constexpr int kRowThreads = row_threads(Bits, MostFeatures);
  const Attention& a = p.attention;
  admit_next_kernel();
  const int kv_heads = a.heads / a.group;
  const int64_t kv_rows = int64_t(a.appended) * kv_heads, q_rows = a.cos ? int64_t(a.q_inner) * a.heads : 0;
  const int64_t thread = int64_t(blockIdx.x) * kAppendThreads + threadIdx.x, index = thread / kRowThreads;
  const int64_t rows = 2 * kv_rows + q_rows, r = index / rows, within = index % rows;
  const int feature = thread % kRowThreads * 8;
  const auto kind = r >= a.batch           ? NewRow::kNone
                    : within < kv_rows     ? NewRow::kKey
                    : within < 2 * kv_rows ? NewRow::kValue
                                           : NewRow::kQuery;
  const int64_t own = within - (kind == NewRow::kQuery ? 2 * kv_rows : kind == NewRow::kValue ? kv_rows : 0);
  const int heads = kind == NewRow::kQuery ? a.heads : kv_heads;
  const NewRow row = {kind, int(own / heads), int(own % heads)};
  wait_for_previous_kernel();

  const Request request(a, min(r, int64_t(a.batch - 1)));
  const Place place = row.place(a, request);
  const Piece<T> piece = LoadedPiece<T>(a, PieceSource(a, request, row, feature)).embedded(a);
  append_piece<Bits, kRowThreads>(a, row, place, feature, piece);
  if (kind == NewRow::kQuery && feature < a.k_features) {
    T* const to = static_cast<T*>(p.rotated_q) + (r * q_rows + own) * a.k_features + feature;
    *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(piece);
  }
}

}  // namespace dq
