// The types that a GEMM kernel is compiled for, and what a weight format keeps outside its stages.
#pragma once

#include "formats/panel.cuh"

namespace dq {

// Weights is one of the formats in formats/. Sums are always float32.
template <class InputType, class MmaType, class OutputType, class Weights>
struct Encoding : Weights {
  using Input = InputType;    // the activations in memory
  using Mma = MmaType;        // both operands of the tensor core
  using Output = OutputType;  // also of the residual

  template <Scaling How>
  using Record = typename Weights::template Record<Mma, How>;
};

// L2 is coherent, so this is safe before the wait for the previous kernel.
__device__ inline void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The scales of a lane's two whole rows, in formats that have them. They end the panel's records.
template <class F>
class ChannelScales {
 public:
  __device__ ChannelScales(const char* records, int records_per_panel, int64_t panel, int strip) {
    const char* end = records + (panel + 1) * records_per_panel * F::kRecordBytes;
    address_ = reinterpret_cast<const double2*>(end) - kPanelRows / 2 + lane_rows(strip);
  }

  __device__ void prefetch() const {
    if constexpr (F::kHasChannelScales) prefetch_line_to_l2(address_);
  }

  __device__ double2 load_exact() const {
    if constexpr (F::kHasChannelScales) return *address_;
    else return {1, 1};
  }

  __device__ float2 load() const {
    const double2 exact = load_exact();
    return {float(exact.x), float(exact.y)};
  }

 private:
  const double2* address_;
};

__device__ inline float2 product(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }

}  // namespace dq
