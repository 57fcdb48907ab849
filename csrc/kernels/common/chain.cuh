// Programmatic dependent launch: a kernel starts while the one before it still runs. Before sm_90 kernels never
// overlap, and these do nothing.
#pragma once

namespace dq {

// Until this returns, nothing read from global memory may affect a result: the kernel before may be writing any of it,
// weights included, except inside a Decoder's step. Every block calls it, so that a finished kernel implies that all
// before it have finished.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel on the stream may start once a thread of every block has called this.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A prefetch may precede wait_for_previous_kernel: L2 is coherent, so later reads still see what that kernel writes.
__device__ inline void prefetch_to_l2(const void* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

}  // namespace dq
