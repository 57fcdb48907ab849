// Small kernels for the runtime's tests.
#pragma once

namespace probe {

struct Arguments {
  const int* in;
  int* out;
  int count, addend;
};

// Goes through the end of the dynamic shared memory, so that a launch that asks for all of it must get it.
template <int kFactor>
__global__ void scale(Arguments arguments) {
  extern __shared__ int shared[];
  unsigned bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= arguments.count) return;
  volatile int& slot = shared[bytes / sizeof(int) - 1 - threadIdx.x];
  slot = arguments.in[i];
  arguments.out[i] = slot * kFactor + arguments.addend;
}

__global__ void sm_ids(Arguments arguments) { asm("mov.u32 %0, %%smid;" : "=r"(arguments.out[blockIdx.x])); }

#if __CUDA_ARCH__ >= 900
__global__ void cluster_ranks(Arguments arguments) {
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(arguments.out[blockIdx.x]));
}
#endif

}  // namespace probe
