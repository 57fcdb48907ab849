// What an attention launch is told, and how a request's queries and keys are found. dqgemm/attention/call.py has the
// rules. Every index that comes from device memory is clamped here, so that bad ones cannot reach outside a tensor.
#pragma once

#include "common/numeric.cuh"

namespace dq {

constexpr float kLog2e = 1.44269504089f, kLn2 = 0.69314718056f;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
constexpr int kPageRows = 16;   // the Hopper kernel copies paged keys in runs of this many
constexpr int kInt4Group = 32;  // features of an int4 cache that share a scale

// In bytes, of a tensor [outer, inner, heads, features].
struct Strides {
  int64_t outer, inner, head;

  __device__ int64_t of(unsigned outer_index, unsigned inner_index, unsigned head_index) const {
    return outer_index * outer + inner_index * inner + head_index * head;
  }
};

// Divides numbers below 2^31 by a multiplication, which takes a tenth of a division's instructions.
struct Divisor {
  unsigned multiplier, shift;

  __device__ unsigned divide(unsigned number) const { return uint64_t(number) * multiplier >> shift; }
};

// The slots that hold the partial results of a request whose keys were split.
struct alignas(8) Parts {
  int first, count;
};

// The attention kernels' arguments. A pointer is null if the call has no use for it.
struct Attention {
  char *q, *k, *v, *k_scales, *v_scales;
  void* out;
  float* lse;
  const int *q_offsets, *lengths, *k_offsets, *table, *slots, *left_pad;
  const float *slopes, *sinks;
  const uint2* seed;
  void* probabilities;
  const int* split_counts;
  float *partial_out, *partial_lse;
  Parts* parts;
  unsigned* counter;          // the persistent kernel's next tile, less the number of blocks
  const char *new_k, *new_v;  // keys and values that this launch appends
  const void *cos, *sin;      // the angles by which it rotates those keys and the queries

  Strides q_strides, k_strides, v_strides, k_scale_strides, v_scale_strides, new_k_strides, new_v_strides;
  int64_t table_stride, slope_stride;
  Divisor by_inner, by_pack;
  int batch, heads, group, k_features, v_features;  // `group` query heads share a KV head
  int q_inner, outer, inner;  // q is [requests or 1, q_inner, ...], and the store [outer, inner, ...]
  int capacity;               // positions that the table, or else the store, can hold
  int max_keys, appended, packed_keys;
  int left, right;  // the window's reach on each side, huge where it has no limit
  float scale, softcap, dropout;
  int probability_rows, probability_columns;
  int rotary_positions, rotary_pairs, interleaved, queries_advance;
  int rotated;  // the codes are those of keys and values times a Hadamard matrix

  int pack, tile_tokens;  // a tile's rows are `pack` heads of each of `tile_tokens` queries
  int token_tiles;        // tiles along the queries: of one request, or with packed_tiles of all
  int mixed;              // the last `mixed` head groups, counted over the requests, interleave their tiles; at least 1
  int tiles;
  int most_splits;                     // parts into which a request's keys may be divided
  int split_target;                    // parts that all requests share out by length, or 0 if their counts are fixed
  int keep_parts;                      // the parts are the result, and are not merged
  int clustered;                       // a tile's most_splits blocks are a cluster, and merge their parts themselves
  int prefetch_blocks, prefetch_keys;  // the blocks that prefetch under the previous kernel, and the keys of each
  int packed_tiles;                    // tiles are counted over all packed queries, not for each request
  int max_queries;                     // of one request, and so the rows of a partial result
};

__device__ inline int clamp(int64_t value, int low, int high) { return max(int64_t(low), min(value, int64_t(high))); }

// Where a key's row lies in the store. One that is not `present` reads as zeros.
struct Place {
  int outer, inner;

  __device__ bool present(const Attention& p) const { return unsigned(outer) < unsigned(p.outer); }
};

// A request's rows among `total` packed queries.
struct PackedRows {
  int first, count;

  __device__ PackedRows(const int* offsets, int total, int request)
      : first(clamp(offsets[request], 0, total)), count(clamp(offsets[request + 1], first, total) - first) {}
};

// Where a request's rows lie in an output [outer, inner, heads, features] and its log-sum-exp [outer, heads, inner].
struct ResultRows {
  int outer, inner, first;  // `outer` and `first` are indices, and `inner` is a size

  __device__ int64_t in_output(int heads, int token, int head) const {
    return (int64_t(outer) * inner + (first + token)) * heads + head;
  }

  __device__ int64_t in_lse(int heads, int token, int head) const {
    return (int64_t(outer) * heads + head) * inner + (first + token);
  }
};

// One request's queries, and the keys that any of them can see.
struct Request {
  int index;
  int q_outer, first_query, queries;
  int outer, first_key, keys;
  int cached;  // the cache's length before appending

  Request() = default;
  bool operator==(const Request&) const = default;

  __device__ Request(const Attention& p, int r) : index(r), q_outer(r), first_query(0), queries(p.q_inner) {
    if (p.q_offsets) {
      const PackedRows rows(p.q_offsets, p.q_inner, r);
      q_outer = 0;
      first_query = rows.first;
      // A packed decode step has room for only one query of each request in its partial results.
      queries = p.packed_tiles ? rows.count : min(rows.count, 1);
    }
    const int offset = p.k_offsets ? p.k_offsets[r] : 0;
    cached = p.lengths ? p.lengths[r] : 0;
    const int64_t length = p.lengths     ? int64_t(cached) + p.appended
                           : p.k_offsets ? int64_t(p.k_offsets[r + 1]) - offset
                                         : p.max_keys;
    const int base = p.packed_keys ? clamp(offset, 0, p.capacity) : 0, end = clamp(length, 0, p.capacity - base);
    const int first = p.left_pad ? clamp(p.left_pad[r], 0, end) : 0;
    outer = p.slots ? p.slots[r] : p.packed_keys ? 0 : r;
    first_key = base + first;
    keys = end - first;
    // Keys before the first query's window are not even loaded: their pages may have been freed, and hold NaN. Paged
    // keys are skipped in whole runs of kPageRows. Dropout numbers the keys from the request's first, so it skips none.
    const int unseen = p.probabilities || p.seed ? 0 : max(keys - queries, p.left) - p.left;
    const int skipped = p.table && unsigned(p.inner) % kPageRows == 0
                            ? max((first + unseen) / kPageRows * kPageRows - first, 0)
                            : unseen;
    first_key += skipped;
    keys -= skipped;
  }

  __device__ ResultRows result_rows(const Attention& p) const { return {q_outer, p.q_inner, first_query}; }

  // `position` counts from the start of the slot or table, and is below the capacity.
  __device__ Place place_at(const Attention& p, unsigned position) const {
    if (!p.table) return {outer, int(position)};
    const unsigned page = p.by_inner.divide(position);
    return {p.table[index * p.table_stride + page], int(position - page * p.inner)};
  }

  __device__ Place place_of_key(const Attention& p, int key) const {
    return key < keys ? place_at(p, first_key + key) : Place{-1, 0};
  }
};

}  // namespace dq
