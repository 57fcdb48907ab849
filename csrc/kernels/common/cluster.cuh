// Blocks of a cluster that read each other's shared memory. No launch has clusters before sm_90.
#pragma once

namespace dq {

// Waits for every block of the cluster, without ordering any memory. A block calls this before it exits, because the
// other blocks may still be reading its shared memory, or receiving its multicasts.
__device__ inline void leave_cluster() {
#if __CUDA_ARCH__ >= 900
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// A barrier after which each block sees the others' writes to shared memory. It is cheaper than an ordinary cluster
// barrier, which also orders global memory with a fence across the whole GPU.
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
