// Bit instructions that the compiler does not choose by itself. Host tests put plain C++ in this file's place.
#pragma once

#include "common/numeric.cuh"

namespace dq {

// (word & mask) ^ constant, in one instruction.
__device__ inline uint32_t insert_bits(uint32_t word, uint32_t mask, uint32_t constant) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(constant));
  return result;
}

// The bits of `inside` where the mask is set and those of `outside` elsewhere, in one instruction.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t inside, uint32_t outside) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(inside), "r"(outside), "r"(mask));
  return result;
}

// Byte i of each half of the word, as two signed 16-bit integers.
__device__ inline uint32_t sign_extended_bytes(uint32_t word, int i) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(i ? 0xb391 : 0xa280));
  return result;
}

}  // namespace dq
