// Hopper's instructions: transaction barriers, bulk and tensor copies, and wgmma's descriptors.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/numeric/integer_sequence.hpp>

#include "common/cache_policy.cuh"
#include "common/cluster.cuh"
#include "common/numeric.cuh"
#include "common/swizzle.cuh"

namespace dq {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

struct alignas(64) TensorMap {
  char opaque[128];
};

static_assert(kEvictNormal == uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL) &&
              kEvictFirst == uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST));

// CuTe's atom for this copy takes no cache policy.
__device__ inline void bulk_copy(void* shared, const void* global, int bytes, uint64_t* barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(cute::cast_smem_ptr_to_uint(shared)),
      "l"(global), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(barrier)), "l"(policy)
      : "memory");
}

// A place in a ring of shared-memory stages. A stage's barrier flips its phase each time it completes, so the phase to
// wait for flips with each lap of the ring.
struct RingCursor {
  int slot = 0;
  uint32_t phase = 0;

  __device__ void advance(int stages) {
    if (++slot == stages) slot = 0, phase ^= 1;
  }
};

// Arrives on a barrier of block `rank` of the cluster. A branch here would make ptxas serialize the wgmmas around it.
__device__ inline void arrive_if(bool condition, uint64_t* barrier, int rank) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                   cute::set_block_rank(cute::cast_smem_ptr_to_uint(barrier), rank)),
               "r"(int(condition))
               : "memory");
}

__device__ inline void arrive_if(bool condition, uint64_t* barrier) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
                   cute::cast_smem_ptr_to_uint(barrier)),
               "r"(int(condition))
               : "memory");
}

// Takes a ring's stages in turn for a consumer warp. Releasing a stage tells its producers, one in each of Blocks
// blocks of the cluster, that they may overwrite it.
template <class Stage, int Blocks = 1>
class RingReader {
 public:
  __device__ RingReader(const Stage* stages, uint64_t* full, uint64_t* empty, int count)
      : stages_(stages), full_(full), empty_(empty), count_(count) {}

  __device__ const Stage& acquire() {
    previous_ = current_;
    current_ = next_.slot;
    Barrier::wait(full_ + current_, next_.phase);
    next_.advance(count_);
    return stages_[current_];
  }

  // Otherwise the current stage is given again, and also counts as the previous one.
  __device__ const Stage& acquire_if(bool condition) {
    if (condition) return acquire();
    previous_ = current_;
    return stages_[current_];
  }

  __device__ void release() const { release_if(true, current_); }
  __device__ void release_previous_if(bool condition) const { release_if(condition, previous_); }

 private:
  __device__ void release_if(bool condition, int slot) const {
    const int lane = threadIdx.x % 32;
    if constexpr (Blocks == 1) arrive_if(condition && lane == 0, empty_ + slot);
    else arrive_if(condition && lane < Blocks, empty_ + slot, lane % Blocks);
  }

  const Stage* const stages_;
  uint64_t* const full_;
  uint64_t* const empty_;
  const int count_;
  RingCursor next_;
  int current_ = 0, previous_ = 0;
};

// The shuffle tells the compiler that the index is uniform, which keeps what follows from it in uniform registers.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// The block's dynamic shared memory. Its address comes from a slow special register, which ptxas would read again in
// every lap of a main loop. After a shuffle it has to keep the value instead.
__device__ inline char* pinned_shared_memory() {
  extern __shared__ __align__(1024) char shared[];
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared), 0)));
}

// Describes a tile of swizzled 128-byte rows. Adding n to the result moves its start by 16 n bytes.
__device__ inline uint64_t swizzled_descriptor(const void* tile) {
  constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRowsApart = 64ull << 32, kUnusedLeading = 1ull << 16;
  return kSwizzle128 | kEightRowsApart | kUnusedLeading | (cute::cast_smem_ptr_to_uint(tile) & 0x3ffff) >> 4;
}

}  // namespace dq
