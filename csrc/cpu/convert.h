// Runs of float16, bfloat16 or float32 values, to and from float. Branch-free, so that compilers vectorize the loops.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "operands.h"

// Inlined code takes on the instruction set of its caller.
#define DQ_INLINE inline __attribute__((always_inline))

namespace dq::cpu {

using std::bit_cast;

// A ?: would become a branch wherever one side holds floating-point arithmetic.
DQ_INLINE int32_t choose(bool condition, int32_t yes, int32_t no) { return no ^ ((yes ^ no) & -int32_t(condition)); }

constexpr int32_t kInfinity = 0x7f800000;
constexpr int32_t kRebias = (127 - 15) << 23;  // between the exponents of float32 and float16

DQ_INLINE float from_float16(uint16_t bits) {
  const int32_t magnitude = bits & 0x7fff;
  const int32_t normal = ((magnitude << 13) + kRebias) | choose(magnitude >= 0x7c00, kInfinity, 0);
  const int32_t subnormal = bit_cast<int32_t>(float(magnitude) * 0x1p-24f);
  return bit_cast<float>(uint32_t(bits & 0x8000) << 16 | choose(magnitude < 0x400, subnormal, normal));
}

DQ_INLINE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

// Drops the low bits, rounding to nearest and ties to even.
DQ_INLINE int32_t round_off(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

DQ_INLINE uint16_t to_float16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const int32_t magnitude = bits & 0x7fffffff;
  const int32_t normal = std::min(round_off(magnitude - kRebias, 13), 0x7c00);
  // The last place of 0.5 is worth 2^-24, as is a subnormal's, so the adder does the rounding.
  const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<int32_t>(0.5f);
  const int32_t number = choose(magnitude < bit_cast<int32_t>(0x1p-14f), subnormal, normal);
  return (bits >> 16 & 0x8000) | choose(magnitude > kInfinity, 0x7e00, number);
}

DQ_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return choose(int32_t(bits & 0x7fffffff) > kInfinity, 0x7fc0, round_off(bits, 16));
}

template <class T>
DQ_INLINE T read(const char* array, int64_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof value);
  return value;
}

DQ_INLINE void widen(const char* __restrict from, FloatType dtype, int count, float* __restrict to,
                     int64_t stride = 1) {
  if (dtype == FloatType::kF16) {
    for (int i = 0; i < count; ++i) to[i] = from_float16(read<uint16_t>(from, i * stride));
  } else if (dtype == FloatType::kBf16) {
    for (int i = 0; i < count; ++i) to[i] = from_bfloat16(read<uint16_t>(from, i * stride));
  } else {
    for (int i = 0; i < count; ++i) to[i] = read<float>(from, i * stride);
  }
}

DQ_INLINE void narrow(const float* from, int count, FloatType dtype, void* to) {
  if (dtype == FloatType::kF16) {
    for (int i = 0; i < count; ++i) static_cast<uint16_t*>(to)[i] = to_float16(from[i]);
  } else if (dtype == FloatType::kBf16) {
    for (int i = 0; i < count; ++i) static_cast<uint16_t*>(to)[i] = to_bfloat16(from[i]);
  } else {
    std::memcpy(to, from, count * sizeof(float));
  }
}

}  // namespace dq::cpu
