// One warp's part of the multistage kernel: its scores, online softmax and outputs, a block of keys at a time.
#pragma once

#include "attention/output.cuh"
#include "attention/transposed_products.cuh"
#include "attention/warp_merge.cuh"

namespace dq {

template <class Tile>
class WarpAttention {
  using T = typename Tile::T;
  using Products = cute::conditional_t<Tile::kHalf, TransposedProducts<Tile>, WarpProducts<Tile>>;
  using Scores = typename Products::Scores;

 public:
  __device__ WarpAttention(const Attention& p, const AttentionWork& work, char* shared)
      : p_(p), work_(work), shared_(shared), unmasked_(work.unmasked(p)) {
#pragma unroll
    for (int i = 0; i < Tile::kStrips; ++i) strips_[i].start(p, work, strip(i));
  }

  // Attends to the block of keys in `stage`.
  __device__ void attend(const char* stage, int block) {
    const int first_key = block * Tile::kKeys + Tile::warp_k() * Tile::kWarpKeys;
    Scores scores = {};
    multiply_keys(stage, scores);
    adjust_and_mask(scores, first_key);
    if constexpr (Tile::kMode == Mode::kProbabilities) {
      for_each_strip([&](int i) { store_probabilities(i, scores[i], first_key); });
    } else {
      update_softmax(scores, first_key);
      Products::multiply_values(scores, stage, outputs_);
    }
  }

  // Hands the warp's part over to be merged with those of the warps that took other keys.
  __device__ void deposit(WarpPart<Tile>& part) const {
#pragma unroll
    for (int i = 0; i < WarpPart<Tile>::kRows / 8; ++i) {
      if (i > 0 && work_.tokens * p_.pack <= 8) break;
      auto& row = part.rows[row_of_lane(0, i)];
      const float sum = warp_sum<4>(softmax_[0].sums[i]);
      if (threadIdx.x % 4 == 0) row.own = {softmax_[0].maxima[i], sum};
      if constexpr (Tile::kHalf) Products::store(outputs_, part.rows);
      else store_row<Tile::kSpread>(row.outputs, true, Tile::kValueFeatures, outputs_[0], i, 1 / Products::kValueGain);
    }
  }

  template <class Out>
  __device__ void store(const Destination<Out>& to) {
    if constexpr (Tile::kQuantized) {
      if (p_.rotated) for_each_strip([&](int i) { hadamard_of_strip(outputs_[i]); });
    }
    const float gain = (Tile::kMode == Mode::kDropout ? 1 / (1 - p_.dropout) : 1.f) / Products::kValueGain;
    const int first_feature = Tile::warp_f() * Products::kValueFeatures;
    for_each_strip([&](int i) {
      store_strip<Tile::kSpread>(p_, work_, to, strip(i), softmax_[i], outputs_[i], first_feature, gain);
    });
  }

 private:
  static __device__ int strip(int i) { return Tile::warp_q() * Tile::kStrips + i; }

  template <class Visit>
  static __device__ void for_each_strip(Visit visit) {
#pragma unroll
    for (int i = 0; i < Tile::kStrips; ++i) visit(i);
  }

  __device__ void multiply_keys(const char* stage, Scores& scores) const {
    Products::multiply_keys(shared_, stage, scores);
    if constexpr (Tile::kWarpsF > 1) add_other_features(scores[0]);
  }

  __device__ void adjust_and_mask(Scores& scores, int first_key) {
    for_each_strip([&](int i) { strips_[i].adjust(p_, scores[i], first_key); });
    if (!unmasked_.contains(first_key, Tile::kWarpKeys)) {
      for_each_strip([&](int i) {
        // With several strips, recomputing the rows' positions here keeps them out of the main loop's registers.
        if constexpr (Tile::kStrips > 1) strips_[i].start(p_, work_, strip(i));
        strips_[i].mask(p_, scores[i], first_key);
      });
    }
  }

  // Turns the scores into probabilities, and rescales the outputs so far to the rows' new maxima.
  __device__ void update_softmax(Scores& scores, int first_key) {
    if constexpr (Tile::kHalf) clear_second_rows(scores[0]);
    float corrections[Tile::kStrips][2];
    for_each_strip([&](int i) {
      softmax_[i].update(scores[i], strips_[i].to_log2(p_), corrections[i]);
      if constexpr (Tile::kMode == Mode::kDropout)
        strips_[i].for_each_dropped(p_, scores[i], first_key, [](float& x) { x = 0; });
    });
    Products::correct(outputs_, corrections);
  }

  // Rows 8 to 15 of a half tile are unused. Making their scores constant lets the compiler drop their arithmetic.
  template <int Count>
  static __device__ void clear_second_rows(float (&scores)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) scores[i] = row_of(i) ? 0.f : scores[i];
  }

  // Sums the scores of the warps that divide the features. All add in the same order, so they get the same bits.
  template <int Count>
  __device__ void add_other_features(float (&scores)[Count]) const {
    auto* partial =
        reinterpret_cast<float4(*)[Count / 4][32]>(shared_ + Tile::kExchangeAt) + Tile::warp_q() * Tile::kWarpsF;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < Count; i += 4)
      partial[Tile::warp_f()][i / 4][lane] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Count * Tile::kWarpsF; i += 4) {
      const float4 four = partial[i / Count][i % Count / 4][lane];
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[i % Count + j] = i < Count ? values[j] : scores[i % Count + j] + values[j];
    }
  }

  template <int Count>
  __device__ void store_probabilities(int i, float (&scores)[Count], int first_key) const {
    const Request& request = work_.request;
    const Row rows[] = {work_.row(p_, row_of_lane(strip(i), 0)), work_.row(p_, row_of_lane(strip(i), 1))};
    float lse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t at = request.result_rows(p_).in_lse(p_.heads, rows[r].token, rows[r].head);
      lse[r] = rows[r].real ? origin(p_.lse[at]) : 0.f;
    }
#pragma unroll
    for (int j = 0; j < Count; ++j) scores[j] = exp2_approx((scores[j] - lse[row_of(j)]) * kLog2e);
    strips_[i].for_each_dropped(p_, scores, first_key, [](float& x) { x = -x; });
#pragma unroll
    for (int j = 0; j < Count; j += 2) {
      const Row& row = rows[row_of(j)];
      const int key = first_key + first_key_of_lane() + key_of(j);
      if (!row.real || row.token >= p_.probability_rows || key >= p_.probability_columns) continue;
      const int64_t line = (int64_t(request.index) * p_.heads + row.head) * p_.probability_rows + row.token;
      static_cast<Pair<T>*>(p_.probabilities)[(line * p_.probability_columns + key) / 2] =
          narrow<T>(scores[j], scores[j + 1]);
    }
  }

  const Attention& p_;
  const AttentionWork& work_;
  char* const shared_;
  const AttentionWork::Unmasked unmasked_;
  StripScores<Tile::kMode> strips_[Tile::kStrips];
  Softmax softmax_[Tile::kStrips];
  typename Products::Outputs outputs_ = {};
};

}  // namespace dq
