// The number types, and pairs of 16-bit floats in one register.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/std/cstdint>
#include <cute/util/type_traits.hpp>

#include "common/float_type.h"

namespace dq {

using cuda::std::int64_t;
using cuda::std::int8_t;
using cuda::std::uint16_t;
using cuda::std::uint32_t;
using cuda::std::uint64_t;
using cuda::std::uint8_t;

using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;

enum class e4m3 : uint8_t;  // only tensor cores compute with these
enum class e5m2 : uint8_t;

template <class T>
constexpr bool kIsF16 = cute::is_same_v<T, f16>;

template <class T>
using Pair = cute::conditional_t<kIsF16<T>, __half2, cute::conditional_t<sizeof(T) == 2, __nv_bfloat162, float2>>;

template <class To, class From>
__device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

__device__ inline float2 widen(__half2 pair) { return __half22float2(pair); }
__device__ inline float2 widen(__nv_bfloat162 pair) { return __bfloat1622float2(pair); }
__device__ inline float2 widen(float2 pair) { return pair; }

template <class T>
__device__ Pair<T> narrow(float first, float second) {
  if constexpr (kIsF16<T>) return __floats2half2_rn(first, second);
  else return __floats2bfloat162_rn(first, second);
}

// For small inputs, such as a bias, whose type is not worth a kernel variant.
__device__ inline float load_float(const void* values, FloatType type, int64_t index) {
  if (type == FloatType::kF32) return static_cast<const float*>(values)[index];
  const uint16_t bits = static_cast<const uint16_t*>(values)[index];
  return type == FloatType::kF16 ? float(bit_cast<f16>(bits)) : float(bit_cast<bf16>(bits));
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace dq
