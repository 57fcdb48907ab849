// Brings a block's queries to shared memory. In a decode step the new keys and values are appended on the same way.
#pragma once

#include "attention/multistage_tile.cuh"
#include "attention/new_rows.cuh"
#include "attention/splits.cuh"
#include "common/chain.cuh"
#include "common/sm80.cuh"

namespace dq {

// Queries that need no arithmetic on their way.
template <class Tile>
  requires(!Tile::kQuantized)
__device__ void copy_queries(const Attention& p, const AttentionWork& work, char* tile) {
  constexpr int kVectors = Tile::kKeyFeatures / 8;
  for (int i = threadIdx.x; i < Tile::kRows * kVectors; i += Tile::kThreads) {
    const int index = i / kVectors, vector = i % kVectors;
    const Row row = work.row(p, index);
    const char* from = NewRow{NewRow::kQuery, row.token, row.head}.address(p, work.request) + vector * 16;
    copy_or_zero(tile + Tile::Queries::offset(index, vector), from, row.real && vector * 8 < p.k_features);
  }
}

// Unpacked keys come with their features shuffled within each 16 bytes of codes (see store_row), so a query's piece is
// dealt out over the same vectors.
template <class Tile, class T>
__device__ void store_query_piece(char* tile, int index, int vector, const Piece<T>& piece) {
  constexpr int kSpread = Tile::kSpread, kRun = 8 / kSpread;
  struct alignas(2 * kRun) Run {
    uint16_t features[kRun];
  };
  struct Whole {
    uint16_t features[8];
  };
  const Whole whole = bit_cast<Whole>(piece);
#pragma unroll
  for (int i = 0; i < kSpread; ++i) {
    Run run;
#pragma unroll
    for (int j = 0; j < kRun; ++j) run.features[j] = whole.features[j * kSpread + i];
    reinterpret_cast<Run*>(tile + Tile::Queries::offset(index, vector / kSpread * kSpread + i))[vector % kSpread] = run;
  }
}

// A whole tile of queries for a quantized cache. All of a thread's loads come first, so that it waits for them once.
template <class Tile>
  requires(Tile::kQuantized)
__device__ void copy_queries(const Attention& p, const AttentionWork& work, char* tile) {
  using T = typename Tile::T;
  constexpr int kVectors = Tile::kKeyFeatures / 8, kPieces = Tile::kRows * kVectors;
  Piece<T> pieces[ceil_div(kPieces, Tile::kThreads)];
#pragma unroll
  for (int first = 0; first < kPieces; first += Tile::kThreads) {
    const unsigned i = first + threadIdx.x;
    const Row row = work.row(p, i / kVectors);
    const char* from = NewRow{NewRow::kQuery, row.token, row.head}.address(p, work.request) + i % kVectors * 16;
    pieces[first / Tile::kThreads] = Piece<T>::load(reinterpret_cast<const T*>(from), row.real);
  }
#pragma unroll
  for (int first = 0; first < kPieces; first += Tile::kThreads) {
    const unsigned i = first + threadIdx.x;
    float x[8];
    as_in_cache(p, pieces[first / Tile::kThreads], x);
    if (i < kPieces) store_query_piece<Tile>(tile, i / kVectors, i % kVectors, Piece<T>::rounded(x));
  }
}

__device__ inline void prefetch_angles(const Attention& p, const AttentionWork& work) {
  if (!p.cos || threadIdx.x >= 2) return;
  const auto* table = static_cast<const uint16_t*>(threadIdx.x ? p.sin : p.cos);
  prefetch_to_l2(table + angles_at(p, work.request.cached), 2 * p.rotary_pairs);
}

// Takes the rows that need arithmetic through registers. Each thread has a piece of some row, so a decode step usually
// needs one pass, and waits for memory once. That pass is planned ahead, under the previous kernel if it still runs.
template <class Tile>
class RowIntake {
  using T = typename Tile::T;
  static constexpr int kRowThreads = row_threads(Tile::kBits, Tile::V::kKeyFeatures);
  static constexpr int kHeadVectors = Tile::V::kKeyFeatures / 8, kTokenRows = 2 * Tile::kKvHeads;

 public:
  static __device__ bool is_needed(const Attention& p) {
    return Tile::kHalf || (Tile::kWholeStep && (p.new_k || p.cos));
  }

  // Unused rows are never written, nor is a row's half for another KV head.
  static __device__ void clear(char* queries) {
#pragma unroll
    for (int i = 0; i < Tile::Queries::kBytes / 16; i += Tile::kThreads) {
      if (i + threadIdx.x < Tile::Queries::kBytes / 16) reinterpret_cast<uint4*>(queries)[i + threadIdx.x] = {};
    }
  }

  __device__ void plan(const Attention& p, const AttentionWork& work, const Split& split, unsigned thread) {
    const int index = thread / kRowThreads;
    const unsigned later = index - work.tokens * p.pack;
    const Row query = work.row(p, index);
    row_ = {query.real ? NewRow::kQuery : NewRow::kNone, query.token, query.head};
    if (!query.real && later < new_rows(p) && appends_token(work, split, later / kTokenRows))
      row_ = {later % 2 ? NewRow::kValue : NewRow::kKey, int(later / kTokenRows),
              work.kv_head + int(later % kTokenRows / 2)};
    source_ = PieceSource(p, work.request, row_, thread % kRowThreads * 8);
  }

  __device__ void take(const Attention& p, const AttentionWork& work, const Split& split, char* queries) {
    const unsigned pieces = (work.tokens * p.pack + new_rows(p)) * kRowThreads;
#pragma unroll 1
    for (unsigned thread = threadIdx.x;; plan(p, work, split, thread)) {
      take_piece(p, work, queries, thread / kRowThreads, thread % kRowThreads);
      if ((thread += Tile::kThreads) / 32 * 32 >= pieces) break;
    }
    if (new_rows(p)) __syncthreads();  // they will be loaded from the cache, by any warp
  }

 private:
  static __device__ int new_rows(const Attention& p) {
    return Tile::kWholeStep && p.new_k ? kTokenRows * p.appended : 0;
  }

  // A new key is appended by the one block that will read it. The first or last split appends those that none reads.
  static __device__ bool appends_token(const AttentionWork& work, const Split& split, int token) {
    const int64_t key = int64_t(work.request.cached) + token - work.request.first_key - work.first_block * Tile::kKeys;
    return (key >= 0 || split.index == 0) && (key < work.blocks * Tile::kKeys || split.index + 1 >= split.count);
  }

  __device__ void take_piece(const Attention& p, const AttentionWork& work, char* queries, int index,
                             int vector) const {
    const LoadedPiece<T> loaded(p, source_);
    const bool appends = Tile::kWholeStep && __any_sync(~0u, row_.is_key_or_value());
    const Place place = appends ? row_.place(p, work.request) : Place{};
    Piece<T> piece = loaded.embedded(p);
    if (appends) append_piece<Tile::kBits, kRowThreads>(p, row_, place, 8 * vector, piece);
    if constexpr (Tile::kQuantized) {
      float x[8];
      as_in_cache(p, piece, x);
      piece = Piece<T>::rounded(x);
    }
    if (row_.kind == NewRow::kQuery && vector < kHeadVectors)
      store_query_piece<Tile>(queries, index, Tile::own_kv_head(p, work, row_.head) * kHeadVectors + vector, piece);
  }

  NewRow row_;
  PieceSource source_;
};

}  // namespace dq
