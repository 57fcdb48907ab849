// Attention on Hopper: persistent blocks, a TMA producer, and wgmma consumers of 64 queries each.
//
// The exponentials take as long as a good part of the multiplications, so they overlap them in two ways, both from
// FlashAttention-3. A warpgroup starts the next block's Q K^T and the previous block's P V together, and begins the
// softmax while P V runs. And the warpgroups take turns to start, so that one multiplies while another exponentiates.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attention/output.cuh"
#include "attention/sm90_products.cuh"
#include "attention/spare_rows.cuh"
#include "common/chain.cuh"

namespace dq {

template <class Element, int KeyFeatures, int ValueFeatures, bool Paged, Mode How, int Groups, int BlockKeys,
          int Stages>
struct HopperTile {
  using T = Element;
  static constexpr bool kPaged = Paged;
  static constexpr bool kHoldsQueries = Groups == 2 && KeyFeatures <= 128;  // only these tiles have the registers
  static constexpr bool kRescalesLazily = ValueFeatures > 64;
  // Under ALiBi the maxima can rise with every block, and under a soft cap most head sizes are slower lazily.
  static constexpr bool kRaisesLazily = How == Mode::kPlain;
  static constexpr Mode kMode = How;
  static constexpr int kGroups = Groups, kKeys = BlockKeys, kStages = Stages, kThreads = 128 * (Groups + 1);
  static constexpr int kProducerRegisters = Groups == 2 ? 40 : 32, kConsumerRegisters = Groups == 2 ? 232 : 160;
  using Queries = TmaTile<64 * Groups, KeyFeatures>;
  using Keys = TmaTile<BlockKeys, KeyFeatures>;
  using Values = TmaTile<BlockKeys, ValueFeatures>;

  template <int Count>
  struct Barriers {
    uint64_t full[Count], empty[Count];

    __device__ void init() {
#pragma unroll
      for (int i = 0; i < Count; ++i) Barrier::init(full + i, 1), Barrier::init(empty + i, 4 * Groups);
    }
  };

  struct Shared {
    Queries queries;
    Keys keys[Stages];
    Values values[Stages];
    Barriers<1> query_ring;
    Barriers<Stages> key_ring, value_ring;
    AttentionWork work[2];  // the producer sends one with each tile's queries, and one without tokens to stop
  };
};

struct AttentionMaps {
  const TensorMap &q, &k, &v;
};

// The one warp that loads. It draws each next tile from a counter, so that a block with short tiles does more of them.
template <class Tile>
class Producer {
 public:
  __device__ Producer(const Attention& p, typename Tile::Shared& shared) : p_(p), shared_(shared) {}

  __device__ void run(const AttentionMaps& maps) {
    int turn = 0;
    for (unsigned tile = blockIdx.x, drawn; tile < p_.tiles; tile = __shfl_sync(~0u, drawn, 0)) {
      drawn = p_.counter && threadIdx.x == 0 ? gridDim.x + atomicAdd(p_.counter, 1) : p_.tiles;
      AttentionWork found = locate(p_, tile, Tile::kKeys);
      if (found.tokens <= 0) continue;
      found.blocks = max(found.blocks, 1);  // a tile that sees no key multiplies one masked block, and stores zeros
      if (cute::elect_one_sync()) prefetch_queries(found, maps.q);
      // Blocks of keys go last to first, so that those that need a mask come first. Keys run a block ahead of values.
      const int last = found.first_block + found.blocks - 1;
      load(found, last, maps.k, shared_.keys, shared_.key_ring, keys_);
      const AttentionWork& work = publish(found, turn++);
      if (cute::elect_one_sync()) load_queries(work, maps.q);
#pragma unroll 1
      for (int block = last; block >= work.first_block; --block) {
        if (block > work.first_block) load(work, block - 1, maps.k, shared_.keys, shared_.key_ring, keys_);
        load(work, block, maps.v, shared_.values, shared_.value_ring, values_);
      }
    }
    admit_next_kernel();
    publish(AttentionWork{}, turn);
    if (cute::elect_one_sync()) Barrier::arrive(shared_.query_ring.full);
  }

 private:
  // Hands a tile's work to the consumers. Two slots are enough: once the consumers have released the previous tile's
  // queries, they have finished the tile before that.
  __device__ const AttentionWork& publish(const AttentionWork& work, int turn) {
    Barrier::wait(shared_.query_ring.empty, turn % 2 ^ 1);
    if (threadIdx.x == 0) shared_.work[turn % 2] = work;
    __syncwarp();
    return shared_.work[turn % 2];
  }

  // The queries' shared memory is free only shortly before they are needed, so they are brought to L2 early.
  static __device__ void prefetch_queries(const AttentionWork& work, const TensorMap& map) {
#pragma unroll
    for (int atom = 0; atom < Tile::Queries::kAtoms; ++atom) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, atom * kAtomFeatures, work.first_head,
                                             work.request.first_query + work.first_token, work.request.q_outer);
    }
  }

  __device__ void load_queries(const AttentionWork& work, const TensorMap& map) {
    uint64_t* full = shared_.query_ring.full;
    Barrier::arrive_and_expect_tx(full, Tile::Queries::kAtoms * p_.pack * p_.tile_tokens * kRowBytes);
#pragma unroll
    for (int atom = 0; atom < Tile::Queries::kAtoms; ++atom) {
      cute::SM90_TMA_LOAD_4D::copy(&map, full, kEvictFirst, shared_.queries.atoms[atom], atom * kAtomFeatures,
                                   work.first_head, work.request.first_query + work.first_token, work.request.q_outer);
    }
  }

  // Copies a block of keys or values. A place that is not present lies outside the tensor map, so TMA gives zeros.
  template <class Rows, class Ring>
  __device__ void load(const AttentionWork& work, int block, const TensorMap& map, Rows* stages, Ring& ring,
                       RingCursor& cursor) {
    const int row = Tile::kPaged ? threadIdx.x * kPageRows : 0, key = block * Tile::kKeys + row;
    Place place = {work.request.outer, work.request.first_key + key};
    if (Tile::kPaged && row < Tile::kKeys) place = work.request.place_of_key(p_, key);
    const int head = work.kv_head;
    uint64_t* full = ring.full + cursor.slot;
    const auto copy = [&] {
#pragma unroll
      for (int atom = 0; atom < Rows::kAtoms; ++atom) {
        cute::SM90_TMA_LOAD_4D::copy(&map, full, kEvictNormal, stages[cursor.slot].atoms[atom] + row * kRowBytes,
                                     atom * kAtomFeatures, head, place.inner, place.outer);
      }
    };
    Barrier::wait(ring.empty + cursor.slot, cursor.phase ^ 1);
    if (cute::elect_one_sync()) {
      Barrier::arrive_and_expect_tx(full, sizeof(Rows));
      if constexpr (!Tile::kPaged) copy();
    }
    __syncwarp();
    if (Tile::kPaged && row < Tile::kKeys) copy();
    cursor.advance(Tile::kStages);
  }

  const Attention& p_;
  typename Tile::Shared& shared_;
  RingCursor keys_, values_;
};

template <class Tile>
class Consumer {
  using T = typename Tile::T;
  using Values = typename Tile::Values;
  using Queries = cute::conditional_t<Tile::kHoldsQueries, HeldQueries<typename Tile::Queries>,
                                      SharedQueries<typename Tile::Queries>>;
  using NamedBarrier = cutlass::arch::NamedBarrier;

 public:
  __device__ Consumer(const Attention& p, typename Tile::Shared& shared, int group)
      : p_(p), shared_(shared), group_(group) {}

  __device__ void run() {
    if (group_ == Tile::kGroups - 1) pass_turn();
    for (int turn = 0;; turn ^= 1) {
      Barrier::wait(shared_.query_ring.full, turn);
      const AttentionWork& work = shared_.work[turn];
      if (work.tokens == 0) return;
      attend(work);
    }
  }

 private:
  __device__ void attend(const AttentionWork& work) {
    float scores[Tile::kKeys / 2], outputs[Values::kFeatures / 2] = {}, corrections[2];
    uint32_t probabilities[Tile::kKeys / 16][4];
    Softmax softmax;
    StripScores<Tile::kMode> strip;
    int key = (work.first_block + work.blocks - 1) * Tile::kKeys;

    const Queries queries(shared_.queries, group_);
    start_keys<T>(queries, acquire(shared_.keys, shared_.key_ring, keys_), scores);
    strip.start(p_, work, strip_index());
    const AttentionWork::Unmasked unmasked = work.unmasked(p_);
    const int first_key = work.first_block * Tile::kKeys;
    const auto take_scores = [&](bool first) {
      pin(scores);
      release(shared_.key_ring, keys_);
      const bool frees_queries = Tile::kHoldsQueries ? first : key == first_key;
      arrive_if(frees_queries && threadIdx.x % 32 == 0, shared_.query_ring.empty);
    };
    // This wait stands under P V, as it takes time even if the keys are there. It also ends the basic block. Without
    // it, ptxas moves the wait for P V ahead of the exponentials, and the two no longer overlap.
    const auto await_next_keys = [&] {
      if (key > first_key) acquire(shared_.keys, shared_.key_ring, keys_);
    };
    const auto exponentiate = [&] {
      strip.adjust(p_, scores, key);
      if (!unmasked.contains(key, Tile::kKeys)) strip.mask(p_, scores, key);
      softmax.update(scores, strip.to_log2(p_), corrections);
      pin(scores);
      await_next_keys();
    };
    cute::warpgroup_wait<0>();
    take_scores(true);
    exponentiate();
    to_operand<T>(scores, probabilities);
    clear_foreign_values(work.request.keys - key);

#pragma unroll 1
    for (key -= Tile::kKeys; key >= first_key; key -= Tile::kKeys) {
      await_turn();
      start_keys<T>(queries, shared_.keys[keys_.slot], scores);
      start_values<T>(probabilities, acquire(shared_.values, shared_.value_ring, values_), outputs);
      pass_turn();
      cute::warpgroup_wait<1>();
      take_scores(false);
      if constexpr (Tile::kRaisesLazily) {
        // At a mask's edge a row may meet its first key, so finding the maxima is cheaper than doing the block twice.
        bool rises = !unmasked.contains(key, Tile::kKeys);
        corrections[0] = corrections[1] = 1;
        if (rises) {
          strip.mask(p_, scores, key);
          softmax.raise(scores, strip.to_log2(p_), corrections);
        }
        await_next_keys();
        finish_values(outputs);
        rises |= softmax.update_lazily<T>(scores, strip.to_log2(p_), probabilities, corrections);
        if (rises) rescale<false>(outputs, corrections);
      } else {
        exponentiate();
        finish_values(outputs);
        to_operand<T>(scores, probabilities);
        rescale<Tile::kRescalesLazily>(outputs, corrections);
      }
    }

    start_values<T>(probabilities, acquire(shared_.values, shared_.value_ring, values_), outputs);
    finish_values(outputs);
    store_strip<1>(p_, work, final_destination<T>(p_, work), strip_index(), softmax, outputs, 0, 1.f);
  }

  __device__ void finish_values(float (&outputs)[Values::kFeatures / 2]) {
    cute::warpgroup_wait<0>();
    pin(outputs);
    release(shared_.value_ring, values_);
  }

  // Zeroes the values after the request's last key. TMA copies them, as it stops only at the tensor's end, and a NaN
  // there would survive a probability of 0. Every warpgroup writes the same zeros, so that none waits for another.
  __device__ void clear_foreign_values(int own_rows) {
    if (own_rows >= Tile::kKeys || !(p_.lengths || p_.k_offsets || p_.max_keys < p_.capacity)) return;
    Barrier::wait(shared_.value_ring.full + values_.slot, values_.phase);
#pragma unroll 1
    for (int i = own_rows * 8 + threadIdx.x % 128; i < Tile::kKeys * 8; i += 128) {
#pragma unroll
      for (auto& atom : shared_.values[values_.slot].atoms) reinterpret_cast<uint4*>(atom)[i] = {};
    }
    cutlass::arch::fence_view_async_shared();
    NamedBarrier::sync(128, Tile::kGroups + group_);
  }

  template <class Rows, class Ring>
  static __device__ const Rows& acquire(const Rows* stages, Ring& ring, const RingCursor& cursor) {
    Barrier::wait(ring.full + cursor.slot, cursor.phase);
    return stages[cursor.slot];
  }

  template <class Ring>
  static __device__ void release(Ring& ring, RingCursor& cursor) {
    arrive_if(threadIdx.x % 32 == 0, ring.empty + cursor.slot);
    cursor.advance(Tile::kStages);
  }

  __device__ void await_turn() const { NamedBarrier::sync(256, group_); }

  __device__ void pass_turn() const { NamedBarrier::arrive(256, (group_ + 1) % Tile::kGroups); }

  __device__ int strip_index() const { return group_ * 4 + threadIdx.x / 32 % 4; }

  const Attention& p_;
  typename Tile::Shared& shared_;
  const int group_;
  RingCursor keys_, values_;
};

template <class Tile, int PlannedBytes>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    sm90_attention(const __grid_constant__ Attention p, const __grid_constant__ TensorMap q,
                   const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v) {
  static_assert(PlannedBytes == sizeof(typename Tile::Shared));
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.query_ring.init();
    shared.key_ring.init();
    shared.value_ring.init();
    cutlass::arch::fence_view_async_shared();
    for (const TensorMap* map : {&q, &k, &v})
      cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(map));
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Tile::kProducerRegisters>();
    if (warp == 0) Producer<Tile>(p, shared).run({q, k, v});
    else clear_spare_rows(p, warp - 1, 3);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Tile::kConsumerRegisters>();
    Consumer<Tile>(p, shared, warp / 4 - 1).run();
  }
}

}  // namespace dq
