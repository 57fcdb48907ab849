// The types that a GEMM kernel is compiled for, and what a weight format keeps outside its stages.
#pragma once

#include "formats/panel.cuh"

namespace dq {

// Weights is one of the formats in formats/. Sums are always float32.
template <class InputType, class MmaType, class OutputType, class Weights>
struct Encoding : Weights {
  using Input = InputType;    // the activations in memory
  using Mma = MmaType;        // the activations in the tensor core
  using Output = OutputType;  // also of the residual
  using Weight = typename Weights::template Operand<Mma>;

  static constexpr bool kRounded = sizeof(Input) == 1, kIsInt8 = cute::is_same_v<Input, int8_t>;
  static constexpr int kStepColumns = 32 / sizeof(Input);  // of one instruction
  static constexpr int kRowChunks = 2 / sizeof(Input);     // in a swizzled row of activations

  // Only the branch that is taken needs to exist in the format.
  template <Scaling How>
  static auto record() {
    if constexpr (kRounded) return typename Weights::template ByteRecord<Mma>();
    else return typename Weights::template Record<Mma, How>();
  }

  template <Scaling How>
  using Record = decltype(record<How>());

  // Whether Record::load is due at this column.
  static constexpr bool starts_group(int column) {
    return kRounded ? column % Weights::kGroupColumns == 0 : Weights::starts_record(column);
  }
};

// L2 is coherent, so this is safe before the wait for the previous kernel.
__device__ inline void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The scales of two whole rows, in formats that have them. They end the panel's records, and `rows` is as lane_rows.
template <class F>
class ChannelScales {
 public:
  __device__ ChannelScales(const char* records, int records_per_panel, int64_t panel, int rows) {
    const char* end = records + (panel + 1) * records_per_panel * F::kRecordBytes;
    address_ = reinterpret_cast<const double2*>(end) - kPanelRows / 2 + rows;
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
