// The streaming GEMM inside a decode step, where it also does the work of the RMSNorm before or after it.
//
// A norm multiplies each feature by its gain, and each token by one over its root mean square. The GEMM that makes the
// norm's input applies the gains, and leaves each panel's sum of squares. The GEMM that takes the norm's output adds
// those up, and applies the token's factor to its finished sums.
#pragma once

#include "common/warp.cuh"
#include "gemm/sm90_stream.cuh"

namespace dq {

struct LinkedProblem {
  const float* squares;  // [tokens][chunks]; null if x needs no factor
  const bf16* gain;      // [width]; null if no norm follows
  bf16* weighted;        // [tokens][width]: the output times the gains
  float* out_squares;    // [tokens][panels]
  Problem gemm;
  float epsilon;
};

// What a StreamBlock does for the kernels around it.
template <class Tile>
class NormLinks {
  static_assert(cute::is_same_v<typename Tile::F::Output, bf16>, "float16 lacks the range for values not yet normed");
  static constexpr int kPanelLanes = kPanelRows / 4;  // of a TileWriter
  static constexpr int kTokenLanes = Tile::kConsumers >= 16 * Tile::kTokens ? 16 : 4;
  static_assert(kTokenLanes * Tile::kTokens <= Tile::kConsumers);

 public:
  // No kernel of a step writes weights. With more early steps, the first activations would queue behind them.
  static constexpr int kEarlySteps = 2;

  __device__ explicit NormLinks(const LinkedProblem& p) : p_(p) {}

  // A GEMM that finishes a norm lets the next kernel start at once, to set itself up and load its first weights.
  __device__ bool admits_early() const { return p_.squares; }

  __device__ void prefetch(const Work& work) const {
    if (threadIdx.x == 0 && p_.gain)
      prefetch_to_l2(p_.gain + work.channel_tile * Tile::kRows, tile_width(work) * sizeof(bf16));
  }

  // The block's barriers after its main loop put this before any call of `scaled`.
  __device__ void find_factors(const Work& work, float* factors) {
    factors_ = factors;
    if (!p_.squares) return;
    const int token = threadIdx.x / kTokenLanes, parts = p_.gemm.chunks;
    const float* squares = p_.squares + (work.first_token + token) * parts;
    float total = 0;
#pragma unroll 1
    for (int first = threadIdx.x % kTokenLanes; first < parts && token < work.tokens; first += 64) {
#pragma unroll
      for (int i = 0; i < 64; i += kTokenLanes) total += first + i < parts ? squares[first + i] : 0.f;
    }
    total = warp_sum<kTokenLanes>(total);
    if (token < work.tokens) factors[token] = rsqrtf(total * __frcp_rn(parts * kChunkColumns) + p_.epsilon);
  }

  __device__ void load_gains(int channel) {
    if (p_.gain && channel < p_.gemm.width) gains_ = *reinterpret_cast<const Four*>(p_.gain + channel);
  }

  __device__ float4 scaled(int token, float4 sums) const {
    const float factor = p_.squares ? factors_[token] : 1.f;
    return {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  }

  // The norm sees the output as it is stored, so that is rounded first.
  __device__ void pass_on(int64_t token, int channel, float4 values) const {
    if (!p_.gain) return;
    const Four stored = {narrow<bf16>(values.x, values.y), narrow<bf16>(values.z, values.w)};
    *reinterpret_cast<Four*>(p_.weighted + token * p_.gemm.width + channel) = {__hmul2(stored.low, gains_.low),
                                                                               __hmul2(stored.high, gains_.high)};
    const float2 low = widen(stored.low), high = widen(stored.high);
    const float own = low.x * low.x + low.y * low.y + high.x * high.x + high.y * high.y;
    const float squares = warp_sum<kPanelLanes>(own, 0xffffu << (threadIdx.x & kPanelLanes));
    if (channel % kPanelRows == 0) p_.out_squares[token * p_.gemm.panels + channel / kPanelRows] = squares;
  }

 private:
  struct alignas(8) Four {
    Pair<bf16> low, high;
  };

  __device__ int tile_width(const Work& work) const {
    return min(Tile::kRows, p_.gemm.width - work.channel_tile * Tile::kRows);
  }

  const LinkedProblem& p_;
  const float* factors_;
  Four gains_;
};

template <class Tile, class Planned>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    sm90_linked(const __grid_constant__ LinkedProblem p, const __grid_constant__ TensorMap x) {
  run_stream_block<Tile, Planned>(p.gemm, x, NormLinks<Tile>(p));
}

}  // namespace dq
