// The online softmax of one strip: a running maximum and sum for each of a lane's two rows, in powers of two.
#pragma once

#include "attention/scores.cuh"
#include "common/warp.cuh"

namespace dq {

__device__ inline float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The value to subtract from a row's exponents: its maximum, or 0 before the row has seen a key, to avoid inf - inf.
__device__ inline float origin(float maximum) { return maximum == -kInfinity ? 0.f : maximum; }

// The factor that corrects a row's sums when its maximum rises to `raised`.
__device__ inline float correction(float maximum, float raised) { return exp2_approx(maximum - origin(raised)); }

// Applies the corrections to the outputs. Late in a long row the maximum seldom rises, so with Lazy the warp first
// votes, and skips the multiplications if every correction is 1. For narrow heads the vote costs more than it saves.
template <bool Lazy, int Count>
__device__ void rescale(float (&values)[Count], const float (&corrections)[2]) {
  if (Lazy && !__any_sync(~0u, corrections[0] != 1 || corrections[1] != 1)) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] *= corrections[row_of(i)];
}

// Accumulators of 16 keys are laid out as the A operand of the next multiplication.
template <class T, int Count>
__device__ void to_operand(const float (&values)[Count], uint32_t (&operand)[Count / 8][4]) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i)
    operand[i / 4][i % 4] = bit_cast<uint32_t>(narrow<T>(values[2 * i], values[2 * i + 1]));
}

struct Softmax {
  float maxima[2] = {-kInfinity, -kInfinity};
  float sums[2] = {};  // of this lane's keys only, until `finish`

  // Raises the maxima to those of these logits, and says what to multiply the earlier output by. A lane has no say in
  // the rows for which it `abstains`.
  template <int Count>
  __device__ void raise(const float (&scores)[Count], float to_log2, float (&corrections)[2],
                        const bool (&abstains)[2] = {}) {
    float largest[2][2] = {{scores[0], scores[1]}, {scores[2], scores[3]}};
#pragma unroll
    for (int i = 4; i < Count; ++i) largest[row_of(i)][i % 2] = fmaxf(largest[row_of(i)][i % 2], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float maximum = fmaxf(largest[row][0], largest[row][1]);
      if (abstains[row]) maximum = -kInfinity;
      maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 1));
      maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 2));
      maximum = fmaxf(maxima[row], __fmul_ru(maximum, to_log2));  // rounded up, so that its probability is at most 1
      corrections[row] = correction(maxima[row], maximum);
      maxima[row] = maximum;
      sums[row] *= corrections[row];
    }
  }

  // Turns logits into unnormalized probabilities, and gives the corrections.
  template <int Count>
  __device__ void update(float (&scores)[Count], float to_log2, float (&corrections)[2]) {
    raise(scores, to_log2, corrections);
    const float origins[] = {origin(maxima[0]), origin(maxima[1])};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      scores[i] = exp2_approx(fmaf(scores[i], to_log2, -origins[row_of(i)]));
      sums[row_of(i)] += scores[i];
    }
  }

  // The same without looking for the maxima, which need only be close enough for float16 to hold the probabilities.
  // If a sum shows an overflow, this raises them, multiplies the corrections by its own, does the block again and
  // returns true.
  template <class T, int Count>
  __device__ bool update_lazily(const float (&scores)[Count], float to_log2, uint32_t (&probabilities)[Count / 8][4],
                                float (&corrections)[2]) {
    float added[2];
    const auto exponentiate = [&](const float (&origins)[2]) {
      float powers[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        powers[i] = exp2_approx(fmaf(scores[i], to_log2, -origins[row_of(i)]));
        added[row_of(i)] = key_of(i) == 0 ? powers[i] : added[row_of(i)] + powers[i];
      }
      to_operand<T>(powers, probabilities);
    };
    exponentiate(maxima);  // a maximum of -inf gives inf or NaN, and neither fits
    constexpr float kLargestSum = 32768;
    const bool fits[] = {added[0] <= kLargestSum, added[1] <= kLargestSum};
    const bool overflows = __any_sync(~0u, !(fits[0] & fits[1]));
    if (overflows) {
      float own[2];
      raise(scores, to_log2, own, fits);  // rows that fit stay, so that no row's bits depend on the rows beside it
      corrections[0] *= own[0], corrections[1] *= own[1];
      exponentiate({origin(maxima[0]), origin(maxima[1])});
    }
    sums[0] += added[0], sums[1] += added[1];
    return overflows;
  }

  // Gives the factor that normalizes a row's output, and the row's log-sum-exp: 0 and -inf for a row without keys.
  // A sink of -inf means no sink.
  __device__ void finish(int row, float sink, float& factor, float& lse) const {
    float sum = warp_sum<4>(sums[row]);
    const float from = origin(fmaxf(maxima[row], sink * kLog2e)), weight = exp2_approx(maxima[row] - from);
    sum = fmaf(sum, weight, exp2_approx(sink * kLog2e - from));
    factor = sum == 0 ? 0.f : __fdividef(weight, sum);
    lse = (from + __log2f(sum)) * kLn2;
  }
};

}  // namespace dq
