// Sets every bit of an SM's shared memory, which is NaN in each floating-point type.
#include "common/chain.cuh"

struct Fill {
  int words;
};

__global__ void poison(Fill fill) {
  extern __shared__ unsigned shared[];
  dq::wait_for_previous_kernel();
  for (int i = threadIdx.x; i < fill.words; i += blockDim.x) shared[i] = ~0u;
}
