// Attention for sm_80 and later: a cp.async pipeline of keys and values, feeding mma.sync.
//
// With warps divided over queries it is the prefill kernel. With warps divided over keys or features it is the decode
// kernel of every GPU: a KV head's query heads share one 16-row tile, and the keys are split over blocks too.
#pragma once

#include "attention/cluster_merge.cuh"
#include "attention/output.cuh"
#include "attention/sm80_loaders.cuh"
#include "attention/sm80_products.cuh"
#include "attention/splits.cuh"
#include "common/chain.cuh"

namespace dq {

template <class Tile>
class WarpAttention {
  using T = typename Tile::T;
  using Products = WarpProducts<Tile>;
  using Scores = typename Products::Scores;
  static constexpr int kOutputs = Products::kValueFeatures / 2;

 public:
  __device__ WarpAttention(const Attention& p, const Work& work, char* shared)
      : p_(p), work_(work), shared_(shared), unmasked_(work.unmasked(p)) {
#pragma unroll
    for (int i = 0; i < Tile::kStrips; ++i) strips_[i].start(p, work, strip(i));
  }

  static __device__ void publish_stage() {}

  template <class Load>
  __device__ void attend(const char* stage, int block, Load load_ahead) {
    load_ahead();
    const int first_key = block * Tile::kKeys + Tile::warp_k() * Tile::kWarpKeys;
    Scores scores = {};
    Products::multiply_keys(shared_, stage, scores);
    if constexpr (Tile::kWarpsF > 1) add_other_features(scores[0]);
    for_each_strip([&](int i) { strips_[i].adjust(p_, scores[i], first_key); });
    if (!unmasked_.contains(first_key, Tile::kWarpKeys)) {
      for_each_strip([&](int i) {
        if constexpr (Tile::kStrips > 1) strips_[i].start(p_, work_, strip(i));  // anew, to spare the loop's registers
        strips_[i].mask(p_, scores[i], first_key);
      });
    }
    if constexpr (Tile::kMode == Mode::kProbabilities) {
      for_each_strip([&](int i) { store_probabilities(i, scores[i], first_key); });
    } else {
      if constexpr (Tile::kHalf) clear_second_rows(scores[0]);
      float corrections[Tile::kStrips][2];
      for_each_strip([&](int i) {
        softmax_[i].update(scores[i], strips_[i].to_log2(p_), corrections[i]);
        if constexpr (Tile::kMode == Mode::kDropout)
          strips_[i].for_each_dropped(p_, scores[i], first_key, [](float& x) { x = 0; });
      });
      for_each_strip([&](int i) { rescale<Tile::kRescalesLazily>(outputs_[i], corrections[i]); });
      Products::multiply_values(scores, stage, outputs_);
    }
  }

  // Joins the warps that took different keys, through the stages' memory. Returns whether this one holds the result.
  __device__ bool join_warps() {
    if constexpr (Tile::kWarpsK == 1) return true;
    struct Handover {
      float4 softmax[32], outputs[kOutputs / 4][32];
    };
    static_assert(Tile::kWarpsK == 1 || sizeof(Handover) * (Tile::kWarps - Tile::kWarpsQ) <= Tile::kExchangeAt);
    Handover* others = reinterpret_cast<Handover*>(shared_) + Tile::warp_q() * (Tile::kWarpsK - 1);
    const int lane = threadIdx.x % 32;
    float (&outputs)[kOutputs] = outputs_[0];
    __syncthreads();
    if (Tile::warp_k() > 0) {
      Handover& own = others[Tile::warp_k() - 1];
      own.softmax[lane] = bit_cast<float4>(softmax_[0]);
#pragma unroll
      for (int i = 0; i < kOutputs; i += 4)
        own.outputs[i / 4][lane] = {outputs[i], outputs[i + 1], outputs[i + 2], outputs[i + 3]};
    }
    __syncthreads();
    if (Tile::warp_k() > 0) return false;
#pragma unroll 1
    for (int warp = 0; warp < Tile::kWarpsK - 1; ++warp) {
      float own[2], other[2];
      softmax_[0].absorb(bit_cast<Softmax>(others[warp].softmax[lane]), own, other);
#pragma unroll
      for (int i = 0; i < kOutputs; i += 4) {
        const float4 four = others[warp].outputs[i / 4][lane];
        const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) outputs[i + j] = fmaf(values[j], other[row_of(j)], outputs[i + j] * own[row_of(j)]);
      }
    }
    __syncwarp();  // the memory may be reused
    return true;
  }

  template <class Out>
  __device__ void store(const Destination<Out>& to) const {
    const float gain = (Tile::kMode == Mode::kDropout ? 1 / (1 - p_.dropout) : 1.f) / Products::kValueGain;
    const int first_feature = Tile::warp_f() * Products::kValueFeatures;
    for_each_strip([&](int i) {
      store_strip<Tile::kSpread>(p_, work_, to, strip(i), softmax_[i], outputs_[i], first_feature, gain);
    });
  }

 private:
  static __device__ int strip(int i) { return Tile::warp_q() * Tile::kStrips + i; }

  template <class Visit>
  static __device__ void for_each_strip(Visit visit) {
#pragma unroll
    for (int i = 0; i < Tile::kStrips; ++i) visit(i);
  }

  // The compiler then drops all that led to them.
  template <int Count>
  static __device__ void clear_second_rows(float (&scores)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) scores[i] = row_of(i) ? 0.f : scores[i];
  }

  // Every warp adds the partial scores in the same order, so all agree on the probabilities.
  template <int Count>
  __device__ void add_other_features(float (&scores)[Count]) const {
    auto* partial =
        reinterpret_cast<float4(*)[Count / 4][32]>(shared_ + Tile::kExchangeAt) + Tile::warp_q() * Tile::kWarpsF;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < Count; i += 4)
      partial[Tile::warp_f()][i / 4][lane] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Count * Tile::kWarpsF; i += 4) {
      const float4 four = partial[i / Count][i % Count / 4][lane];
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[i % Count + j] = i < Count ? values[j] : scores[i % Count + j] + values[j];
    }
  }

  template <int Count>
  __device__ void store_probabilities(int i, float (&scores)[Count], int first_key) const {
    const Request& request = work_.request;
    const Row rows[] = {work_.row(p_, row_of_lane(strip(i), 0)), work_.row(p_, row_of_lane(strip(i), 1))};
    float lse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t at =
          (int64_t(request.q_outer) * p_.heads + rows[r].head) * p_.q_inner + request.first_query + rows[r].token;
      lse[r] = rows[r].real ? origin(p_.lse[at]) : 0.f;
    }
#pragma unroll
    for (int j = 0; j < Count; ++j) scores[j] = exp2_approx((scores[j] - lse[row_of(j)]) * kLog2e);
    strips_[i].for_each_dropped(p_, scores, first_key, [](float& x) { x = -x; });
#pragma unroll
    for (int j = 0; j < Count; j += 2) {
      const Row& row = rows[row_of(j)];
      const int key = first_key + first_key_of_lane() + key_of(j);
      if (!row.real || row.token >= p_.probability_rows || key >= p_.probability_columns) continue;
      const int64_t line = (int64_t(request.index) * p_.heads + row.head) * p_.probability_rows + row.token;
      static_cast<Pair<T>*>(p_.probabilities)[(line * p_.probability_columns + key) / 2] =
          narrow<T>(scores[j], scores[j + 1]);
    }
  }

  const Attention& p_;
  const Work& work_;
  char* const shared_;
  const Work::Unmasked unmasked_;
  StripScores<Tile::kMode> strips_[Tile::kStrips];
  Softmax softmax_[Tile::kStrips];
  typename Products::Outputs outputs_ = {};
};

// A new row is written by the one block that will read it. Those that nobody reads fall to the first or the last.
template <class Tile>
__device__ void append_own_rows(const Attention& p, const Work& work, const Split& split) {
  for (int row = threadIdx.x / 32; row < 2 * p.appended; row += Tile::kWarps) {
    const int64_t key =
        int64_t(work.request.cached) + row / 2 - work.request.first_key - work.first_block * Tile::kKeys;
    if ((key >= 0 || split.index == 0) && (key < work.blocks * Tile::kKeys || split.index + 1 >= split.count))
      append_row<typename Tile::T, Tile::kBits, Tile::kKeyFeatures>(p, work.request, row / 2, work.kv_head,
                                                                    row % 2 == 0);
  }
  __syncthreads();
}

template <class Tile>
__device__ void attend_to_all_blocks(const Attention& p, const Work& work, const Split& split, char* shared,
                                     WarpAttention<Tile>& warp) {
  KeyLoader<Tile> loader(p, work);
  const auto stage = [&](int slot) { return shared + Tile::Queries::kBytes + slot * Tile::kStageBytes; };
  const auto load = [&](int i, int slot) {
    if (i < work.blocks) loader.load_next(stage(slot));
    cute::cp_async_fence();  // also when empty, so that the count of groups in flight is constant
  };
  const bool rotates = Tile::kWholeStep && p.cos;
  if (work.blocks > 0 && !rotates) load_queries<Tile>(p, work, shared);
  if constexpr (Tile::kWholeStep) {
    if (p.new_k) append_own_rows<Tile>(p, work, split);
  }
#pragma unroll 1
  for (int i = 0; i < Tile::kStages - 1; ++i) load(i, i);
  if constexpr (Tile::kWholeStep) {
    if (work.blocks > 0 && rotates) load_rotated_queries<Tile>(p, work, shared);
  }
#pragma unroll 1
  for (int i = 0, slot = 0, previous = Tile::kStages - 1; i < work.blocks; ++i) {
    cute::cp_async_wait<Tile::kStages - 2>();
    warp.publish_stage();
    // A warp that reads only the keys it loaded waits for the others just once, for the queries.
    if (Tile::kWarpsK == Tile::kWarps && i > 0) __syncwarp();
    else __syncthreads();
    warp.attend(stage(slot), work.first_block + i, [&] { load(i + Tile::kStages - 1, previous); });
    previous = slot;
    slot = slot + 1 == Tile::kStages ? 0 : slot + 1;
  }
}

// The block's tile and its part of the keys. The tile may have no tokens.
template <class Tile>
__device__ Work find_work(const Attention& p, Split& split) {
  if (!Tile::kSplits || !(p.partial_out || p.clustered)) return locate(p, blockIdx.x, Tile::kKeys);
  const unsigned head_groups = p.heads / p.pack, tiles = head_groups * p.token_tiles;
  const unsigned cluster = p.clustered ? p.most_splits : 1, slot = blockIdx.x / cluster / tiles;
  const unsigned tile = blockIdx.x / cluster - slot * tiles;
  if (p.clustered) split = {int(slot), int(blockIdx.x % cluster), p.most_splits};
  else split = p.split_target ? balanced_split(p, slot, Tile::kKeys) : fixed_split(p, slot);
  if (split.request < 0) return {};
  Work work(p, split.request, tile % head_groups, tile / head_groups, Tile::kKeys);
  narrow_to(split, work);
  return work;
}

// Whether find_work would find the same again. It says no wherever more than the block's own request matters.
__device__ inline bool is_unchanged(const Attention& p, const Work& work) {
  return !(p.split_target || p.split_counts || p.q_offsets) && Request(p, work.request.index) == work.request;
}

template <class Tile, int PlannedBytes>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident) sm80_attention(const __grid_constant__ Attention p) {
  static_assert(PlannedBytes == Tile::kSharedBytes);
  extern __shared__ __align__(1024) char shared[];

  // Kept in shared memory: the main loop has no registers to spare for what only the end needs.
  struct Assignment {
    Work work;
    Split split;
  };
  static_assert(sizeof(Assignment) <= Tile::kAssignmentBytes);
  auto& [work, split] = *reinterpret_cast<Assignment*>(shared + Tile::kSharedBytes - Tile::kAssignmentBytes);

  // A guess reads lengths and tables that the kernel before may still change. It aims a prefetch, and if it proves
  // right it also saves the divisions, which take as long as a load from memory.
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
      const Work found = find_work<Tile>(p, own);
      if (threadIdx.x == 0) work = found, split = own;
    }
    __syncthreads();
    if (!guess) break;
    if (work.tokens > 0) prefetch_keys<Tile>(p, work);
  }
  if (work.tokens <= 0) return;
  if (Tile::kSplits && p.parts && split.index == 0 && work.first_head + work.first_token + threadIdx.x == 0)
    p.parts[split.request] = {split.slot, split.count};

  WarpAttention<Tile> warp(p, work, shared);
  attend_to_all_blocks(p, work, split, shared, warp);
  if constexpr (Tile::kMode == Mode::kProbabilities) return;
  const bool holds_result = warp.join_warps(), clustered = Tile::kWholeStep && p.clustered;
  auto& own_part = *reinterpret_cast<ClusterPart<Tile>*>(shared);
  if (holds_result && (clustered || (Tile::kSplits && p.partial_out && (split.count > 1 || p.keep_parts)))) {
    warp.store(clustered ? own_part.destination(p, work, split)
                         : Destination<float>{p.partial_out, p.partial_lse, split.slot, 0, split.index == 0});
  } else if (holds_result) {
    warp.store(final_destination<typename Tile::T>(p, work));
  }
  if (clustered) own_part.merge(p, work, split);
}

}  // namespace dq
