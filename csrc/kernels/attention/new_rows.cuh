// Queries, and new keys and values, on their way in: given their rotary embedding, and for a cache quantized.
//
// A thread takes a piece of 8 features, and adjacent threads take a row. Whole warps call these functions together.
#pragma once

#include "attention/hadamard.cuh"

namespace dq {

// The threads to a row. Those of an int8 row agree on its scale by shuffles, and so are a power of two.
constexpr int row_threads(int bits, int features) {
  int power = 1;
  while (power < features / 8) power *= 2;
  return bits == 8 ? power : features / 8;
}

template <class T>
__device__ float2 floats_of(uint32_t pair) {
  if constexpr (kIsF16<T>) return widen(bit_cast<Pair<T>>(pair));
  else return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

template <class T>
struct alignas(16) Piece {
  uint32_t words[4];

  static __device__ Piece load(const T* from, bool wanted) {
    return bit_cast<Piece>(wanted ? *reinterpret_cast<const uint4*>(from) : uint4{});
  }

  static __device__ Piece rounded(const float (&x)[8]) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < 4; ++i) piece.words[i] = bit_cast<uint32_t>(narrow<T>(x[2 * i], x[2 * i + 1]));
    return piece;
  }
};

// One of a request's rows in global memory.
struct NewRow {
  enum Kind { kQuery, kKey, kValue, kNone } kind;
  int token, head;

  __device__ bool is_key_or_value() const { return kind == kKey || kind == kValue; }

  __device__ int features(const Attention& p) const {
    return kind == kNone ? 0 : kind == kValue ? p.v_features : p.k_features;
  }

  __device__ int64_t position(const Attention& p, const Request& request) const {
    return int64_t(request.cached) + (kind != kQuery || p.queries_advance ? token : 0);
  }

  __device__ const char* address(const Attention& p, const Request& request) const {
    if (kind == kQuery) return p.q + p.q_strides.of(request.q_outer, request.first_query + token, head);
    if (kind == kKey) return p.new_k + p.new_k_strides.of(request.index, token, head);
    return p.new_v + p.new_v_strides.of(request.index, token, head);
  }

  // Only a key or value within the capacity has a place in the cache.
  __device__ Place place(const Attention& p, const Request& request) const {
    const int64_t at = position(p, request);
    return is_key_or_value() && at >= 0 && at < p.capacity ? request.place_at(p, at) : Place{-1, 0};
  }
};

// Where the rotary tables' row for a position starts.
__device__ inline int64_t angles_at(const Attention& p, int64_t position) {
  return int64_t(clamp(position, 0, p.rotary_positions - 1)) * p.rotary_pairs;
}

// Where a row's piece from `feature` on is read, and its angles.
struct PieceSource {
  const char* own;  // null past the row's end
  int64_t angle;
  int to_other;  // how far the halves of the rotary features lie apart, negative in the second; 0 if it does not turn

  PieceSource() = default;

  __device__ PieceSource(const Attention& p, const Request& request, const NewRow& row, int feature) {
    const int pairs = p.rotary_pairs, second = feature >= pairs;
    own = feature < row.features(p) ? row.address(p, request) + 2 * feature : nullptr;
    angle = angles_at(p, row.position(p, request)) + (p.interleaved ? feature / 2 : feature - second * pairs);
    to_other = !p.cos || row.kind > NewRow::kKey || feature >= 2 * pairs ? 0 : second ? -pairs : pairs;
  }
};

// A piece and all that its rotary embedding needs. The loads are the same for both pairings, so that they are in
// flight together: an append's time is nearly all latency.
template <class T>
class LoadedPiece {
 public:
  __device__ LoadedPiece(const Attention& p, const PieceSource& source) : source_(source) {
    const T* from = reinterpret_cast<const T*>(source.own);
    own_ = Piece<T>::load(from, from);
    other_ = Piece<T>::load(from + source.to_other, source.to_other);
    cos_ = Piece<T>::load(static_cast<const T*>(p.cos) + (source.angle & -8), source.to_other);
    sin_ = Piece<T>::load(static_cast<const T*>(p.sin) + (source.angle & -8), source.to_other);
  }

  __device__ Piece<T> embedded(const Attention& p) const {
    if (source_.to_other == 0) return own_;
    Piece<T> turned;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // For two features: their angles' cosines and sines, and their partners, negated if those come second.
      uint32_t cos = cos_.words[i], sin = sin_.words[i];
      uint32_t other = other_.words[i] ^ (source_.to_other > 0 ? 0x80008000 : 0);
      if (p.interleaved) {
        const auto twice = [&](const Piece<T>& angles) {
          return __byte_perm(source_.angle & 4 ? angles.words[2 + i / 2] : angles.words[i / 2], 0,
                             i % 2 ? 0x3232 : 0x1010);
        };
        cos = twice(cos_), sin = twice(sin_), other = __byte_perm(own_.words[i], 0, 0x1032) ^ 0x8000;
      }
      const float2 x = floats_of<T>(own_.words[i]), y = floats_of<T>(other), c = floats_of<T>(cos),
                   s = floats_of<T>(sin);
      turned.words[i] = bit_cast<uint32_t>(narrow<T>(fmaf(x.x, c.x, y.x * s.x), fmaf(x.y, c.y, y.y * s.y)));
    }
    return turned;
  }

 private:
  const PieceSource source_;
  Piece<T> own_, other_, cos_, sin_;
};

// The piece in float32, turned as a quantized cache's contents are.
template <class T>
__device__ void as_in_cache(const Attention& p, const Piece<T>& piece, float (&x)[8]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x[2 * i] = floats_of<T>(piece.words[i]).x, x[2 * i + 1] = floats_of<T>(piece.words[i]).y;
  if (p.rotated) hadamard(x);
}

// The scale of the features that Lanes adjacent lanes hold. A NaN makes it NaN, so that it is not silently lost.
template <int Bits, int Lanes>
__device__ float scale_of(const float (&x)[8]) {
  const auto larger = [](float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  };
  float high = x[0], negated_low = -x[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) high = larger(high, x[i]), negated_low = larger(negated_low, -x[i]);
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    high = larger(high, __shfl_xor_sync(~0u, high, distance));
    negated_low = larger(negated_low, __shfl_xor_sync(~0u, negated_low, distance));
  }
  // In int4 the value of the largest magnitude gets code 0, which puts all 16 codes to use.
  return Bits == 8 ? larger(high, negated_low) / 127 : (high >= negated_low ? high : -negated_low) / -8;
}

// Writes a piece of a key or value to the cache, quantized if Bits is under 16. Other rows have no place there.
template <int Bits, int RowThreads, class T>
__device__ void append_piece(const Attention& p, const NewRow& row, const Place& place, int feature,
                             const Piece<T>& piece) {
  const bool key = row.kind == NewRow::kKey, wanted = place.present(p) && feature < row.features(p);
  const auto at = [&](char* base, const Strides& strides) {
    return base + strides.of(place.outer, place.inner, row.head);
  };
  char* const to = (key ? at(p.k, p.k_strides) : at(p.v, p.v_strides)) + feature / 8 * Bits;
  if constexpr (Bits == 16) {
    if (wanted) *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(piece);
  } else {
    constexpr int kMiddle = 1 << (Bits - 1), kLanes = Bits == 4 ? kInt4Group / 8 : RowThreads;
    float x[8];
    as_in_cache(p, piece, x);
    const float scale = scale_of<Bits, kLanes>(x);
    if (!wanted) return;
    cute::conditional_t<Bits == 4, uint32_t, uint64_t> codes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int steps = scale == 0 ? 0 : max(-kMiddle, min(__float2int_rn(x[i] / scale), kMiddle - 1));
      codes |= decltype(codes)(steps + kMiddle) << Bits * i;
    }
    *reinterpret_cast<decltype(codes)*>(to) = codes;
    char* const scales = key ? at(p.k_scales, p.k_scale_strides) : at(p.v_scales, p.v_scale_strides);
    if (feature % (8 * kLanes) == 0) reinterpret_cast<float*>(scales)[feature / (8 * kLanes)] = scale;
  }
}

}  // namespace dq
