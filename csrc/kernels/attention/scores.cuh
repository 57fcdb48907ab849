// From q . k to logits: scale, soft cap, ALiBi and mask; and dropout on the probabilities.
//
// These work on one 16-row strip of accumulators, whose layout mma.sync and wgmma share. For every 8 keys a lane holds
// two adjacent keys of its first row, then the same two of the row 8 below.
#pragma once

#include "attention/work.cuh"

namespace dq {

// What a kernel is compiled to do. Each mode can also do what the modes before it do.
enum class Mode {
  kPlain,    // a positive scale, which is folded into the exponential
  kGeneral,  // any scale, soft cap, ALiBi
  kDropout,
  kProbabilities,  // writes the probabilities in place of an output, using an earlier launch's log-sum-exps
};

// The row (0 or 1) of a lane's accumulator, and its key counted from the lane's first key.
constexpr int row_of(int index) { return index / 2 % 2; }
constexpr int key_of(int index) { return index / 4 * 8 + index % 2; }

__device__ inline int first_key_of_lane() { return threadIdx.x % 4 * 2; }
__device__ inline int row_of_lane(int strip, int row) { return strip * 16 + row * 8 + threadIdx.x % 32 / 4; }

// Philox 4x32-10 (Salmon et al., 2011).
__device__ inline uint4 philox(uint4 counter, uint2 key) {
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t(counter.x) * 0xD2511F53u, b = uint64_t(counter.z) * 0xCD9E8D57u;
    counter = {uint32_t(b >> 32) ^ counter.y ^ key.x, uint32_t(b), uint32_t(a >> 32) ^ counter.w ^ key.y, uint32_t(a)};
    key = {key.x + 0x9E3779B9u, key.y + 0xBB67AE85u};
  }
  return counter;
}

template <Mode kMode>
class StripScores {
 public:
  __device__ void start(const Attention& p, const AttentionWork& work, int strip) {
    keys_ = work.request.keys;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Row row = work.row(p, row_of_lane(strip, i));
      positions_[i] = work.position(row.token);
      if (kMode >= Mode::kGeneral)
        slopes_[i] = p.slopes ? p.slopes[work.request.index * p.slope_stride + row.head] : 0.f;
      streams_[i] = work.request.index * p.heads + row.head;
    }
    if (kMode >= Mode::kDropout && p.seed) seed_ = *p.seed;
  }

  // The factor that turns a score, as `adjust` leaves it, into a base-2 exponent.
  static __device__ float to_log2(const Attention& p) { return kMode == Mode::kPlain ? p.scale * kLog2e : kLog2e; }

  template <int Count>
  __device__ void adjust(const Attention& p, float (&scores)[Count], int first_key) const {
    if constexpr (kMode >= Mode::kGeneral) {
      if (p.softcap > 0) {
        const float inside = __fdividef(p.scale, p.softcap);
#pragma unroll
        for (float& score : scores) score = tanh_approx(score * inside);
      }
      const float factor = p.softcap > 0 ? p.softcap : p.scale;
      const int key = first_key + first_key_of_lane();
      const float distances[] = {float(positions_[0] - key), float(positions_[1] - key)};
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        scores[i] = fmaf(scores[i], factor, -slopes_[row_of(i)] * fabsf(distances[row_of(i)] - key_of(i)));
      }
    }
  }

  // Hidden scores are replaced by -inf. Adding -inf would let a hidden key's NaN through.
  template <int Count>
  __device__ void mask(const Attention& p, float (&scores)[Count], int first_key) const {
    const int key = first_key + first_key_of_lane();
    // A bit for each of a row's scores, set for the keys before `end`. Testing bits is cheaper than comparing twice.
    static_assert(Count / 2 <= 32);
    const auto before = [](int end) {
      end = max(end, 0);
      return __funnelshift_lc(~0u, 0, end / 8 * 2 + min(end % 8, 2));
    };
    uint32_t seen[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int position = positions_[i];
      // Without this the compiler computes the bounds before the main loop, where they take up registers.
      asm volatile("" : "+r"(position));
      seen[i] = before(min(position, keys_ - 1 - p.right) + p.right + 1 - key);
      if (position > p.left) seen[i] &= ~before(position - p.left - key);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (!(seen[row_of(i)] >> (i / 4 * 2 + i % 2) & 1)) scores[i] = -kInfinity;
    }
  }

  // Calls drop(probability) for each dropped one. The choice depends on the seed, request, head, query and key
  // alone, not on the tile. One draw gives 16 bits to each of a lane's 8 keys out of 32.
  template <int Count, class Drop>
  __device__ void for_each_dropped(const Attention& p, float (&probabilities)[Count], int first_key, Drop drop) const {
    static_assert(Count % 16 == 0);
    const uint32_t threshold = __float2uint_rn(p.dropout * 65536);
#pragma unroll
    for (int draw = 0; draw < Count / 8; ++draw) {
      const int row = draw % 2, group = draw / 2;
      const uint4 bits =
          philox({streams_[row], uint32_t(positions_[row]), first_key / 32u + group, threadIdx.x % 4}, seed_);
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if ((words[i / 2] >> i % 2 * 16 & 0xffff) < threshold)
          drop(probabilities[group * 16 + i / 2 * 4 + row * 2 + i % 2]);
      }
    }
  }

 private:
  static __device__ float tanh_approx(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }

  int keys_, positions_[2];
  float slopes_[2];
  uint32_t streams_[2];
  uint2 seed_ = {};
};

}  // namespace dq
