// FP8: an e4m3 code times a scale. Words are ordered as for int8.
//
// No FP8 hardware is needed. With its sign at the top and its other bits across the border between T's exponent and
// mantissa, a code reads as its value times a fixed power of two, subnormals included.
#pragma once

#include "common/bits.cuh"
#include "formats/float_scales.cuh"

namespace dq {

template <class T>
constexpr int kE4m3Deficit = kExponentBias<T> - 7;

template <class Scale, int Span>
struct Fp8 : Packing<8, Span, kPanelRows * sizeof(Scale)> {
  template <class T, Scaling How>
  struct Record : FloatScales<T, Scale, Span == 0, How, kE4m3Deficit<T>> {
    __device__ void fragment(const dq::Codes<8>& codes, int step, uint32_t (&a)[4]) const {
      constexpr int kShift = kMantissaBits<T> - 3;
      constexpr uint32_t kSignsAndMagnitudes = 0x80008000 | 0x007f007f << kShift;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair = sign_extended_bytes(codes.words[2 * step + i / 2], i % 2);
        a[i] = this->scaled(bit_cast<Pair<T>>(pair << kShift & kSignsAndMagnitudes), i % 2);
      }
    }
  };

  template <class>
  struct ByteRecord : ScalesOfSums<Scale> {
    __device__ void fragment(const dq::Codes<8>& codes, int step, uint32_t (&a)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = codes.four(step, i);
    }
  };
};

}  // namespace dq
