// Hopper, latent attention (MLA) with many heads: the decode kernel, with wgmma for its two multiplications.
//
// 64 heads share each key, so arithmetic is the limit, not memory. Each of two warpgroups owns half of the values'
// features. Both compute all the scores: shared memory has no room left in which to exchange halves of them.
#pragma once

// clang-format off: it must come first, to switch CuTe's extra shapes on
#include "attention/sm90_products.cuh"
// clang-format on

#include "attention/sm80_attention.cuh"

namespace dq {

template <class Tile>
  requires(Tile::kWgmma)
struct WarpProducts<Tile> : ProductTypes<Tile> {
  using T = typename Tile::T;
  using Types = ProductTypes<Tile>;
  static_assert(Tile::kRows == 64 && Tile::kValuesInKeys && Tile::Keys::kAtomBytes == kRowBytes);

  // wgmma reads through the asynchronous proxy what cp.async wrote through the ordinary one.
  static __device__ void publish_stage() { cutlass::arch::fence_view_async_shared(); }

  static __device__ void multiply_keys(const char* queries, const char* stage, typename Types::Scores& scores) {
    start_keys<T>(*reinterpret_cast<const TmaTile<Tile::kRows, Tile::kKeyFeatures>*>(queries), 0,
                  *reinterpret_cast<const TmaTile<Tile::kKeys, Tile::kKeyFeatures>*>(stage), scores[0]);
    cute::warpgroup_wait<0>();
    pin(scores);
  }

  static __device__ void multiply_values(const typename Types::Scores& probabilities, const char* stage,
                                         typename Types::Outputs& outputs) {
    uint32_t operands[Tile::kKeys / 16][4];
    to_operand<T>(probabilities[0], operands);
    const auto* halves = reinterpret_cast<const TmaTile<Tile::kKeys, Types::kValueFeatures>*>(stage);
    start_values<T>(operands, halves[warp_index() / 4], outputs[0]);
    cute::warpgroup_wait<0>();
    pin(outputs);
  }
};

}  // namespace dq
