// The part of a Record that formats share whose records start with a 16- or 32-bit scale for each row.
#pragma once

#include "formats/panel.cuh"

namespace dq {

// Codes reach `scaled` as their value times 2 ** -Deficit. Making up for that is free where weights are scaled anyway.
template <class T, class Scale, bool PerChannel, Scaling How, int Deficit = 0>
class FloatScales {
  static constexpr bool kScalesWeights = How == Scaling::kWeights && !PerChannel;

 public:
  static constexpr bool kScalesSums = How == Scaling::kSums && !PerChannel;
  static constexpr bool kReadsExponent = kScalesWeights && (kIsF16<T> || Deficit > 0);

  // The scales, or the weights that they make, could leave T's range. So all are moved by the power of two that brings
  // the largest just below 2 ** kTop, and the sums are moved back.
  __device__ void start(const int* exponent) {
    if constexpr (kReadsExponent) shift_ = max(*exponent, kLeastExponent) - kTop;
  }

  __device__ void load(const char* record, int strip) {
    const Pair<Scale> stored = reinterpret_cast<const Pair<Scale>*>(record)[lane_rows(strip)];
    scales_ = widen(stored);
    if constexpr (cute::is_same_v<Scale, T> && !kReadsExponent) {
      high_ = stored;
    } else {
      const float2 moved = {move(scales_.x), move(scales_.y)};
      high_ = narrow<T>(moved.x, moved.y);
      low_ = narrow<T>(moved.x - widen(high_).x, moved.y - widen(high_).y);
    }
  }

  __device__ float2 scales() const { return scales_; }

  __device__ float2 final_factors() const {
    return PerChannel ? scales_ : float2{power_of_two(shift_), power_of_two(shift_)};
  }

 protected:
  __device__ uint32_t scaled(Pair<T> pair, int row) const {
    if constexpr (kScalesWeights && kScaleFits) pair = __hmul2(pair, both(high_, row));
    else if constexpr (kScalesWeights) pair = __hfma2(pair, both(high_, row), __hmul2(pair, both(low_, row)));
    else if constexpr (Deficit > 0) pair = __hmul2(pair, powers_of_two<T>(Deficit));
    return bit_cast<uint32_t>(pair);
  }

 private:
  // An int8 code times 32 fits in float16. With a deficit, the moved scale itself must fit in T.
  static constexpr int kTop = Deficit ? kExponentBias<T> - Deficit : 5;
  static constexpr int kLeastExponent = Deficit ? kTop - 126 : -120;  // keeps 2 ** shift_ a normal float32
  // A scale with more digits than T is applied as the sum of two, so that only the product is rounded.
  static constexpr bool kScaleFits = cute::is_same_v<Scale, T> || cute::is_same_v<Scale, bf16>;

  __device__ float move(float scale) const { return scale * power_of_two(-shift_) * power_of_two(Deficit); }

  float2 scales_;
  Pair<T> high_, low_;
  int shift_ = 0;
};

// For a ByteRecord, which scales every group's sums, even where all groups have the same scale.
template <class Scale>
using ScalesOfSums = FloatScales<f16, Scale, false, Scaling::kSums>;

}  // namespace dq
