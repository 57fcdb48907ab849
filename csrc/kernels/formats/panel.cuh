// What all weight formats share: a panel's words, and the records that hold its scales (docs/layout.md).
//
// A format derives from Packing, and has a class template Record<T, How>. That holds one record's scales for a lane's
// two rows, and turns codes into the A operand of mma.sync and wgmma, of type T:
//
//   kScalesSums                whether the caller must multiply each record's sums by scales()
//   kReadsExponent             whether start() reads the layer's exponent
//   start(exponent)            once, before any record
//   load(record, strip)        from shared or global memory
//   fragment(codes, step, a)   16 columns of the chunk; register i holds two adjacent ones of the lane's row i % 2
//   scales(), final_factors()  for the two rows; the finished sums are still to be multiplied by the second
//
// A format that can meet 8-bit activations of type T also has a ByteRecord<T>, which loads the records of kGroupColumns
// columns. Its fragments are 8-bit weights that still lack scales(), and its steps are the four runs of 32
// columns in two chunks.
#pragma once

#include "common/numeric.cuh"

namespace dq {

constexpr int kPanelRows = 64;     // output channels that are stored together
constexpr int kChunkColumns = 64;  // the unit in which K is loaded: one swizzled row of activations

// A group's scale multiplies either its weights or, cheaper for few tokens, its float32 sums.
enum class Scaling { kWeights, kSums };

// A lane's codes for one chunk of a 16-row strip: four fragments.
template <int Bits>
struct Codes {
  uint32_t words[Bits];

  __device__ void load(const char* chunk, int strip) {
#pragma unroll
    for (int i = 0; i < Bits / 4; ++i) {
      const uint4 vector = reinterpret_cast<const uint4*>(chunk)[(i * 4 + strip) * 32 + threadIdx.x % 32];
      memcpy(words + 4 * i, &vector, sizeof(vector));
    }
  }

  // Register i of a ByteRecord's fragment, with a code in each byte. They are columns c, c + 8, c + 1 and c + 9 of the
  // lane's row i % 2, where the instruction expects four adjacent ones. So the activations are shuffled to match.
  __device__ uint32_t four(int step, int i) const {
    const int sixteen = step % 2 * 2 + i / 2;
    if constexpr (Bits == 4) return words[sixteen] >> i % 2 * 4 & 0x0f0f0f0f;
    else return __byte_perm(words[2 * sixteen], words[2 * sixteen + 1], i % 2 ? 0x7351 : 0x6240);
  }
};

// Span is how many columns share a record; 0 means all of them.
template <int Bits, int Span, int RecordBytes>
struct Packing {
  using Codes = dq::Codes<Bits>;
  template <class T>
  using Operand = T;  // what the weights are when they meet activations of type T
  static constexpr bool kPerChannel = Span == 0;
  static constexpr int kChunkBytes = kPanelRows * kChunkColumns * Bits / 8, kRecordBytes = RecordBytes;
  static constexpr int kGroupColumns = Span ? Span : 128;  // that share one of a ByteRecord's scales
  static constexpr bool kHasChannelScales = false;         // a double for each row, at the end of a panel's records

  static constexpr int record_at(int column) { return kPerChannel ? 0 : unsigned(column) / (Span + kPerChannel); }
  static constexpr int records_in(int chunks) { return record_at(chunks * kChunkColumns - 1) + 1; }
  static constexpr bool starts_record(int column) { return column == 0 || record_at(column) != record_at(column - 1); }
};

// A record keeps a lane's two rows side by side. This is that pair's place.
__device__ inline int lane_rows(int strip) { return strip * 8 + threadIdx.x % 32 / 4; }

// An accumulator fragment holds, for every 8 tokens, two values of the lane's first row and then two of its second.
__device__ inline float of_row(float2 rows, int index) { return index & 2 ? rows.y : rows.x; }

// One row's value of such a pair, in both halves. The multiply instruction selects a half at no cost.
template <class TwoRows>
__device__ TwoRows both(TwoRows pair, int row) {
  return row ? TwoRows{pair.y, pair.y} : TwoRows{pair.x, pair.x};
}

__device__ inline float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

// Where T's exponent field starts, and its bias.
template <class T>
constexpr int kMantissaBits = kIsF16<T> ? 10 : 7;
template <class T>
constexpr int kExponentBias = kIsF16<T> ? 15 : 127;

template <class T>
__device__ Pair<T> powers_of_two(int exponent) {
  return bit_cast<Pair<T>>(uint32_t(kExponentBias<T> + exponent) * (0x10001u << kMantissaBits<T>));
}

}  // namespace dq
