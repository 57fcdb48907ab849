// Normalizes a strip's output and stores it, straight from registers.
#pragma once

#include "attention/softmax.cuh"

namespace dq {

// Where a tile's rows go: the output itself, or a float32 part of it.
template <class Out>
struct Destination {
  Out* out;
  float* lse;
  ResultRows rows;
  bool with_sink;  // only one of a request's parts counts the sink
};

// Stores one of a lane's two rows. Spread is the number of features in 16 bits of the cache: 1, or 2 for int8 and 4 for
// int4. ldmatrix moves 16 bits as one element, so a lane ends up with 2 * Spread adjacent features, which lie in
// Spread consecutive blocks of its accumulators.
template <int Spread, class Out, int Count>
__device__ void store_row(Out* to, bool real, int features, const float (&values)[Count], int row, float factor) {
  const auto value = [&](int block, int feature) {
    return values[(block + feature % Spread) * 4 + row * 2 + feature / Spread] * factor;
  };
  const int lane = threadIdx.x % 4;
  if constexpr (Spread == 1 && sizeof(Out) == 2) {
    // Neighbouring lanes swap a pair, so that each store fills whole 32-byte sectors. All the swaps come first: the
    // compiler moves none across a store, and would wait for each in turn.
    uint2 fours[Count / 8];
#pragma unroll
    for (int i = 0; i < Count / 8; ++i) {
      const auto pair = [&](int block) { return bit_cast<uint32_t>(narrow<Out>(value(block, 0), value(block, 1))); };
      const uint32_t first = pair(2 * i), second = pair(2 * i + 1);
      const uint32_t received = __shfl_xor_sync(~0u, lane % 2 ? first : second, 1);
      fours[i] = lane % 2 ? uint2{received, second} : uint2{first, received};
    }
    const int feature = lane % 2 * 8 + lane / 2 * 4, remaining = real ? features - feature : 0;
    uint64_t address = __cvta_generic_to_global(to + feature);
    asm volatile("" : "+l"(address));  // keeps the compiler from recomputing the address for each store
#pragma unroll
    for (int i = 0; i < Count / 8; ++i) {
      if (16 * i < remaining) static_cast<uint2*>(__cvta_global_to_generic(address))[4 * i] = fours[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < Count / 4; ++i) {
      const int block = i / Spread * Spread, within = i % Spread * 2, feature = block * 8 + lane * 2 * Spread + within;
      if (!real || feature >= features) continue;
      auto& pair = reinterpret_cast<Pair<Out>&>(to[feature]);
      if constexpr (sizeof(Out) == 2) pair = narrow<Out>(value(block, within), value(block, within + 1));
      else pair = {value(block, within), value(block, within + 1)};
    }
  }
}

// `values` are the features from `first_feature` on, still to be multiplied by `gain`.
template <int Spread, class Out, int Count>
__device__ void store_strip(const Attention& p, const AttentionWork& work, const Destination<Out>& to, int strip,
                            const Softmax& softmax, const float (&values)[Count], int first_feature, float gain) {
  const Row rows[] = {work.row(p, row_of_lane(strip, 0)), work.row(p, row_of_lane(strip, 1))};
  float sinks[] = {-kInfinity, -kInfinity}, factors[2], lses[2];
  if (p.sinks && to.with_sink) sinks[0] = p.sinks[rows[0].head], sinks[1] = p.sinks[rows[1].head];
#pragma unroll
  for (int i = 0; i < 2; ++i) softmax.finish(i, sinks[i], factors[i], lses[i]);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Row& row = rows[i];
    Out* out = to.out + to.rows.in_output(p.heads, row.token, row.head) * p.v_features + first_feature;
    store_row<Spread>(out, row.real, p.v_features - first_feature, values, i, factors[i] * gain);
    if (row.real && first_feature == 0 && threadIdx.x % 4 == 0)
      to.lse[to.rows.in_lse(p.heads, row.token, row.head)] = lses[i];
  }
}

template <class T>
__device__ Destination<T> final_destination(const Attention& p, const AttentionWork& work) {
  return {static_cast<T*>(p.out), p.lse, work.request.result_rows(p), true};
}

}  // namespace dq
