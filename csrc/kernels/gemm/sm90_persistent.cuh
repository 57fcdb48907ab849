// Hopper, many tokens: pairs of blocks stay on their SMs and walk through large tiles.
//
// The two blocks of a cluster take adjacent channels of the same tokens; each loads half of the activations and
// multicasts it to both. In a block, one warp loads weights and one activations, one warp per consumer warpgroup moves
// its output (and residual) by TMA, and the consumers only multiply, so a tile is stored while the next is computed.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm75.hpp>

#include "gemm/epilogue.cuh"
#include "gemm/sm90_byte_mainloop.cuh"
#include "gemm/tile_schedule.cuh"
#include "gemm/tile_weights.cuh"
#include "gemm/token_scales.cuh"

namespace dq {

constexpr int kPair = 2, kBoxTokens = kUnitTokens / kPair;
constexpr int kAhead = 8;  // steps by which a narrow piece's prefetch runs ahead of its loads

// Each of two warpgroups multiplies Panels panels. A gated pair of panels gives one panel of output.
template <class Encoding, int Tokens, int Panels, Activation Act, bool Gated, bool Routed>
struct PersistentTile {
  static_assert(Panels % 2 == 0 || !Gated, "a thread needs a channel's gate and up sums");
  using F = Encoding;
  static constexpr Activation kActivation = Act;
  static constexpr bool kGated = Gated, kRouted = Routed;
  static constexpr int kUnits = Tokens / kUnitTokens, kPanels = Panels, kOutputPanels = Panels >> Gated;
  static constexpr int kTeams = 2, kThreads = 128 * (kTeams + 1);
  static constexpr int kConsumerRegisters = F::kRounded ? 232 : 224, kLoaderRegisters = 504 - 2 * kConsumerRegisters;
  using Stage = dq::Stage<F, Tokens, kTeams * Panels, F::kRowChunks>;
  using Outputs = char[kTeams][kOutputPanels][kUnits][kUnitTokens * kRowBytes];
  using Mma = Mainloop<F, Stage, Panels, F::kRowChunks, Scaling::kWeights>;
  using Schedule = cute::conditional_t<Routed, RoutedSchedule, TileSchedule<kUnits>>;
};

template <class Tile>
class PersistentBlock {
  using F = typename Tile::F;
  using T = typename F::Output;
  using Stage = typename Tile::Stage;
  using Outputs = typename Tile::Outputs;

 public:
  __device__ PersistentBlock(const PersistentProblem& problem, char* shared)
      : problem_(problem),
        p_(problem.gemm),
        outputs_(*reinterpret_cast<Outputs*>(shared)),
        stages_(reinterpret_cast<Stage*>(shared + sizeof(Outputs))),
        full_(reinterpret_cast<uint64_t*>(stages_ + p_.stages)),
        empty_(full_ + p_.stages),
        writable_(empty_ + p_.stages),
        written_(writable_ + Tile::kTeams) {}

  __device__ void init_barriers() const {
    if (threadIdx.x < p_.stages) {
      Barrier::init(full_ + threadIdx.x, 2);                          // for the weights and the activations
      Barrier::init(empty_ + threadIdx.x, kPair * Tile::kTeams * 4);  // a multicast overwrites both blocks' stages
    }
    if (threadIdx.x < Tile::kTeams) {
      Barrier::init(writable_ + threadIdx.x, 1);
      Barrier::init(written_ + threadIdx.x, 128);
    }
    cutlass::arch::fence_barrier_init();
    cluster_sync_shared();
  }

  // Run by one thread.
  __device__ void load_weights() const {
    auto schedule = make_schedule();
    if (!Tile::kRouted && !schedule.done()) {
      TileWeights<F, Stage>(p_, work_of(make_schedule().next())).prefetch(0, min(p_.prefetch_steps, steps()), *stages_);
    }
    wait_for_previous_kernel();
    admit_next_kernel();
    RingCursor cursor;
    while (!schedule.done()) {
      const Piece piece = schedule.next();
      const TileWeights<F, Stage> weights(p_, work_of(piece));
#pragma unroll 1
      for (int step = 0; step < steps(); ++step, cursor.advance(p_.stages)) {
        Stage& stage = stages_[cursor.slot];
        uint64_t* full = reserve(cursor, weights.bytes(step));
        weights.for_each_run(step, stage, [&](auto& to, const char* from, int bytes) {
          bulk_copy(to, from, bytes, full, kEvictNormal);
        });
        // A piece of few tokens uses up stages faster than memory refills them, so its weights go to L2 early.
        // Beside 8-bit activations this thread has no registers for that.
        if (!F::kRounded && piece.units < Tile::kUnits)
          weights.prefetch(step + kAhead, min(step + kAhead + 1, steps()), stage);
      }
    }
  }

  // Run by one thread. x_end's box holds just the last tokens; the stage's rows past them are stale, and never stored.
  __device__ void load_activations(const TensorMap& x, const TensorMap& x_end) const {
    wait_for_previous_kernel();
    RingCursor cursor;
    for (auto schedule = make_schedule(); !schedule.done();) {
      const Piece piece = schedule.next();
      const int first_token = piece.first_unit * kUnitTokens;
      const int tokens = min(piece.units * kUnitTokens, int(p_.tokens - first_token));
#pragma unroll 1
      for (int step = 0; step < steps(); ++step, cursor.advance(p_.stages)) {
        uint64_t* full = reserve(cursor, tokens * kRowBytes);
#pragma unroll 1
        for (int token = rank() * kBoxTokens; token < tokens; token += kUnitTokens) {
          cute::SM90_TMA_LOAD_MULTICAST_2D::copy(token + kBoxTokens <= tokens ? &x : &x_end, full, 0b11, kEvictNormal,
                                                 stages_[cursor.slot].x[0] + token * kRowBytes,
                                                 step * Stage::kChunks * kChunkColumns, first_token + token);
        }
      }
    }
    // The other block's last arrivals must land before this one exits.
#pragma unroll 1
    for (int i = 0; i < p_.stages; ++i, cursor.advance(p_.stages))
      Barrier::wait(empty_ + cursor.slot, cursor.phase ^ 1);
  }

  // Run by one thread. It loads any residual into the team's buffer, lets the team write its results there, and
  // stores them.
  __device__ void move_outputs(int team, const TensorMap& out, const TensorMap& residual) const {
    wait_for_previous_kernel();
    uint32_t phase = 0;
    for (auto schedule = make_schedule(); !schedule.done(); phase ^= 1) {
      const Piece piece = schedule.next();
      const auto for_each_box = [&](auto copy) {
#pragma unroll 1
        for (int i = 0; i < Tile::kOutputPanels * piece.units; ++i) {
          const int panel = i % Tile::kOutputPanels, unit = i / Tile::kOutputPanels;
          copy(outputs_[team][panel][unit], first_channel(piece, team, panel), (piece.first_unit + unit) * kUnitTokens);
        }
      };
      const int bytes = Tile::kOutputPanels * piece.units * kUnitTokens * kRowBytes;
      Barrier::arrive_and_expect_tx(writable_ + team, p_.residual ? bytes : 0);
      if (p_.residual) {
        for_each_box([&](char* box, int channel, int token) {
          cute::SM90_TMA_LOAD_2D::copy(&residual, writable_ + team, kEvictNormal, box, channel, token);
        });
      }
      Barrier::wait(written_ + team, phase);
      for_each_box(
          [&](char* box, int channel, int token) { cute::SM90_TMA_STORE_2D::copy(&out, box, channel, token); });
      cute::tma_store_arrive();
      cute::tma_store_wait<0>();
    }
  }

  __device__ void consume(int team) const {
    Tile::Mma::prefetch(p_);
    wait_for_previous_kernel();
    typename Tile::Mma mma(p_);
    RingReader<Stage, kPair> ring(stages_, full_, empty_, p_.stages);
    uint32_t phase = 0;
    for (auto schedule = make_schedule(); !schedule.done(); phase ^= 1) {
      const Piece piece = schedule.next();
      const auto channels = [&](int panel) {
        return channel_scales<F, Stage>(p_, work_of(piece), team * Tile::kPanels + panel, threadIdx.x / 32 % 4);
      };
#pragma unroll
      for (int i = 0; i < Tile::kPanels; ++i) channels(i).prefetch();
      const TokenScales<F> token_scales(p_, piece.first_unit * kUnitTokens);
      token_scales.prefetch(Stage::kTokens);
      with_units(piece.units, [&]<int Units>() {
        mma.template run<Units * kUnitTokens>(ring, steps(), Slice{team * Tile::kPanels});
        token_scales.template apply<Units * kUnitTokens>(mma.sums);
        float2 factors[Tile::kPanels], biases[Tile::kOutputPanels][2];
#pragma unroll
        for (int i = 0; i < Tile::kPanels; ++i) factors[i] = product(mma.final_factors(i), channels(i).load());
#pragma unroll
        for (int i = 0; i < 2 * Tile::kOutputPanels; ++i) {
          const int row = threadIdx.x / 32 % 4 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
          biases[i / 2][i % 2] = load_biases(p_, piece.expert, first_channel(piece, team, i / 2) + row);
        }
        Barrier::wait(writable_ + team, phase);
        write_outputs<Units>(mma, factors, biases, team);
      });
      cutlass::arch::fence_view_async_shared();
      Barrier::arrive(written_ + team);
    }
  }

 private:
  // Waits until a stage may be overwritten, and returns its barrier, which then expects so many more bytes.
  __device__ uint64_t* reserve(const RingCursor& cursor, int bytes) const {
    Barrier::wait(empty_ + cursor.slot, cursor.phase ^ 1);
    Barrier::arrive_and_expect_tx(full_ + cursor.slot, bytes);
    return full_ + cursor.slot;
  }

  // wgmma's width is part of the instruction, so each width of piece has a main loop of its own.
  template <int Units = Tile::kUnits, class Body>
  static __device__ void with_units(int units, Body body) {
    if (Units == 1 || units == Units) body.template operator()<Units>();
    else if constexpr (Units > 1) with_units<Units - 1>(units, body);
  }

  // The sums are [channel, token]; stmatrix transposes them, 16 channels by 16 tokens at a time.
  template <int Units>
  __device__ void write_outputs(const typename Tile::Mma& mma, const float2 (&factors)[Tile::kPanels],
                                const float2 (&biases)[Tile::kOutputPanels][2], int team) const {
    const int lane = threadIdx.x % 32, strip = threadIdx.x / 32 % 4;
    const int corner = swizzled_offset(lane / 16 * 8 + lane % 8, strip * 2 + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < Tile::kOutputPanels * Units * 4; ++i) {
      const int panel = i / (Units * 4), block = i % (Units * 4);
      const int own = panel << Tile::kGated, up = own + Tile::kGated;
      auto& row =
          reinterpret_cast<cute::uint128_t&>(outputs_[team][panel][block / 4][block % 4 * 16 * kRowBytes + corner]);
      uint32_t pairs[4] = {};
      if (p_.residual) cute::SM75_U16x8_LDSM_T::copy(row, pairs[0], pairs[1], pairs[2], pairs[3]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto value = [&](int index, float residual) {
          const auto biased = [&](int from, float bias) {
            return __fadd_rn(__fmul_rn(mma.sums[from][index], of_row(factors[from], index)), bias);
          };
          const float2 bias = biases[panel][j % 2];
          return finish(Tile::kActivation, Tile::kGated, biased(own, bias.x), biased(up, bias.y), residual);
        };
        const float2 residuals = widen(bit_cast<Pair<T>>(pairs[j]));
        const int index = block * 8 + j * 2;
        pairs[j] = bit_cast<uint32_t>(narrow<T>(value(index, residuals.x), value(index + 1, residuals.y)));
      }
      cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3], row);
    }
  }

  __device__ int steps() const { return ceil_div(p_.chunks, Stage::kChunks); }
  static __device__ int rank() { return blockIdx.x % kPair; }
  __device__ auto make_schedule() const { return typename Tile::Schedule(problem_, blockIdx.x / kPair); }
  static __device__ Work work_of(const Piece& piece) { return {piece.channel_tile * kPair + rank(), piece.expert}; }

  static __device__ int first_channel(const Piece& piece, int team, int panel) {
    return ((work_of(piece).channel_tile * Tile::kTeams + team) * Tile::kOutputPanels + panel) * kPanelRows;
  }

  const PersistentProblem& problem_;
  const Problem& p_;
  Outputs& outputs_;
  Stage* const stages_;
  uint64_t* const full_;
  uint64_t* const empty_;
  uint64_t* const writable_;
  uint64_t* const written_;
};

template <class Tile, class Planned>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    sm90_persistent(const __grid_constant__ PersistentProblem p, const __grid_constant__ TensorMap x,
                    const __grid_constant__ TensorMap x_end, const __grid_constant__ TensorMap out,
                    const __grid_constant__ TensorMap residual) {
  static_assert(Planned::kStage == sizeof(typename Tile::Stage) &&
                Planned::kEpilogue == sizeof(typename Tile::Outputs));
  const PersistentBlock<Tile> block(p, pinned_shared_memory());
  block.init_barriers();

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Tile::kLoaderRegisters>();
    if (cute::elect_one_sync()) {
      if (warp == 0) block.load_weights();
      else if (warp == 1) block.load_activations(x, x_end);
      else block.move_outputs(warp - 2, out, residual);
    }
    leave_cluster();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Tile::kConsumerRegisters>();
    block.consume(warp / 4 - 1);
    leave_cluster();
  }
}

}  // namespace dq
