// How a finished piece leaves the persistent kernel.
//
// The tensor cores idle while the consumers write their results, so those do as little as they can. One other warp
// fetches every scale, bias and residual into shared memory beforehand, and stores the results afterwards.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "gemm/epilogue.cuh"
#include "gemm/sm90_mainloop.cuh"
#include "gemm/tile_schedule.cuh"
#include "gemm/token_scales.cuh"

namespace dq {

template <class Tile>
class PieceOutputs {
  using F = typename Tile::F;
  using T = typename F::Output;
  static constexpr int kPanels = Tile::kTeams * Tile::kPanels, kOutputPanels = kPanels >> Tile::kGated;
  static constexpr int kTeamPanels = kOutputPanels / Tile::kTeams, kUnitBlocks = Tile::kUnitTokens / 16;

 public:
  // Run by a whole warp. It brings the scales and biases for `work`, whose tokens start at `first_token`.
  __device__ void fetch_factors(const Problem& p, const Work& work, int first_token) {
    const int lane = threadIdx.x % 32;
    if constexpr (F::kRounded) {
#pragma unroll 1
      for (int i = lane; i < Tile::kTokens; i += 32) token_scales_[i] = scales_after_codes(p)[first_token + i];
    }
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      const int channel = first_channel(work, panel >> Tile::kGated) + lane / 8 * 16 + lane % 8;
      const float2 first = load_biases(p, work.expert, channel), second = load_biases(p, work.expert, channel + 8);
      const ChannelScales<F> scales(p.records, p.records_per_panel, stored_panel(p, work, kPanels, panel), lane);
      rows_[panel][lane] = {scales.load(),
                            Tile::kGated && panel % 2 ? float2{first.y, second.y} : float2{first.x, second.x}};
    }
  }

  static __device__ int bytes(const Piece& piece) { return kOutputPanels * piece.units * sizeof(boxes_[0][0]); }

  // Calls copy(box, channel, token) for each box of results.
  template <class Copy>
  __device__ void for_each_box(const Work& work, const Piece& piece, Copy copy) {
#pragma unroll 1
    for (int i = 0; i < kOutputPanels * piece.units; ++i) {
      const int panel = i % kOutputPanels, unit = i / kOutputPanels;
      copy(boxes_[panel][unit], first_channel(work, panel), (piece.first_unit + unit) * Tile::kUnitTokens);
    }
  }

  // Run by a consumer team. Each step is a pass over the sums, so that one branch skips an absent bias or residual.
  // The other kernels add 0 in their place, which turns -0 into 0. So does this, where it costs nothing.
  template <int Units>
  __device__ void write(const Problem& p, typename Tile::Mma& mma, int team) {
    constexpr int kSums = Units * Tile::kUnitTokens / 2;
    const Rows(*own)[32] = rows_ + team * Tile::kPanels;
    const int rows = lane_rows(team_strip());
    if constexpr (F::kRounded) scale_tokens<kSums>(mma.sums);
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const float2 factors = product(mma.final_factors(panel), own[panel][rows].scales);
#pragma unroll
      for (int i = 0; i < kSums; ++i) mma.sums[panel][i] = fmaf(mma.sums[panel][i], of_row(factors, i), 0.f);
    }
    if (p.bias) {
#pragma unroll
      for (int i = 0; i < Tile::kPanels * kSums; ++i) {
        float& sum = mma.sums[i / kSums][i % kSums];
        sum = __fadd_rn(sum, of_row(own[i / kSums][rows].biases, i));
      }
    }
    // An activation needs registers, so it is applied block by block, as the stores free some.
    constexpr bool kActivates = Tile::kActivation != Activation::kNone;
    if (!kActivates && p.residual) {
      for_each_block<Units>(mma, team,
                            [](float* sums, const float* up, auto& row) { finish_block(sums, up, row, true); });
    }
    for_each_block<Units>(mma, team, [&](float* sums, const float* up, auto& row) {
      if constexpr (kActivates) finish_block(sums, up, row, p.residual);
      const auto pair = [&](int i) { return bit_cast<uint32_t>(narrow<T>(sums[2 * i], sums[2 * i + 1])); };
      cute::SM90_U16x8_STSM_T::copy(pair(0), pair(1), pair(2), pair(3), row);
    });
  }

  int next_units;  // of the piece after this one; 0 if there is none

 private:
  // For the two rows that a lane holds.
  struct alignas(16) Rows {
    float2 scales, biases;
  };

  static __device__ int first_channel(const Work& work, int panel) {
    return (work.channel_tile * kOutputPanels + panel) * kPanelRows;
  }

  template <int Count, class Sums>
  __device__ void scale_tokens(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float2 scales = reinterpret_cast<const float2*>(token_scales_)[i / 4 * 4 + threadIdx.x % 4];
#pragma unroll
      for (auto& panel : sums) panel[i] = __fmul_rn(panel[i], i % 2 ? scales.y : scales.x);
    }
  }

  // The sums are [channel, token]; ldmatrix and stmatrix transpose them, 16 channels by 16 tokens at a time.
  template <int Units, class Visit>
  __device__ void for_each_block(typename Tile::Mma& mma, int team, Visit visit) {
    const int lane = threadIdx.x % 32;
    char* corner =
        boxes_[team * kTeamPanels][0] + swizzled_offset(lane / 16 * 8 + lane % 8, team_strip() * 2 + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kTeamPanels * Units * kUnitBlocks; ++i) {
      const int panel = i / (Units * kUnitBlocks), block = i % (Units * kUnitBlocks);
      auto& row = *reinterpret_cast<cute::uint128_t*>(corner + panel * sizeof(boxes_[0]) + block * 16 * kRowBytes);
      visit(mma.sums[panel << Tile::kGated] + block * 8, mma.sums[Tile::kPanels - 1] + block * 8, row);
    }
  }

  static __device__ void finish_block(float* sums, const float* up, const cute::uint128_t& row, bool has_residual) {
    uint32_t pairs[4] = {};
    if (has_residual) cute::SM75_U16x8_LDSM_T::copy(row, pairs[0], pairs[1], pairs[2], pairs[3]);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 residuals = widen(bit_cast<Pair<T>>(pairs[i / 2]));
      sums[i] = finish(Tile::kActivation, Tile::kGated, sums[i], up[i], i % 2 ? residuals.y : residuals.x);
    }
  }

  Rows rows_[kPanels][32];
  float token_scales_[Tile::kTokens];
  alignas(8 * kRowBytes) char boxes_[kOutputPanels][Tile::kUnits][Tile::kUnitTokens * kRowBytes];
};

}  // namespace dq
