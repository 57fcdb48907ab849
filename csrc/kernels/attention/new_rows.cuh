// New keys and values on their way into a cache: rotated, quantized and written, each row by one warp.
#pragma once

#include "attention/problem.cuh"
#include "common/warp.cuh"

namespace dq {

// A row in global memory, with the rotary embedding that is applied as it is read.
template <class T>
struct RotatedRow {
  const T* row;
  const T *cos = nullptr, *sin = nullptr;
  int pairs = 0;
  bool interleaved = false;

  __device__ void rotate_to(const Attention& p, int64_t position) {
    if (!p.cos) return;
    const int64_t offset = int64_t(clamp(position, 0, p.rotary_positions - 1)) * p.rotary_pairs;
    cos = static_cast<const T*>(p.cos) + offset;
    sin = static_cast<const T*>(p.sin) + offset;
    pairs = p.rotary_pairs;
    interleaved = p.interleaved;
  }

  // One feature of the row, rotated. Its four loads are predicated, so that they are in flight together. Behind
  // branches each would wait for the one before, and an append's time is nearly all memory latency.
  __device__ T at(int feature, int features) const {
    const bool turns = feature < 2 * pairs, second = interleaved ? feature % 2 : feature >= pairs;
    const int pair = interleaved ? feature / 2 : feature - second * pairs, distance = interleaved ? 1 : pairs;
    const auto load = [](const T* from, bool wanted) {
      uint16_t bits = 0;
      asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b16 %0, [%1];}"
                   : "+h"(bits)
                   : "l"(from), "r"(int(wanted))
                   : "memory");
      return bit_cast<T>(bits);
    };
    const T own = load(row + feature, feature < features);
    const float other = load(row + feature + (second ? -distance : distance), turns);
    const T turned = fmaf(own, load(cos + pair, turns), (second ? other : -other) * float(load(sin + pair, turns)));
    return turns ? turned : own;
  }
};

// A row in a warp's registers: lane l holds features l, l + 32 and so on, and zeros past the end.
template <class T, int MostFeatures>
struct WarpRow {
  T values[MostFeatures / 32];

  __device__ WarpRow(const RotatedRow<T>& from, int features) {
#pragma unroll
    for (int i = 0; i < MostFeatures / 32; ++i) values[i] = from.at(32 * i + threadIdx.x % 32, features);
  }

  // Calls visit(feature, value).
  template <class Visit>
  __device__ void for_each(int features, Visit visit) const {
#pragma unroll
    for (int i = 0; i < MostFeatures / 32; ++i) {
      if (const int feature = 32 * i + threadIdx.x % 32; feature < features) visit(feature, values[i]);
    }
  }

  // Stores the row, quantized if Bits is under 16. A NaN makes its group's scale NaN, so that it is not silently lost.
  template <int Bits>
  __device__ void write(int features, char* to, char* scales) const {
    const int lane = threadIdx.x % 32;
    const auto code_of = [](float value, float scale) {
      constexpr int kMiddle = 1 << (Bits - 1);
      return scale == 0 ? kMiddle : clamp(int64_t(__float2int_rn(value / scale)) + kMiddle, 0, 2 * kMiddle - 1);
    };
    const auto or_nan = [](float scale, bool nan) { return __any_sync(~0u, nan) ? kInfinity - kInfinity : scale; };
    if constexpr (Bits == 16) {
      for_each(features, [&](int feature, T value) { reinterpret_cast<T*>(to)[feature] = value; });
    } else if constexpr (Bits == 8) {
      float largest = 0;
      bool nan = false;
      for_each(features, [&](int, float value) { largest = fmaxf(largest, fabsf(value)), nan |= isnan(value); });
      const float scale = or_nan(warp_max(largest) / 127, nan);
      for_each(features, [&](int feature, float value) { to[feature] = code_of(value, scale); });
      if (lane == 0) *reinterpret_cast<float*>(scales) = scale;
    } else {
      static_assert(kInt4Group == 32);
      for_each(features, [&](int feature, float value) {
        // The value of the largest magnitude gets code 0, which puts all 16 codes to use.
        const float high = warp_max(value), low = warp_max(-value);
        const float scale = or_nan((high >= low ? high : -low) / -8, isnan(value));
        const int code = code_of(value, scale), next = __shfl_down_sync(~0u, code, 1);
        if (lane % 2 == 0) to[feature / 2] = code | next << 4;
        if (lane == 0) reinterpret_cast<float*>(scales)[feature / kInt4Group] = scale;
      });
    }
  }
};

template <class T>
__device__ RotatedRow<T> rotated_query(const Attention& p, const Request& request, int token, int head) {
  RotatedRow<T> row = {reinterpret_cast<const T*>(p.q + p.q_strides.of(request.index, token, head))};
  row.rotate_to(p, int64_t(request.cached) + (p.queries_advance ? token : 0));
  return row;
}

// Writes a request's new key or value, unless it has no place in the cache.
template <class T, int Bits, int MostFeatures>
__device__ void append_row(const Attention& p, const Request& request, int token, int kv_head, bool key) {
  const int64_t position = int64_t(request.cached) + token;
  if (position < 0 || position >= p.capacity) return;
  const Place place = request.place_at(p, position);
  const int features = key ? p.k_features : p.v_features;
  const int64_t offset = (key ? p.new_k_strides : p.new_v_strides).of(request.index, token, kv_head);
  RotatedRow<T> from = {reinterpret_cast<const T*>((key ? p.new_k : p.new_v) + offset)};
  if (key) from.rotate_to(p, position);
  const WarpRow<T, MostFeatures> row(from, features);
  if (!place.present(p)) return;
  const auto at = [&](char* base, const Strides& strides) {
    return base + strides.of(place.outer, place.inner, kv_head);
  };
  row.template write<Bits>(features, key ? at(p.k, p.k_strides) : at(p.v, p.v_strides),
                           key ? at(p.k_scales, p.k_scale_strides) : at(p.v_scales, p.v_scale_strides));
}

}  // namespace dq
