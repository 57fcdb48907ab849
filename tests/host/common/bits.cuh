// Takes the place of the kernels' own bits.cuh, whose functions are PTX.
#pragma once

#include "common/numeric.cuh"

namespace dq {

inline uint32_t insert_bits(uint32_t word, uint32_t mask, uint32_t constant) { return (word & mask) ^ constant; }

inline uint32_t select_bits(uint32_t mask, uint32_t inside, uint32_t outside) {
  return (inside & mask) | (outside & ~mask);
}

inline uint32_t sign_extended_bytes(uint32_t word, int i) {
  return uint16_t(int8_t(word >> 8 * i)) | uint32_t(uint16_t(int8_t(word >> (16 + 8 * i)))) << 16;
}

}  // namespace dq
