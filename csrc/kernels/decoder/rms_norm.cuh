// RMSNorm as a link in the chain of overlapping launches. A row is read once, and stays in registers.
#pragma once

#include "common/chain.cuh"
#include "common/eight.cuh"
#include "common/warp.cuh"

namespace dq {

// Widths and strides are in vectors of eight elements.
template <class T>
struct RmsNorm {
  Eight<T>* x;
  const Eight<T>* addend;  // if not null, it is first added to x in place; it has x's stride
  const Eight<T>* gain;    // [groups][width]
  Eight<T>* out;           // may be x
  int64_t x_stride, out_stride;
  int width;
  float epsilon;
};

// Blocks along x are tokens, and along y the groups within a token, such as heads. A thread holds Held vectors.
template <class T, int Held>
__global__ void __launch_bounds__(1024) rms_norm(const __grid_constant__ RmsNorm<T> p) {
  __shared__ float warp_squares[32];
  admit_next_kernel();
  const int group = blockIdx.y * p.width, lane = threadIdx.x % 32;
  const int64_t from = blockIdx.x * p.x_stride + group, to = blockIdx.x * p.out_stride + group;
  if (threadIdx.x == 0) prefetch_to_l2(p.gain + group, p.width * sizeof(Eight<T>));
  wait_for_previous_kernel();

  Eight<T> values[Held], gains[Held];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < Held; ++i) {
    const int at = i * blockDim.x + threadIdx.x;
    if (at >= p.width) break;
    values[i] = p.x[from + at];
    gains[i] = p.gain[group + at];
    if (p.addend) {
      const Eight<T> addend = p.addend[from + at];
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i].pairs[j] += addend.pairs[j];
      p.x[from + at] = values[i];
    }
    squares = values[i].dot(values[i], squares);
  }
  squares = warp_sum(squares);
  if (lane == 0) warp_squares[threadIdx.x / 32] = squares;
  __syncthreads();
  const float mean = warp_sum(lane < blockDim.x / 32 ? warp_squares[lane] : 0.f) * __frcp_rn(8.f * p.width);
  const float factor = rsqrtf(mean + p.epsilon);

#pragma unroll
  for (int i = 0; i < Held; ++i) {
    const int at = i * blockDim.x + threadIdx.x;
    if (at >= p.width) break;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 value = widen(values[i].pairs[j]), gain = widen(gains[i].pairs[j]);
      values[i].pairs[j] = narrow<T>(value.x * factor * gain.x, value.y * factor * gain.y);
    }
    p.out[to + at] = values[i];
  }
}

}  // namespace dq
