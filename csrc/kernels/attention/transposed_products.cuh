// A half tile's two multiplications, as K Q^T and V^T P^T. The codes are on the instruction's long side, as weights are
// in the GEMM, and the 8 rows of queries fill its short side. That halves the multiplications and their accumulators,
// which leaves registers for two KV heads.
#pragma once

#include "attention/multistage_products.cuh"

namespace dq {

template <class Tile>
struct TransposedProducts : WarpProducts<Tile> {
  using Base = WarpProducts<Tile>;
  using T = typename Tile::T;
  using Base::kKeySteps, Base::kSpread, Base::kValueFeatures, Base::kValueGain, Base::lane, Base::unpack;
  using Scores = typename Base::Scores;  // laid out as any strip's, with constant second rows

  // For every 8 * kSpread features: kSpread adjacent ones, each of two adjacent rows.
  using Outputs = float[kValueFeatures / 4];

  static __device__ void multiply_keys(const char* queries, const char* stage, Scores& scores) {
    float transposed[kKeySteps][4] = {};
#pragma unroll
    for (int j = 0; j < kKeySteps; ++j) multiply_16_keys(queries, stage, j, transposed[j]);
#pragma unroll
    for (int block = 0; block < 2 * kKeySteps; ++block)
      transpose(transposed[block / 2] + block % 2 * 2, scores[0] + 4 * block);
  }

  static __device__ void multiply_values(const Scores& probabilities, const char* stage, Outputs& outputs) {
    constexpr int kVectors = kValueFeatures / (8 * kSpread), kGroups = Tile::scale_groups(kValueFeatures);
#pragma unroll
    for (int j = 0; j < kKeySteps; ++j) {
      uint32_t codes[4], operand[2];
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        if (vector % 2 == 0) Base::load_values(stage, j, vector, codes);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (vector % (kVectors / kGroups)) break;
          const int block = 2 * j + i;
          operand[i] =
              Base::times_value_scales(probabilities[0] + 4 * block, stage, vector * kGroups / kVectors, block);
        }
        const uint32_t first = codes[vector % 2 * 2], second = codes[vector % 2 * 2 + 1];
#pragma unroll
        for (int i = 0; i < kSpread; i += 2) {
          const uint32_t v[] = {unpack(first, i), unpack(first, i + 1), unpack(second, i), unpack(second, i + 1)};
          mma<T>(v, operand, outputs + 2 * (vector * kSpread + i));
        }
      }
    }
  }

  // The corrections of a lane's two rows of outputs come from the lanes that have those rows' scores.
  static __device__ void correct(Outputs& outputs, const float (&corrections)[1][2]) {
    const float own = corrections[0][0];
    if (!__any_sync(~0u, own != 1)) return;
    const float factors[] = {__shfl_sync(~0u, own, lane() % 4 * 8), __shfl_sync(~0u, own, lane() % 4 * 8 + 4)};
#pragma unroll
    for (int i = 0; i < kValueFeatures / 4; ++i) outputs[i] *= factors[i % 2];
  }

  // Writes the outputs to rows[row].outputs.
  template <class Rows>
  static __device__ void store(const Outputs& outputs, Rows& rows) {
#pragma unroll
    for (int i = 0; i < kValueFeatures / 4; ++i) {
      const int vector = i / (2 * kSpread), feature = (8 * vector + lane() / 4) * kSpread + i / 2 % kSpread;
      rows[lane() % 4 * 2 + i % 2].outputs[feature] = outputs[i] / kValueGain;
    }
  }

 private:
  static constexpr int kKeyGroups = Tile::scale_groups(Tile::kKeyFeatures);
  struct alignas(cute::gcd(4 * kKeyGroups, 16)) KeyScales {
    float of_group[kKeyGroups];
  };

  static __device__ void multiply_16_keys(const char* queries, const char* stage, int step, float (&scores)[4]) {
    constexpr int kVectors = Tile::kKeyFeatures / (8 * kSpread);
    const KeyScales scales[] = {key_scales(stage, 2 * step), key_scales(stage, 2 * step + 1)};
    uint32_t codes[4], q[4];
    float sums[4] = {};
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      if (vector % 2 == 0) Base::load_keys(stage, step, vector, codes);
      const uint32_t first = codes[vector % 2], second = codes[vector % 2 + 2];
#pragma unroll
      for (int i = 0; i < kSpread; i += 2) {
        const int at = vector * kSpread + i;  // the vector of the queries
        if (at % 4 == 0)
          load_matrices<4>(queries + lane_offset<Tile, typename Tile::Queries>(lane() % 8, at, lane() / 8), q);
        const uint32_t k[] = {unpack(first, i), unpack(second, i), unpack(first, i + 1), unpack(second, i + 1)};
        mma<T>(k, q + at % 4, sums);
      }
      if ((vector + 1) % (kVectors / kKeyGroups)) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[i] = fmaf(sums[i], scales[i / 2].of_group[vector * kKeyGroups / kVectors], scores[i]);
        sums[i] = 0;
      }
    }
  }

  // The scales of the lane's key, in the warp's `block`th run of 8 keys.
  static __device__ KeyScales key_scales(const char* stage, int block) {
    const char* own = stage + Tile::kKeyScalesAt + opaque((Base::first_key() + lane() / 4) * sizeof(KeyScales));
    return reinterpret_cast<const KeyScales*>(own)[8 * block];
  }

  // Transposes 8 x 8 accumulators. The instruction moves 16 bits, so it takes their two halves in turn.
  static __device__ void transpose(const float* from, float* to) {
    constexpr unsigned kLowHalves = 0x5410, kHighHalves = 0x7632;
    const auto moved = [&](unsigned halves) {
      uint32_t word = __byte_perm(__float_as_uint(from[0]), __float_as_uint(from[1]), halves);
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      return word;
    };
    const uint32_t low = moved(kLowHalves), high = moved(kHighHalves);
    to[0] = __uint_as_float(__byte_perm(low, high, kLowHalves));
    to[1] = __uint_as_float(__byte_perm(low, high, kHighHalves));
  }
};

}  // namespace dq
