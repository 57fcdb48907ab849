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
      convert_.zeros = zero_points(record, strip);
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

  template <class T>
  class ByteRecord : public ScalesOfSums<Scale> {
    static constexpr bool kIsInt8 = cute::is_same_v<T, int8_t>;
    static_assert(Bits == 4 || (kIsInt8 && !HasZeros), "a code less its zero point must fit in T");

   public:
    __device__ void load(const char* record, int strip) {
      ScalesOfSums<Scale>::load(record, strip);
      zeros_ = zero_points(record, strip);
    }

    // No byte borrows from the next. The e4m3 whose bits are an integer from 0 to 15 is that integer over 512.
    __device__ void fragment(const dq::Codes<Bits>& codes, int step, uint32_t (&a)[4]) const {
      constexpr uint32_t kSigns = 0x80808080;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t four = codes.four(step, i), zeros = __byte_perm(zeros_, 0, i % 2 * 0x1111);
        if constexpr (kIsInt8) a[i] = (four + (kSigns - zeros)) ^ kSigns;
        else a[i] = __vabsdiffu4(four, zeros) | (((kSigns + zeros) - four) & kSigns);
      }
    }

    __device__ float2 final_factors() const { return kIsInt8 ? float2{1, 1} : float2{512, 512}; }

   private:
    uint32_t zeros_;
  };

  // A byte for each of the lane's rows.
  static __device__ uint32_t zero_points(const char* record, int strip) {
    if constexpr (!HasZeros) return 0x0101 << (Bits - 1);
    return reinterpret_cast<const uint16_t*>(record + kPanelRows * sizeof(Scale))[lane_rows(strip)];
  }
};

}  // namespace dq
