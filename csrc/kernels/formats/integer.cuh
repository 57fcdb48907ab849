// int4 and int8: (code - zero point) * scale. A record holds 64 scales, and then any zero points as bytes.
#pragma once

#include "common/code_converter.cuh"
#include "formats/float_scales.cuh"

namespace dq {

template <int Bits, class Scale, bool HasZeros, int Span>
struct Integer : Packing<Bits, Span, kPanelRows * (sizeof(Scale) + HasZeros)> {
  template <class T, Scaling How>
  class Record : public FloatScales<T, Scale, Span == 0, How> {
    using Converter = CodeConverter<T, Bits, HasZeros>;

   public:
    __device__ void load(const char* record, int strip) {
      FloatScales<T, Scale, Span == 0, How>::load(record, strip);
      const auto* zeros = reinterpret_cast<const uint16_t*>(record + kPanelRows * sizeof(Scale));
      if constexpr (HasZeros) convert_.zeros = zeros[lane_rows(strip)];
    }

    __device__ void fragment(const dq::Codes<Bits>& codes, int step, uint32_t (&a)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i] = this->scaled(convert_(codes.words[(4 * step + i) / Converter::kPairs], i % Converter::kPairs), i % 2);
      }
    }

   private:
    Converter convert_;
  };
};

}  // namespace dq
