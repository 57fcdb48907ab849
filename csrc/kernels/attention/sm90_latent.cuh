// Latent attention (MLA) with many heads on Hopper: 64 heads share each key, so arithmetic is the limit, not memory.
//
// One warpgroup, the scorer, multiplies Q K^T and computes the softmax. Two mixers each multiply P V for half of the
// values' features, and load the keys. The mixers run a block behind, so the tensor cores work during the softmax:
//
//   scorer   | Q K^T of block 1 | softmax 1      | Q K^T of block 2 | softmax 2      |
//   mixers   | start to load 3  | P V of block 0 | start to load 4  | P V of block 1 |
//
// Two stages of keys are thus in use, and two on their way. They fit because the scorer keeps the queries in registers,
// and because a block's probabilities replace the last atom of its keys, which is no part of the values.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/multistage_attention.cuh"
#include "attention/sm90_products.cuh"

namespace dq {

template <class Element, int KeyFeatures, int ValueFeatures, Mode How, int BlockKeys, int Stages>
struct LatentTile {
  using T = Element;
  static constexpr Mode kMode = How;
  static constexpr int kRows = 64, kKeys = BlockKeys, kStages = Stages;
  static constexpr int kMixerThreads = 256, kThreads = kMixerThreads + 128;
  static constexpr int kScorerRegisters = 184, kMixerRegisters = 160;
  static constexpr int kWarpKeys = 8, kLoadingWarps = kKeys / kWarpKeys;
  using Queries = TmaTile<kRows, KeyFeatures>;
  using Held = TmaTile<kRows, ValueFeatures>;  // the scorer has no registers for the queries' last atom
  using Keys = TmaTile<kKeys, KeyFeatures>;
  using HalfValues = TmaTile<kKeys, ValueFeatures / 2>;
  static_assert(KeyFeatures == ValueFeatures + kAtomFeatures);

  // Named barriers. Each stage has its own kScored.
  enum Meeting { kScorerWarps, kMixerWarps, kQueriesHeld, kScored };

  union Stage {
    Keys keys;
    struct {
      HalfValues halves[2];
      SharedProbabilities<kKeys> probabilities;
    } scored;
  };

  // The queries reach the scorer's registers through the last stages, so only this many can be loaded at once.
  static constexpr int kFreeStages = (kStages * sizeof(Stage) - sizeof(Held)) / sizeof(Stage);

  struct Shared {
    Stage stages[kStages];
    union {
      TmaTile<kRows, kAtomFeatures> last_of_queries;
      float4 softmax[128];  // the scorer's, once it has finished
    };
    float2 corrections[kStages][32];
    uint64_t full[kStages];
    AttentionWork work;
    Split split;

    __device__ Held& held() { return reinterpret_cast<Held*>(&last_of_queries)[-1]; }
    __device__ Queries& queries() { return reinterpret_cast<Queries&>(held()); }
  };
};

// Eight lanes copy a row, an atom at a time. Only the last atom can have padding.
template <class Rows>
__device__ void copy_latent_row(const Attention& p, Rows& rows, int row, const char* from, bool present) {
  const int vector = threadIdx.x % 8;
  from += vector * 16;
#pragma unroll
  for (int atom = 0; atom < Rows::kAtoms; ++atom) {
    const bool real = atom < Rows::kAtoms - 1 || atom * kAtomFeatures + vector * 8 < p.k_features;
    copy_or_zero(rows.atoms[atom] + swizzled_offset(row, vector), from + atom * kRowBytes, present && real);
  }
}

template <class Tile>
class LatentScorer {
  using T = typename Tile::T;
  using Keys = typename Tile::Keys;
  using Held = HeldQueries<typename Tile::Held>;
  using Probabilities = uint32_t[Tile::kKeys / 16][4];
  using NamedBarrier = cutlass::arch::NamedBarrier;

 public:
  __device__ LatentScorer(const Attention& p, typename Tile::Shared& shared) : p_(p), shared_(shared) {}

  __device__ void run() {
    const AttentionWork& work = shared_.work;
    if (work.blocks == 0) return;
    load_queries(work);
    StripScores<Tile::kMode> strip;
    strip.start(p_, work, threadIdx.x / 32 % 4);
    const AttentionWork::Unmasked unmasked = work.unmasked(p_);
    const Held held = hold_queries();
    const bool has_slopes = Tile::kMode == Mode::kGeneral && p_.slopes;

    Softmax softmax;
    RingCursor cursor;
    int previous = -1;
#pragma unroll 1
    for (int key = work.first_block * Tile::kKeys, end = key + work.blocks * Tile::kKeys; key < end;
         key += Tile::kKeys) {
      float scores[Tile::kKeys / 2], corrections[2] = {1, 1};
      Probabilities probabilities;
      start_scores(held, cursor, scores);
      hand_over(previous);  // only now, so that its P V queues behind this Q K^T and not before it
      cute::warpgroup_wait<0>();
      pin(scores);
      strip.adjust(p_, scores, key);
      if (!unmasked.contains(key, Tile::kKeys)) strip.mask(p_, scores, key);
      // Where the maxima are sure to rise, finding them is cheaper than doing the block twice.
      if (previous < 0 || has_slopes) softmax.raise(scores, strip.to_log2(p_), corrections);
      softmax.update_lazily<T>(scores, strip.to_log2(p_), probabilities, corrections);
      deposit(cursor.slot, probabilities, corrections);
      previous = cursor.slot;
      cursor.advance(Tile::kStages);
    }
    shared_.softmax[threadIdx.x % 128] = bit_cast<float4>(softmax);
    hand_over(previous);
  }

 private:
  __device__ void load_queries(const AttentionWork& work) {
#pragma unroll 1
    for (int index = threadIdx.x % 128 / 8; index < Tile::kRows; index += 16) {
      const Row row = work.row(p_, index);
      const char* from = p_.q + p_.q_strides.of(work.request.q_outer, work.request.first_query + row.token, row.head);
      copy_latent_row(p_, shared_.queries(), index, from, row.real);
    }
    cute::cp_async_fence();
  }

  __device__ Held hold_queries() {
    cute::cp_async_wait<0>();
    cutlass::arch::fence_view_async_shared();
    NamedBarrier::sync(128, Tile::kScorerWarps);
    const Held held(shared_.held(), 0);
    NamedBarrier::arrive(Tile::kThreads, Tile::kQueriesHeld);
    return held;
  }

  __device__ void start_scores(const Held& held, const RingCursor& cursor, float (&scores)[Tile::kKeys / 2]) {
    using Atoms = AttentionAtoms<T, Tile::kKeys>;
    constexpr int kHeldSteps = Tile::Held::kFeatures / 16;
    const uint64_t keys = swizzled_descriptor(&shared_.stages[cursor.slot]);
    const uint64_t last = swizzled_descriptor(&shared_.last_of_queries);
    Barrier::wait(shared_.full + cursor.slot, cursor.phase);
    // cp.async writes through the generic proxy and wgmma reads through the asynchronous one, so a fence lies between.
    cutlass::arch::fence_view_async_shared();
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Keys::kFeatures / 16; ++step) {
      const uint64_t k = keys + descriptor_step<Keys>(step);
      if (step < kHeldSteps) held.template multiply<Atoms>(step, k, scores);
      else issue<typename Atoms::Keys>(scores, true, last + descriptor_step<Keys>(step - kHeldSteps), k);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ void deposit(int slot, const Probabilities& probabilities, const float (&corrections)[2]) {
    shared_.corrections[slot][threadIdx.x % 128 / 4] = {corrections[0], corrections[1]};
    NamedBarrier::sync(128, Tile::kScorerWarps);  // every warp has read the keys that are overwritten
    shared_.stages[slot].scored.probabilities.write(probabilities);
  }

  // Does nothing for a negative slot. A branch would make ptxas serialize the wgmmas around it.
  static __device__ void hand_over(int slot) {
    asm volatile("{.reg .pred p; setp.ge.s32 p, %0, 0; @p bar.arrive %1, %2;}" ::"r"(slot),
                 "r"(NamedBarrier::ReservedNamedBarrierCount + Tile::kScored + slot), "n"(Tile::kThreads)
                 : "memory");
  }

  const Attention& p_;
  typename Tile::Shared& shared_;
};

template <class Tile>
class LatentMixer {
  using T = typename Tile::T;
  using NamedBarrier = cutlass::arch::NamedBarrier;
  static constexpr int kFeatures = Tile::HalfValues::kFeatures, kWarpKeys = Tile::kWarpKeys;

 public:
  __device__ LatentMixer(const Attention& p, typename Tile::Shared& shared, int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  __device__ void run() {
    const int blocks = __shfl_sync(~0u, shared_.work.blocks, 0);
    ahead_ = look_up(0);
#pragma unroll 1
    for (int block = 0; block < Tile::kStages && blocks > 0; ++block) {
      if (block == Tile::kFreeStages) NamedBarrier::sync(Tile::kThreads, Tile::kQueriesHeld);
      if (block < blocks) load(block, block);
    }

    float outputs[kFeatures / 2] = {};
#pragma unroll 1
    for (int block = 0, slot = 0; block < blocks; ++block, slot = slot + 1 == Tile::kStages ? 0 : slot + 1) {
      NamedBarrier::sync(Tile::kThreads, Tile::kScored + slot);
      const float2 corrections = shared_.corrections[slot][threadIdx.x % 128 / 4];
      rescale<true>(outputs, {corrections.x, corrections.y});
      const auto& scored = shared_.stages[slot].scored;
      start_values<T>(scored.probabilities, scored.halves[warp_ / 4], outputs);
      cute::warpgroup_wait<0>();
      pin(outputs);
      if (block + Tile::kStages < blocks) {
        NamedBarrier::sync(Tile::kMixerThreads, Tile::kMixerWarps);
        load(block + Tile::kStages, slot);
      }
    }
    store(blocks > 0 ? bit_cast<Softmax>(shared_.softmax[threadIdx.x % 128]) : Softmax{}, outputs);
  }

 private:
  // A lane looks up one of its warp's keys a block ahead, so that the table's latency is hidden.
  __device__ Place look_up(int block) const {
    const AttentionWork& work = shared_.work;
    const int row = warp_ * kWarpKeys + threadIdx.x % kWarpKeys;
    return work.request.place_of_key(p_, (work.first_block + block) * Tile::kKeys + row);
  }

  __device__ void load(int block, int slot) {
    if (warp_ >= Tile::kLoadingWarps) return;
    const uint32_t present = __ballot_sync(~0u, ahead_.present(p_));
    const int64_t offset = p_.k_strides.of(ahead_.outer, ahead_.inner, shared_.work.kv_head);
    ahead_ = look_up(block + 1);
#pragma unroll
    for (int pass = 0; pass < kWarpKeys; pass += 4) {
      const int row = pass + threadIdx.x % 32 / 8;
      copy_latent_row(p_, shared_.stages[slot].keys, warp_ * kWarpKeys + row, p_.k + __shfl_sync(~0u, offset, row),
                      present >> row & 1);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(shared_.full + slot);
  }

  __device__ void store(const Softmax& softmax, const float (&outputs)[kFeatures / 2]) const {
    const AttentionWork& work = shared_.work;
    const Split& split = shared_.split;
    const auto store_in = [&](const auto& to) {
      store_strip<1>(p_, work, to, warp_ % 4, softmax, outputs, warp_ / 4 * kFeatures, 1.f);
    };
    if (p_.partial_out && (split.count > 1 || p_.keep_parts))
      store_in(Destination<float>{p_.partial_out, p_.partial_lse, {split.slot, p_.max_queries, 0}, split.index == 0});
    else store_in(final_destination<T>(p_, work));
  }

  const Attention& p_;
  typename Tile::Shared& shared_;
  const int warp_;
  Place ahead_;
};

template <class Tile, int PlannedBytes>
__global__ void __launch_bounds__(Tile::kThreads, 1) sm90_latent(const __grid_constant__ Attention p) {
  static_assert(PlannedBytes == sizeof(typename Tile::Shared));
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(memory);
  const int warp = warp_index();
  if (threadIdx.x < Tile::kStages) Barrier::init(shared.full + threadIdx.x, 32 * Tile::kLoadingWarps);
  wait_for_previous_kernel();
  admit_next_kernel();
  if (warp == 0) {
    Split split = {};
    const AttentionWork work = find_work<true>(p, blockIdx.x, Tile::kKeys, split);
    if (threadIdx.x == 0) shared.work = work, shared.split = split;
    if (work.tokens > 0) record_parts(p, work, split);
  }
  clear_spare_rows(p, warp, Tile::kThreads / 32);
  __syncthreads();
  if (shared.work.tokens <= 0) return;

  if (warp < Tile::kMixerThreads / 32) {
    cutlass::arch::warpgroup_reg_dealloc<Tile::kMixerRegisters>();
    LatentMixer<Tile>(p, shared, warp).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Tile::kScorerRegisters>();
    LatentScorer<Tile>(p, shared).run();
  }
}

}  // namespace dq
