// Blocks of a cluster that read each other's shared memory. No launch has clusters before sm_90.
#pragma once

namespace dq {

// Only waits. A block's shared memory must outlast its neighbours' reads of it, and its own multicasts.
__device__ inline void leave_cluster() {
#if __CUDA_ARCH__ >= 900
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// Publishes shared memory alone to the cluster. An ordinary cluster barrier also waits on a GPU-wide fence.
__device__ inline void cluster_sync_shared() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// The same place in the shared memory of block `rank`.
template <class Shared>
__device__ const Shared& in_block(int rank, const Shared& own) {
#if __CUDA_ARCH__ >= 900
  return *static_cast<const Shared*>(__cluster_map_shared_rank(&own, rank));
#else
  return own;
#endif
}

}  // namespace dq
