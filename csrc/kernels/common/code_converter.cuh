// Turns pairs of integer codes into pairs of 16-bit floats, less their zero point, exactly and in registers.
//
// A code is placed in the mantissa of a constant whose last bit is worth 1. One subtraction then removes the constant
// and the zero point together. Scaling comes after it: folding both into one FMA would round the offset.
#pragma once

#include "common/bits.cuh"

namespace dq {

template <class T, int Bits, bool HasZeros>
struct CodeConverter {
  static constexpr int kPairs = 16 / Bits;  // in a word

  uint32_t zeros = 0x0101 << (Bits - 1);  // a byte for the even pairs, and one for the odd

  // Pair i is code i of each half of the word.
  __device__ Pair<T> operator()(uint32_t word, int i) const {
    return Bits == 4 ? from_int4(word, i) : from_int8(word, i);
  }

 private:
  static constexpr uint32_t kF16Of1024 = 0x64006400, kF16Of64 = 0x54005400, kBf16Of128 = 0x43004300;

  static __device__ Pair<T> subtract(uint32_t a, uint32_t b) {
    return __hsub2(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b));
  }

  // Pair i's zero point, in the low byte of both halves of `constant`.
  __device__ uint32_t zero(int i, uint32_t constant) const {
    return __byte_perm(zeros, constant, i % 2 ? 0x7151 : 0x7050);
  }

  __device__ Pair<T> from_int4(uint32_t word, int i) const {
    if constexpr (!kIsF16<T>) return subtract(insert_bits(word >> 4 * i, 0x000f000f, kBf16Of128), zero(i, kBf16Of128));
    // float16's mantissa has room to take the odd nibbles where they lie, which saves two shifts.
    if (i % 2) return subtract(insert_bits(word >> 4 * (i - 1), 0x00f000f0, kF16Of64), zero(i, 0) * 16 + kF16Of64);
    return subtract(insert_bits(word >> 4 * i, 0x000f000f, kF16Of1024), zero(i, kF16Of1024));
  }

  __device__ Pair<T> from_int8(uint32_t word, int i) const {
    if constexpr (kIsF16<T>) return subtract(__byte_perm(word, kF16Of1024, i ? 0x7351 : 0x7250), zero(i, kF16Of1024));
    const Pair<T> code = bf16_minus_128(word >> 8 * i);
    return HasZeros ? __hsub2(code, bf16_minus_128(zero(i, 0))) : code;
  }

  // bfloat16's mantissa takes seven bits. The eighth picks what is subtracted: 128 if it is set, else 256.
  static __device__ Pair<T> bf16_minus_128(uint32_t bytes) {
    return subtract(insert_bits(bytes, 0x007f007f, kBf16Of128),
                    insert_bits(bytes, 0x00800080, kBf16Of128 | 0x00800080));
  }
};

}  // namespace dq
