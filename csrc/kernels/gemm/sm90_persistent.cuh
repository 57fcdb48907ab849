// Hopper, many tokens: pairs of blocks stay on their SMs and walk through large tiles.
//
// The two blocks of a cluster take adjacent channels of the same tokens; each loads half of the activations and
// multicasts it to both. In a block, one warp loads weights and one activations, one moves the output (and residual) by
// TMA, and the consumers only multiply, so a tile is stored while the next is computed.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gemm/sm90_byte_mainloop.cuh"
#include "gemm/sm90_persistent_outputs.cuh"
#include "gemm/tile_weights.cuh"

namespace dq {

constexpr int kPair = 2;
constexpr int kAhead = 8;  // steps by which a narrow piece's prefetch runs ahead of its loads

// Each of Teams warpgroups multiplies Panels panels. A gated pair of panels gives one panel of output.
template <class Encoding, int Tokens, int Teams, int Panels, Activation Act, bool Gated, bool Routed>
struct PersistentTile {
  static_assert(Panels % 2 == 0 || !Gated, "a thread needs a channel's gate and up sums");
  using F = Encoding;
  static constexpr Activation kActivation = Act;
  static constexpr bool kGated = Gated, kRouted = Routed;
  static constexpr int kUnitTokens = Tokens % kUsualUnitTokens ? Tokens : kUsualUnitTokens;
  static_assert(!Routed || kUnitTokens == kUsualUnitTokens, "experts' rows start at multiples of the usual unit");
  static constexpr int kTokens = Tokens, kUnits = Tokens / kUnitTokens, kPanels = Panels;
  static constexpr int kTeams = Teams, kThreads = 128 * (kTeams + 1);
  static constexpr int kLoaderRegisters = F::kRounded ? 40 : 56;
  static constexpr int kConsumerRegisters = (512 - kLoaderRegisters) / Teams / 8 * 8;
  using Stage = dq::Stage<F, Tokens, kTeams * Panels, F::kRowChunks>;
  using Mma = Mainloop<F, Stage, Panels, F::kRowChunks, Scaling::kWeights>;
  using Schedule = cute::conditional_t<Routed, RoutedSchedule, TileSchedule<kUnits>>;
};

template <class Tile>
class PersistentBlock {
  using F = typename Tile::F;
  using Stage = typename Tile::Stage;
  using Outputs = PieceOutputs<Tile>;
  static constexpr int kUnitTokens = Tile::kUnitTokens, kBoxTokens = kUnitTokens / kPair;

 public:
  __device__ PersistentBlock(const PersistentProblem& problem, char* shared)
      : problem_(problem),
        p_(problem.gemm),
        outputs_(*reinterpret_cast<Outputs*>(shared)),
        stages_(reinterpret_cast<Stage*>(shared + sizeof(Outputs))),
        full_(reinterpret_cast<uint64_t*>(stages_ + p_.stages)),
        empty_(full_ + p_.stages),
        writable_(empty_ + p_.stages),
        written_(writable_ + 1) {}

  __device__ void init_barriers() const {
    if (threadIdx.x < p_.stages) {
      Barrier::init(full_ + threadIdx.x, 2);                          // for the weights and the activations
      Barrier::init(empty_ + threadIdx.x, kPair * Tile::kTeams * 4);  // a multicast overwrites both blocks' stages
    }
    if (threadIdx.x == 0) {
      Barrier::init(writable_, 1);
      Barrier::init(written_, 128 * Tile::kTeams);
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

  // Run by a whole warp. It fetches what a piece's sums lack, lets the teams write their results, and stores those.
  __device__ void move_outputs(const TensorMap& out, const TensorMap& residual) const {
    wait_for_previous_kernel();
    const bool copies = threadIdx.x % 32 == 0;
    auto schedule = make_schedule();
    uint32_t phase = 0;
    for (Piece piece = next_or_none(schedule), following; piece.units > 0; piece = following, phase ^= 1) {
      following = next_or_none(schedule);
      outputs_.fetch_factors(p_, work_of(piece), piece.first_unit * kUnitTokens);
      __syncwarp();
      if (copies) {
        outputs_.next_units = following.units;
        Barrier::arrive_and_expect_tx(writable_, p_.residual ? Outputs::bytes(piece) : 0);
        if (p_.residual) {
          outputs_.for_each_box(work_of(piece), piece, [&](char* box, int channel, int token) {
            cute::SM90_TMA_LOAD_2D::copy(&residual, writable_, kEvictNormal, box, channel, token);
          });
        }
        Barrier::wait(written_, phase);
        outputs_.for_each_box(work_of(piece), piece, [&](char* box, int channel, int token) {
          cute::SM90_TMA_STORE_2D::copy(&out, box, channel, token);
        });
        cute::tma_store_arrive();
        cute::tma_store_wait<0>();
      }
      __syncwarp();
    }
  }

  __device__ void consume(int team) const {
    Tile::Mma::prefetch(p_);
    wait_for_previous_kernel();
    typename Tile::Mma mma(p_);
    RingReader<Stage, kPair> ring(stages_, full_, empty_, p_.stages);
    auto schedule = make_schedule();
    uint32_t phase = 0;
    for (int units = next_or_none(schedule).units; units > 0; phase ^= 1) {
      with_units(units, [&]<int Units>() {
        mma.template run<Units * kUnitTokens>(ring, steps(), Slice{team * Tile::kPanels});
        Barrier::wait(writable_, phase);
        outputs_.template write<Units>(p_, mma, team);
      });
      units = __shfl_sync(~0u, outputs_.next_units, 0);  // the shuffle tells the compiler that all lanes agree
      cutlass::arch::fence_view_async_shared();
      Barrier::arrive(written_);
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

  static __device__ Piece next_or_none(typename Tile::Schedule& schedule) {
    return schedule.done() ? Piece{} : schedule.next();
  }

  __device__ int steps() const { return ceil_div(p_.chunks, Stage::kChunks); }
  static __device__ int rank() { return blockIdx.x % kPair; }
  __device__ auto make_schedule() const { return typename Tile::Schedule(problem_, blockIdx.x / kPair); }
  static __device__ Work work_of(const Piece& piece) { return {piece.channel_tile * kPair + rank(), piece.expert}; }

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
  static_assert(Planned::kStage == sizeof(typename Tile::Stage) && Planned::kEpilogue == sizeof(PieceOutputs<Tile>));
  const PersistentBlock<Tile> block(p, pinned_shared_memory());
  block.init_barriers();

  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Tile::kLoaderRegisters>();
    if (warp == 2) {
      block.move_outputs(out, residual);
    } else if (cute::elect_one_sync()) {
      if (warp == 0) block.load_weights();
      else if (warp == 1) block.load_activations(x, x_end);
    }
    leave_cluster();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Tile::kConsumerRegisters>();
    block.consume(warp / 4 - 1);
    leave_cluster();
  }
}

}  // namespace dq
