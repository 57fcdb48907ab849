// A warp's two multiplications on one stage, Q K^T and P V, with mma.sync.
//
// Codes pass through ldmatrix as if they were 16-bit values and are unpacked in registers, as weights are. The codes
// are multiplied unscaled: a key's scale is applied to its float32 scores, and a value's scale to its probability.
#pragma once

#include "attention/multistage_tile.cuh"
#include "attention/softmax.cuh"
#include "common/code_converter.cuh"
#include "common/sm80.cuh"

namespace dq {

template <class Tile>
struct WarpProducts {
  using T = typename Tile::T;
  static constexpr int kValueFeatures = Tile::kValueFeatures / Tile::kWarpsF;
  static constexpr int kStrips = Tile::kStrips, kSpread = Tile::kSpread, kKeySteps = Tile::kWarpKeys / 16;
  using Scores = float[kStrips][Tile::kWarpKeys / 2];
  using Outputs = float[kStrips][kValueFeatures / 2];

  // A probability times a scale can be subnormal in float16, so it is multiplied by this gain, and the output divided.
  // A larger gain would overflow with the scale of float16's largest value.
  static constexpr float kValueGain = !Tile::kQuantized || !kIsF16<T> ? 1.f : Tile::kBits == 8 ? 64.f : 4.f;

  static __device__ void multiply_keys(const char* queries, const char* stage, Scores& scores)
    requires(!Tile::kQuantized)
  {
    constexpr int kSteps = Tile::kKeyFeatures / 16 / Tile::kWarpsF;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int step = Tile::warp_f() * kSteps + i;
      uint32_t q[kStrips][4];
      load_queries(queries, step, q);
#pragma unroll
      for (int j = 0; j < kKeySteps; ++j) {
        uint32_t k[4];
        load_keys(stage, j, 2 * step, k);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma<T>(q[strip], k, scores[strip] + 8 * j);
          mma<T>(q[strip], k + 2, scores[strip] + 8 * j + 4);
        }
      }
    }
  }

  static __device__ void multiply_values(const Scores& probabilities, const char* stage, Outputs& outputs)
    requires(!Tile::kQuantized)
  {
    uint32_t operands[kStrips][kKeySteps][4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) to_operand<T>(probabilities[strip], operands[strip]);
#pragma unroll
    for (int j = 0; j < kKeySteps; ++j) {
#pragma unroll
      for (int i = 0; i < kValueFeatures / 16; ++i) {
        uint32_t v[4];
        load_values(stage, j, Tile::warp_f() * kValueFeatures / 8 + 2 * i, v);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma<T>(operands[strip][j], v, outputs[strip] + 8 * i);
          mma<T>(operands[strip][j], v + 2, outputs[strip] + 8 * i + 4);
        }
      }
    }
  }

  static __device__ void multiply_keys(const char* queries, const char* stage, Scores& scores)
    requires(Tile::kQuantized)
  {
    constexpr int kVectors = Tile::kKeyFeatures / (8 * kSpread), kGroups = Tile::scale_groups(Tile::kKeyFeatures);
    uint32_t codes[kKeySteps][4];
    float sums[kStrips][2 * kKeySteps][4] = {};
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
#pragma unroll
      for (int j = 0; j < kKeySteps; ++j) {
        if (vector % 2 == 0) load_keys(stage, j, vector, codes[j]);
      }
#pragma unroll
      for (int step = 0; step < kSpread / 2; ++step) {
        uint32_t q[kStrips][4];
        load_queries(queries, vector * kSpread / 2 + step, q);
#pragma unroll
        for (int block = 0; block < 2 * kKeySteps; ++block) {
          const uint32_t word = codes[block / 2][block % 2 * 2 + vector % 2];
          const uint32_t k[] = {unpack(word, 2 * step), unpack(word, 2 * step + 1)};
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) mma<T>(q[strip], k, sums[strip][block]);
        }
      }
      if ((vector + 1) % (kVectors / kGroups)) continue;
#pragma unroll
      for (int i = 0; i < kStrips * 8 * kKeySteps; ++i) {
        const int strip = i % kStrips, index = i / kStrips;
        const float2 scales = scales_of<kGroups>(stage + Tile::kKeyScalesAt, vector * kGroups / kVectors, index / 4);
        float& sum = sums[strip][index / 4][index % 4];
        scores[strip][index] = fmaf(sum, index % 2 ? scales.y : scales.x, scores[strip][index]);
        sum = 0;
      }
    }
  }

  static __device__ void multiply_values(const Scores& probabilities, const char* stage, Outputs& outputs)
    requires(Tile::kQuantized)
  {
    constexpr int kVectors = kValueFeatures / (8 * kSpread), kGroups = Tile::scale_groups(kValueFeatures);
#pragma unroll
    for (int j = 0; j < kKeySteps; ++j) {
      uint32_t codes[4], operands[kStrips][4];
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        if (vector % 2 == 0) load_values(stage, j, vector, codes);
#pragma unroll
        for (int i = 0; i < 4 * kStrips; ++i) {
          if (vector % (kVectors / kGroups)) break;
          const float* pair = probabilities[i / 4] + 8 * j + i % 4 * 2;
          operands[i / 4][i % 4] = times_value_scales(pair, stage, vector * kGroups / kVectors, 2 * j + i % 4 / 2);
        }
#pragma unroll
        for (int i = 0; i < kSpread; ++i) {
          const uint32_t v[] = {unpack(codes[vector % 2 * 2], i), unpack(codes[vector % 2 * 2 + 1], i)};
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip)
            mma<T>(operands[strip], v, outputs[strip] + 4 * (vector * kSpread + i));
        }
      }
    }
  }

  static __device__ void correct(Outputs& outputs, const float (&corrections)[kStrips][2]) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) rescale<Tile::kRescalesLazily>(outputs[i], corrections[i]);
  }

 protected:
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int first_key() { return Tile::warp_k() * Tile::kWarpKeys; }

  static __device__ void load_queries(const char* queries, int step, uint32_t (&q)[kStrips][4]) {
    const int row = 16 * Tile::warp_q() * kStrips + lane() % 16;
    const char* corner = queries + lane_offset<Tile, typename Tile::Queries>(row, 2 * step, lane() / 16);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) load_matrices<4>(corner + Tile::Queries::rows_down(16 * i), q[i]);
  }

  // Loads two vectors of 8 keys, then the same two of the next 8.
  static __device__ void load_keys(const char* stage, int step, int vector, uint32_t (&k)[4]) {
    const int row = first_key() + lane() / 16 * 8 + lane() % 8;
    const char* corner = stage + lane_offset<Tile, typename Tile::Keys>(row, vector, lane() / 8 % 2);
    load_matrices<4>(corner + Tile::Keys::rows_down(16 * step), k);
  }

  // Loads one vector of 16 keys, transposed, then the next vector.
  static __device__ void load_values(const char* stage, int step, int vector, uint32_t (&v)[4]) {
    const char* corner =
        stage + lane_offset<Tile, typename Tile::Values>(first_key() + lane() % 16, vector, lane() / 16);
    load_transposed(corner + Tile::kValuesAt + Tile::Values::rows_down(16 * step), v);
  }

  // The scales of the lane's two keys, in the warp's `block`th run of 8 keys.
  template <int Groups>
  static __device__ float2 scales_of(const char* scales, int group, int block) {
    struct alignas(Groups % 2 ? 8 : 16) TwoKeys {
      float first[Groups], second[Groups];
    };
    const char* own = scales + opaque((first_key() / 2 + lane() % 4) * sizeof(TwoKeys));
    const TwoKeys& keys = reinterpret_cast<const TwoKeys*>(own)[4 * block];
    return {keys.first[group], keys.second[group]};
  }

  // Two probabilities of a row, each times its value's scale, as an operand.
  static __device__ uint32_t times_value_scales(const float* pair, const char* stage, int group, int block) {
    const float2 scales = scales_of<Tile::scale_groups(kValueFeatures)>(stage + Tile::kValueScalesAt, group, block);
    return bit_cast<uint32_t>(narrow<T>(pair[0] * kValueGain * scales.x, pair[1] * kValueGain * scales.y));
  }

  static __device__ uint32_t unpack(uint32_t word, int pair) {
    return bit_cast<uint32_t>(CodeConverter<T, Tile::kBits, false>{}(word, pair));
  }
};

}  // namespace dq
