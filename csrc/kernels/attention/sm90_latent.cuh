// Hopper, latent attention (MLA) with many heads: the decode kernel, with wgmma for its two multiplications.
//
// 64 heads share each key, so arithmetic is the limit, not memory. Each of two warpgroups owns half of the values'
// features. While the first loads the next keys, the second computes the probabilities for both.
#pragma once

#include "attention/multistage_attention.cuh"
#include "attention/sm90_products.cuh"

namespace dq {

template <class Tile>
  requires(Tile::kWgmma)
class WarpAttention<Tile> {
  using T = typename Tile::T;
  using NamedBarrier = cutlass::arch::NamedBarrier;
  using Probabilities = uint32_t[Tile::kKeys / 16][4];
  static constexpr int kValueFeatures = Tile::kValueFeatures / 2;
  static_assert(Tile::kRows == 64 && Tile::kWarpsF == 2 && Tile::kValuesInKeys && Tile::Keys::kAtomBytes == kRowBytes);

  // What each thread of the second warpgroup passes to the thread of the same index in the first.
  struct Handover {
    uint4 probabilities[Tile::kKeys / 16][128];
    float4 softmax[128];
  };
  static_assert(sizeof(Handover) == Tile::kExchangeBytes);

 public:
  __device__ WarpAttention(const Attention& p, const AttentionWork& work, char* shared)
      : p_(p), work_(work), shared_(shared), unmasked_(work.unmasked(p)) {
    strip_.start(p, work, Tile::warp_q());
  }

  // cp.async writes through the generic proxy and wgmma reads through the asynchronous one, so a fence lies between.
  static __device__ void publish_stage() { cutlass::arch::fence_view_async_shared(); }

  template <class Load>
  __device__ void attend(const char* stage, int block, Load load_ahead) {
    const int half = warp_index() / 4;
    Probabilities probabilities;
    float corrections[2];
    if (half == 0) {
      load_ahead();
      receive(probabilities, corrections);
    } else {
      score(stage, block * Tile::kKeys, probabilities, corrections);
      send(probabilities);
    }
    rescale<Tile::kRescalesLazily>(outputs_, corrections);
    start_values<T>(probabilities, reinterpret_cast<const TmaTile<Tile::kKeys, kValueFeatures>*>(stage)[half],
                    outputs_);
    cute::warpgroup_wait<0>();
    pin(outputs_);
  }

  __device__ bool join_warps() const { return true; }

  template <class Out>
  __device__ void store(const Destination<Out>& to) const {
    store_strip<1>(p_, work_, to, Tile::warp_q(), softmax_, outputs_, Tile::warp_f() * kValueFeatures, 1.f);
  }

 private:
  __device__ void score(const char* stage, int first_key, Probabilities& probabilities, float (&corrections)[2]) {
    float scores[Tile::kKeys / 2];
    const SharedQueries queries(*reinterpret_cast<const TmaTile<Tile::kRows, Tile::kKeyFeatures>*>(shared_), 0);
    start_keys<T>(queries, *reinterpret_cast<const TmaTile<Tile::kKeys, Tile::kKeyFeatures>*>(stage), scores);
    cute::warpgroup_wait<0>();
    pin(scores);
    strip_.adjust(p_, scores, first_key);
    if (!unmasked_.contains(first_key, Tile::kKeys)) strip_.mask(p_, scores, first_key);
    softmax_.update(scores, strip_.to_log2(p_), corrections);
    to_operand<T>(scores, probabilities);
  }

  __device__ void send(const Probabilities& probabilities) const {
#pragma unroll
    for (int i = 0; i < Tile::kKeys / 16; ++i)
      handover().probabilities[i][threadIdx.x % 128] = bit_cast<uint4>(probabilities[i]);
    handover().softmax[threadIdx.x % 128] = bit_cast<float4>(softmax_);
    NamedBarrier::arrive(Tile::kThreads, 0);
  }

  __device__ void receive(Probabilities& probabilities, float (&corrections)[2]) {
    NamedBarrier::sync(Tile::kThreads, 0);
    const auto later = bit_cast<Softmax>(handover().softmax[threadIdx.x]);
#pragma unroll
    for (int i = 0; i < Tile::kKeys / 16; ++i) {
      const uint4 four = handover().probabilities[i][threadIdx.x];
      memcpy(probabilities[i], &four, sizeof(four));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) corrections[row] = correction(softmax_.maxima[row], later.maxima[row]);
    softmax_ = later;
  }

  __device__ Handover& handover() const { return *reinterpret_cast<Handover*>(shared_ + Tile::kExchangeAt); }

  const Attention& p_;
  const AttentionWork& work_;
  char* const shared_;
  const AttentionWork::Unmasked unmasked_;
  StripScores<Tile::kMode> strip_;
  Softmax softmax_;
  float outputs_[kValueFeatures / 2] = {};
};

}  // namespace dq
