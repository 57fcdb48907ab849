// Reads a token's 16-bit activations, eight at a time.
#pragma once

#include "common/numeric.cuh"

namespace dq {

// Elements 8 * vector and on of a row, with zeros past its end.
__device__ inline uint4 load_padded(const uint16_t* row, int length, int vector) {
  const uint16_t* source = row + 8 * vector;
  if (8 * vector + 8 <= length && reinterpret_cast<uint64_t>(source) % 16 == 0) {
    return *reinterpret_cast<const uint4*>(source);
  }
  uint16_t values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = 8 * vector + i < length ? source[i] : 0;
  return bit_cast<uint4>(values);
}

// The same in an act-order weight's order. A column of -1 is padding.
__device__ inline uint4 load_reordered(const uint16_t* row, int length, const int* columns, int vector) {
  struct alignas(16) Columns {
    unsigned each[8];
  };
  const Columns from = reinterpret_cast<const Columns*>(columns)[vector];
  uint16_t values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = from.each[i] < length ? row[from.each[i]] : 0;
  return bit_cast<uint4>(values);
}

}  // namespace dq
