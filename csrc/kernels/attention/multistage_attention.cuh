// Attention for sm_80 and later: a cp.async pipeline of keys and values, feeding mma.sync.
//
// With warps divided over queries it is the prefill kernel. With warps divided over keys or features it is the decode
// kernel of every GPU: a KV head's query heads share one 16-row tile, and the keys are split over blocks too.
#pragma once

#include "attention/cluster_merge.cuh"
#include "attention/multistage_loaders.cuh"
#include "attention/spare_rows.cuh"
#include "attention/splits.cuh"
#include "attention/warp_attention.cuh"
#include "common/chain.cuh"

namespace dq {

// A new key is appended by the one block that will read it. The first or last split appends those that no block reads.
template <class Tile>
__device__ void append_own_rows(const Attention& p, const AttentionWork& work, const Split& split) {
  for (int row = threadIdx.x / 32; row < 2 * p.appended; row += Tile::kWarps) {
    const int64_t key =
        int64_t(work.request.cached) + row / 2 - work.request.first_key - work.first_block * Tile::kKeys;
    if ((key >= 0 || split.index == 0) && (key < work.blocks * Tile::kKeys || split.index + 1 >= split.count))
      append_row<typename Tile::T, Tile::kBits, Tile::kKeyFeatures>(p, work.request, row / 2, work.kv_head,
                                                                    row % 2 == 0);
  }
  __syncthreads();
}

// Finds the block's work and split, which are in shared memory, and waits for the previous kernel.
//
// The first blocks start while that kernel still runs, and guess their work from lengths and tables that it may yet
// change. The guess aims a prefetch. If it proves right it is kept, which saves divisions as slow as a load from
// memory.
template <class Tile>
__device__ void assign_block(const Attention& p, AttentionWork& work, Split& split) {
  const bool guesses = Tile::kSplits && blockIdx.x < p.prefetch_blocks;
#pragma unroll 1
  for (bool guess = guesses;; guess = false) {
    if (!guess) {
      wait_for_previous_kernel();
      admit_next_kernel();
      if (guesses && is_unchanged(p, work)) break;
      if (guesses) __syncthreads();
    }
    if (threadIdx.x < 32) {
      Split own = {};
      const AttentionWork found = find_work<Tile::kSplits>(p, blockIdx.x, Tile::kKeys, own);
      if (threadIdx.x == 0) work = found, split = own;
    }
    __syncthreads();
    if (!guess) break;
    if (work.tokens > 0) prefetch_keys<Tile>(p, work);
  }
}

// One thread of each request tells the merge kernel where the request's partial results are.
__device__ inline void record_parts(const Attention& p, const AttentionWork& work, const Split& split) {
  if (p.parts && split.index == 0 && work.first_head + work.first_token + threadIdx.x == 0)
    p.parts[split.request] = {split.slot, split.count};
}

// Loads the queries, appends the new keys, and starts the copies for all stages but one, by load(block, slot).
template <class Tile, class Load>
__device__ void fill_pipeline(const Attention& p, const AttentionWork& work, const Split& split, char* shared,
                              Load load) {
  const bool rotates = Tile::kWholeStep && p.cos;
  if (work.blocks > 0 && !rotates) load_queries<Tile>(p, work, shared);
  if constexpr (Tile::kWholeStep) {
    if (p.new_k) append_own_rows<Tile>(p, work, split);
  }
#pragma unroll 1
  for (int i = 0; i < Tile::kStages - 1; ++i) load(i, i);
  if constexpr (Tile::kWholeStep) {
    // Rotating waits for its loads, so it comes after the copies have been started.
    if (work.blocks > 0 && rotates) load_rotated_queries<Tile>(p, work, shared);
  }
}

// Waits until the oldest stage in flight has arrived, and the stage before it may be overwritten.
template <class Tile>
__device__ void await_stage(bool first) {
  cute::cp_async_wait<Tile::kStages - 2>();
  WarpAttention<Tile>::publish_stage();
  // A warp that reads only the keys that it loaded waits for the other warps just once, for the queries.
  if (Tile::kWarpsK == Tile::kWarps && !first) __syncwarp();
  else __syncthreads();
}

// The main loop.
template <class Tile>
__device__ void attend_to_all_blocks(const Attention& p, const AttentionWork& work, const Split& split, char* shared,
                                     WarpAttention<Tile>& warp) {
  KeyLoader<Tile> loader(p, work);
  const auto stage = [&](int slot) { return shared + Tile::Queries::kBytes + slot * Tile::kStageBytes; };
  const auto load = [&](int i, int slot) {
    if (i < work.blocks) loader.load_next(stage(slot));
    cute::cp_async_fence();  // also commits an empty group, so that the count of groups in flight is constant
  };
  fill_pipeline<Tile>(p, work, split, shared, load);
  loader.await_lookup();
#pragma unroll 1
  for (int i = 0, slot = 0, previous = Tile::kStages - 1; i < work.blocks; ++i) {
    await_stage<Tile>(i == 0);
    warp.attend(stage(slot), work.first_block + i, [&] { load(i + Tile::kStages - 1, previous); });
    previous = slot;
    slot = slot + 1 == Tile::kStages ? 0 : slot + 1;
  }
}

// Stores the block's rows in the output, or as a part that its cluster or the merge kernel joins with the others.
template <class Tile>
__device__ void store_result(const Attention& p, const AttentionWork& work, const Split& split, char* shared,
                             WarpAttention<Tile>& warp) {
  const bool holds_result = warp.join_warps(), clustered = Tile::kWholeStep && p.clustered;
  auto& own_part = *reinterpret_cast<ClusterPart<Tile>*>(shared);
  if (holds_result && (clustered || (Tile::kSplits && p.partial_out && (split.count > 1 || p.keep_parts)))) {
    const Destination<float> slot = {p.partial_out, p.partial_lse, {split.slot, p.max_queries, 0}, split.index == 0};
    warp.store(clustered ? own_part.destination(p, work, split) : slot);
  } else if (holds_result) {
    warp.store(final_destination<typename Tile::T>(p, work));
  }
  if (clustered) own_part.merge(p, work, split);
}

template <class Tile, int PlannedBytes>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    multistage_attention(const __grid_constant__ Attention p) {
  static_assert(PlannedBytes == Tile::kSharedBytes);
  extern __shared__ __align__(1024) char shared[];

  // Kept in shared memory: the main loop has no registers to spare for what only the end needs.
  struct Assignment {
    AttentionWork work;
    Split split;
  };
  static_assert(sizeof(Assignment) <= Tile::kAssignmentBytes);
  auto& [work, split] = *reinterpret_cast<Assignment*>(shared + Tile::kSharedBytes - Tile::kAssignmentBytes);
  constexpr bool kHasOutput = Tile::kMode != Mode::kProbabilities;

  assign_block<Tile>(p, work, split);
  if (work.tokens > 0) {
    if constexpr (Tile::kSplits) record_parts(p, work, split);
    WarpAttention<Tile> warp(p, work, shared);
    attend_to_all_blocks(p, work, split, shared, warp);
    if constexpr (kHasOutput) store_result(p, work, split, shared, warp);
  }
  if constexpr (kHasOutput) clear_spare_rows(p, threadIdx.x / 32, Tile::kWarps);
}

}  // namespace dq
