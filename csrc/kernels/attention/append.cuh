// Appends keys and values to a cache and rotates the queries, where the attention kernel does not do so itself.
#pragma once

#include "attention/new_rows.cuh"
#include "common/chain.cuh"

namespace dq {

struct Appending {
  void* rotated_q;  // contiguous
  Attention attention;
};

constexpr int kAppendWarps = 4;

// A warp for each row. A request's rows are its new keys, its new values, and if they are rotated its queries.
template <class T, int Bits, int MostFeatures>
__global__ void __launch_bounds__(32 * kAppendWarps) append(const __grid_constant__ Appending p) {
  const Attention& a = p.attention;
  admit_next_kernel();
  const int kv_heads = a.heads / a.group;
  const int64_t kv_rows = int64_t(a.appended) * kv_heads, q_rows = a.cos ? int64_t(a.q_inner) * a.heads : 0;
  const int64_t index = int64_t(blockIdx.x) * kAppendWarps + threadIdx.x / 32;
  const int64_t r = index / (2 * kv_rows + q_rows), within = index % (2 * kv_rows + q_rows);
  wait_for_previous_kernel();
  if (r >= a.batch) return;
  const Request request(a, r);
  if (within < 2 * kv_rows)
    return append_row<T, Bits, MostFeatures>(a, request, within % kv_rows / kv_heads, within % kv_heads,
                                             within < kv_rows);

  const int64_t own = within - 2 * kv_rows;
  const WarpRow<T, MostFeatures> row(rotated_query<T>(a, request, own / a.heads, own % a.heads), a.k_features);
  T* to = static_cast<T*>(p.rotated_q) + (r * q_rows + own) * a.k_features;
  row.template write<16>(a.k_features, reinterpret_cast<char*>(to), nullptr);
}

}  // namespace dq
