// MXFP4 and NVFP4: an e2m1 code times a scale of one byte. A record holds the scales of one chunk.
//
// As in fp8.cuh, a code's bits are only moved, and then read as its value times a small power of two. One exact
// multiplication by the scale makes up for that too, so weights are always scaled, and never rounded.
#pragma once

#include "common/bits.cuh"
#include "formats/panel.cuh"

namespace dq {

// Pair i of a word, times 2 ** (1 - T's exponent bias). The packer spreads each code's bits so that for bfloat16 three
// pairs take a shift and a mask, and the fourth lies nearly in place. Triton's gpt-oss kernel has a layout of this
// kind.
//
//   bit       19  15  14  13  12 11 10   9   8  7   6 5 4   2 1 0    (and 16 further round the word)
//   pair       2   3   3   1   2  2  2   0   3  3   1 1 1   0 0 0
//   holds      s   s   m   s   e  e  m   s   e  e   e e m   e e m    (sign, exponent, mantissa)
template <class T>
__device__ Pair<T> e2m1_pair(uint32_t word, int i) {
  constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x01c001c0, kMantissas = 0x00400040;
  const int shift = i == 0 ? 6 : i == 1 ? 2 : 0;
  if (i == 2) word = word >> 4 | word << 28;
  if (i == 3) word = select_bits(kMantissas, word >> 8, word);
  if constexpr (kIsF16<T>) {
    // float16 wants the magnitudes three bits higher. Times 9 they are in both places, and the signs stay.
    return bit_cast<Pair<T>>((word & (kSigns | kMagnitudes) >> shift) * (9 << shift) & (kSigns | kMagnitudes << 3));
  } else {
    return bit_cast<Pair<T>>(word << shift & (kSigns | kMagnitudes));
  }
}

// A lane has a word for every two groups, whose bytes are both groups' scales for its first row, then for its second.
// Scales::multipliers turns one group's two bytes into what its codes are multiplied by.
template <class T, class Scales, int Groups>
class Fp4Record : public Scales {
 public:
  static constexpr bool kScalesSums = false;

  __device__ void load(const char* record, int strip) {
    bytes_ = reinterpret_cast<const Bytes*>(record)[lane_rows(strip)];
  }

  __device__ void fragment(const Codes<4>& codes, int step, uint32_t (&a)[4]) const {
    const int group = step * Groups / 4;
    const Pair<T> rows = this->multipliers(bytes_.words[group / 2], group % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = bit_cast<uint32_t>(__hmul2(e2m1_pair<T>(codes.words[step], i), both(rows, i % 2)));
    }
  }

  __device__ float2 scales() const { return {1, 1}; }

 private:
  struct alignas(2 * Groups) Bytes {
    uint32_t words[Groups / 2];
  } bytes_;
};

// A scale is a power of two, stored as its exponent. All are moved so that the layer's largest becomes T's largest.
template <class T>
class E8m0Scales {
 public:
  static constexpr bool kReadsExponent = true;

  __device__ void start(const int* exponent) { exponent_ = max(*exponent, -120); }
  __device__ float2 final_factors() const { return {power_of_two(exponent_ - 2), power_of_two(exponent_ - 2)}; }

 protected:
  __device__ Pair<T> multipliers(uint32_t word, int group) const {
    const uint32_t bytes = __byte_perm(word, 0, group ? 0x4341 : 0x4240);
    const int to_field = 2 * kExponentBias<T> - (exponent_ + 126);  // the largest byte is exponent_ + 126
    if constexpr (!kIsF16<T>) return bit_cast<Pair<T>>((bytes << 7) + to_field * (0x10001u << 7));
    // float16's field can fall below 0. Then it borrows the 256 that was added, and the multiplier is made 0.
    const uint32_t fields = bytes + (to_field + 256) * 0x10001u;
    return bit_cast<Pair<T>>(fields << 10 & (fields >> 8 & 0x10001u) * 0x7c00);
  }

 private:
  int exponent_;
};

// A scale is an unsigned e4m3. It is moved up as far as 448, the largest, allows in T.
template <class T>
class E4m3Scales {
 public:
  static constexpr bool kReadsExponent = false;

  __device__ void start(const int*) {}
  __device__ float2 final_factors() const { return kIsF16<T> ? float2{128, 128} : float2{256, 256}; }

 protected:
  __device__ Pair<T> multipliers(uint32_t word, int group) const {
    constexpr int kShift = kMantissaBits<T> - 3;
    const auto tiny = bit_cast<Pair<T>>((group ? word >> (8 - kShift) : word << kShift) & 0x007f007f << kShift);
    if constexpr (kIsF16<T>) return __hmul2(tiny, powers_of_two<T>(15));
    else return __hmul2(__hmul2(tiny, powers_of_two<T>(119)), powers_of_two<T>(119));
  }
};

struct Mxfp4 : Packing<4, kChunkColumns, 2 * kPanelRows> {
  template <class T, Scaling>
  using Record = Fp4Record<T, E8m0Scales<T>, 2>;

  static constexpr int kGroupColumns = 2 * kChunkColumns;
  template <class T>
  using Operand = cute::conditional_t<sizeof(T) == 1, e5m2, T>;

  // Of a row's four scales in two records, the largest is left for the sums, and the weights take each one's ratio to
  // it. They are made as float16, whose upper byte is an e5m2. That is exact for ratios down to 2 ** -16.
  template <class>
  class ByteRecord {
   public:
    static constexpr bool kScalesSums = true;

    __device__ void start(const int*) {}

    __device__ void load(const char* record, int strip) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        bytes_[i] = reinterpret_cast<const uint32_t*>(record + i * kRecordBytes)[lane_rows(strip)];
      largest_ = 0x10001;  // a byte of 0 stands for a number that has no exponent field in float32
#pragma unroll
      for (int step = 0; step < 4; ++step) largest_ = __vmaxu2(largest_, exponents(step));
    }

    __device__ void fragment(const dq::Codes<4>& codes, int step, uint32_t (&a)[4]) const {
      // The largest gets float16's highest exponent field, 30. The 256 keeps the two halves from borrowing.
      const uint32_t fields = __vmaxu2(exponents(step) + (256 + 30) * 0x10001u - largest_, 256 * 0x10001u);
      const auto rows = bit_cast<Pair<f16>>((fields - 256 * 0x10001u) << 10);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto weights = [&](int pair) {
          return bit_cast<uint32_t>(
              __hmul2(e2m1_pair<f16>(codes.words[step % 2 * 2 + i / 2], pair), both(rows, i % 2)));
        };
        a[i] = __byte_perm(weights(i % 2), weights(i % 2 + 2), 0x7351);
      }
    }

    __device__ float2 scales() const { return {__int_as_float(largest_ << 23), __int_as_float(largest_ >> 16 << 23)}; }
    __device__ float2 final_factors() const { return {0.5f, 0.5f}; }  // a ratio of 1 doubles a code

   private:
    // A step's two scales, for the lane's first row in the low half and for its second in the high one.
    __device__ uint32_t exponents(int step) const {
      return __byte_perm(bytes_[step / 2], 0, step % 2 ? 0x4341 : 0x4240);
    }

    uint32_t bytes_[2], largest_;
  };
};

struct Nvfp4 : Packing<4, kChunkColumns, 4 * kPanelRows> {
  static constexpr bool kHasChannelScales = true;

  template <class T, Scaling>
  using Record = Fp4Record<T, E4m3Scales<T>, 4>;
};

}  // namespace dq
