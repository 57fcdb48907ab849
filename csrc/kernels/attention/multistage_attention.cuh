// Attention for sm_80 and later: a cp.async pipeline of keys and values, feeding mma.sync.
//
// With warps divided over queries it is the prefill kernel. With a single 16-row tile, which a KV head's query heads
// share, it is the decode kernel of every GPU: its warps divide the keys, and so do blocks. In both, warps also divide
// the features of a wide head.
#pragma once

#include "attention/multistage_loaders.cuh"
#include "attention/multistage_queries.cuh"
#include "attention/spare_rows.cuh"
#include "attention/splits.cuh"
#include "attention/warp_attention.cuh"
#include "common/chain.cuh"

namespace dq {

// Finds the block's work and split, which are in shared memory, and waits for the previous kernel.
//
// The first blocks start while that kernel still runs, and guess their work from lengths and tables that it may yet
// change. The guess aims a prefetch. If it proves right it is kept, which saves divisions as slow as a load from
// memory.
template <class Tile>
__device__ void assign_block(const Attention& p, AttentionWork& work, Split& split, RowIntake<Tile>& intake) {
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
    if (intake.is_needed(p)) intake.plan(p, work, split, threadIdx.x);
    if (!guess) break;
    if (work.tokens > 0) prefetch_angles(p, work), prefetch_keys<Tile>(p, work);
  }
}

// One thread of each request tells the merge kernel where the request's partial results are.
__device__ inline void record_parts(const Attention& p, const AttentionWork& work, const Split& split) {
  if (p.parts && split.index == 0 && work.first_head + work.first_token + threadIdx.x == 0)
    p.parts[split.request] = {split.slot, split.count};
}

template <class Tile>
__device__ char* stage_at(char* shared, int slot) {
  return shared + Tile::Queries::kBytes + slot * Tile::kStageBytes;
}

// Starts the copies for the next block of keys. An empty group is committed too, so that the count in flight is
// constant.
template <class Tile>
__device__ void start_stage(KeyLoader<Tile>& loader, char* shared, int slot, bool has_block) {
  if (has_block) loader.load_next(stage_at<Tile>(shared, slot));
  cute::cp_async_fence();
}

// Waits until the oldest stage in flight has arrived, and the stage before it may be overwritten.
template <class Tile>
__device__ void await_stage(bool first) {
  cute::cp_async_wait<Tile::kStages - 2>();
  // A warp that reads only the keys that it loaded waits for the other warps just once, for the queries.
  if (Tile::kWarpsK == Tile::kWarps && !first) __syncwarp();
  else __syncthreads();
}

// The main loop. All stages but one have been started.
template <class Tile>
__device__ void attend_to_all_blocks(const AttentionWork& work, char* shared, KeyLoader<Tile>& loader,
                                     WarpAttention<Tile>& warp) {
  loader.await_lookup();
#pragma unroll 1
  for (int i = 0, slot = 0, previous = Tile::kStages - 1; i < work.blocks; ++i) {
    await_stage<Tile>(i == 0);
    start_stage(loader, shared, previous, i + Tile::kStages - 1 < work.blocks);
    warp.attend(stage_at<Tile>(shared, slot), work.first_block + i);
    previous = slot;
    slot = slot + 1 == Tile::kStages ? 0 : slot + 1;
  }
}

// Stores the block's rows in the output, or as a part for the merge kernel.
template <class Tile>
__device__ void store_result(const Attention& p, const AttentionWork& work, const Split& split, char* shared,
                             WarpAttention<Tile>& warp) {
  const auto to_destination = [&](auto store) {
    if (Tile::kSplits && p.partial_out && (split.count > 1 || p.keep_parts))
      store(Destination<float>{p.partial_out, p.partial_lse, {split.slot, p.max_queries, 0}, split.index == 0});
    else store(final_destination<typename Tile::T>(p, work));
  };
  if constexpr (Tile::kWholeStep) {
    auto* const parts = reinterpret_cast<WarpPart<Tile>*>(shared);
    static_assert(Tile::kWarps * sizeof(*parts) <= Tile::kExchangeAt);
    __syncthreads();
    warp.deposit(parts[threadIdx.x / 32]);
    to_destination([&](const auto& to) { merge_warps(p, work, split, parts, to); });
  } else {
    to_destination([&](const auto& to) { warp.store(to); });
  }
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

  RowIntake<Tile> intake = {};
  if (intake.is_needed(p)) intake.clear(shared);
  assign_block(p, work, split, intake);
  if (work.tokens > 0) {
    KeyLoader<Tile> loader(p, work);
    if (intake.is_needed(p)) intake.take(p, work, split, shared);
    else if (work.blocks > 0) copy_queries<Tile>(p, work, shared);
#pragma unroll 1
    for (int i = 0; i < Tile::kStages - 1; ++i) start_stage(loader, shared, i, i < work.blocks);
    if constexpr (Tile::kSplits) record_parts(p, work, split);
    WarpAttention<Tile> warp(p, work, shared);
    attend_to_all_blocks(work, shared, loader, warp);
    if constexpr (kHasOutput) store_result(p, work, split, shared, warp);
  }
  if constexpr (kHasOutput) clear_spare_rows(p, threadIdx.x / 32, Tile::kWarps);
}

}  // namespace dq
