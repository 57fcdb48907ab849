// Hopper, few tokens: each block streams one tile's weights once.
//
// One producer warp fills a ring of stages. Consumer warpgroups divide a stage over N and K, the blocks of a cluster
// divide K again, and the partial sums meet in (distributed) shared memory in a fixed order.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/sm90_byte_mainloop.cuh"
#include "gemm/tile_weights.cuh"
#include "gemm/token_scales.cuh"

namespace dq {

// Each of TeamsN x TeamsK warpgroups multiplies Panels panels by Chunks chunks of a stage.
template <class Encoding, int Tokens, int Panels, int Chunks, int TeamsN, int TeamsK, Scaling How, int Resident>
struct StreamTile {
  using F = Encoding;
  static constexpr int kTokens = Tokens, kRows = TeamsN * Panels * kPanelRows;
  static constexpr int kPanels = Panels, kChunks = Chunks, kTeamsN = TeamsN;
  static constexpr int kConsumers = 128 * TeamsN * TeamsK, kThreads = kConsumers + 32, kResident = Resident;
  using Stage = dq::Stage<F, Tokens, TeamsN * Panels, TeamsK * Chunks>;
  using Partials = dq::Partials<TeamsK, Tokens, kRows>;
  using Mma = Mainloop<F, Stage, Panels, Chunks, How>;
};

// What a block does for the kernels around it: here, nothing. sm90_linked.cuh has the alternative.
struct NoLinks {
  static constexpr int kEarlySteps = 0;  // whose weights are loaded while the kernel before still runs

  __device__ bool admits_early() const { return false; }
  __device__ void prefetch(const Work&) const {}
  __device__ void find_factors(const Work&, float*) const {}
  __device__ void load_gains(int) const {}
  __device__ float4 scaled(int, float4 sums) const { return sums; }
  __device__ void pass_on(int64_t, int, float4) const {}
};

template <class Tile>
class StreamBlock {
  using F = typename Tile::F;
  using Stage = typename Tile::Stage;
  using Partials = typename Tile::Partials;

 public:
  __device__ StreamBlock(const Problem& p, char* shared)
      : p_(p),
        stages_(reinterpret_cast<Stage*>(shared)),
        partials_(*reinterpret_cast<Partials*>(shared)),
        full_(reinterpret_cast<uint64_t*>(shared + max(p.stages * int(sizeof(Stage)), int(sizeof(Partials))))),
        empty_(full_ + p.stages),
        split_(blockIdx.x % p.splits),
        steps_(p, Stage::kChunks, split_) {}

  __device__ void prepare() const {
    if (threadIdx.x < p_.stages) {
      Barrier::init(full_ + threadIdx.x, 1);
      Barrier::init(empty_ + threadIdx.x, Tile::kConsumers / 32);
    }
    // The last stage may be loaded only in part. The activations are zero past the end of K, so stale codes and scales
    // do no harm there, unless a scale is NaN. A stage that has never been used could hold one, and so is cleared.
    if (Stage::kRecords > 1 && steps_.count <= p_.stages) {
      uint4* records = reinterpret_cast<uint4*>(stages_[steps_.count - 1].records);
#pragma unroll
      for (int i = 0; i < sizeof(Stage::records) / 16; i += Tile::kThreads) {
        if (i + threadIdx.x < sizeof(Stage::records) / 16) records[i + threadIdx.x] = {};
      }
    }
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  // For the experts' second GEMM, whose routes are final before it waits, because the first GEMM has waited for them.
  __device__ void prefetch_expert(unsigned tile) const {
    if (const Work work = locate(p_, tile); work.tokens > 0) prefetch({p_, work});
  }

  // One thread runs this, so that its addresses stay in the uniform registers from which bulk copies take them.
  // Only tile_tokens rows of x are loaded. The rest of a stage is stale, and reaches no sum that is stored.
  template <class Links>
  __device__ void produce(const Work& work, const TensorMap& x, const Links& links) const {
    const TileWeights<F, Stage> weights(p_, work);
    const int end = steps_.first + steps_.count, x_row = p_.x_stride ? work.first_token : 0;
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&x));
    if (!p_.routes) prefetch(weights);
    const uint64_t policy = p_.evict_weights ? kEvictFirst : kEvictNormal;
    const auto load_weights = [&](int step, Stage& stage, uint64_t* full) {
      Barrier::arrive_and_expect_tx(full, Stage::kRows * p_.tile_tokens * kRowBytes + weights.bytes(step));
      weights.for_each_run(step, stage,
                           [&](auto& to, const char* from, int bytes) { bulk_copy(to, from, bytes, full, policy); });
    };
    const int early = Links::kEarlySteps ? min(Links::kEarlySteps, min(p_.stages, steps_.count)) : 0;
#pragma unroll 1
    for (int slot = 0; slot < early; ++slot) load_weights(steps_.first + slot, stages_[slot], full_ + slot);
    wait_for_previous_kernel();
    if (links.admits_early()) admit_next_kernel();

    RingCursor cursor;
#pragma unroll 1
    for (int step = steps_.first; step < end; ++step, cursor.advance(p_.stages)) {
      Stage& stage = stages_[cursor.slot];
      uint64_t* full = full_ + cursor.slot;
      if (step >= steps_.first + p_.stages) Barrier::wait(empty_ + cursor.slot, cursor.phase ^ 1);
      if (!Links::kEarlySteps || step >= steps_.first + early) load_weights(step, stage, full);
#pragma unroll
      for (int i = 0; i < Stage::kRows; ++i) {
        const int column = (step * Stage::kChunks + i * F::kRowChunks) * kChunkColumns;
        cute::SM90_TMA_LOAD_2D::copy(&x, full, kEvictNormal, stage.x[i], column, x_row);
      }
    }
    admit_next_kernel();  // not earlier, or its prefetch would compete with this kernel's loads
  }

  template <class Links>
  __device__ void consume(const Work& work, int team, Links links) const {
    const int team_n = team % Tile::kTeamsN, team_k = team / Tile::kTeamsN;
    const int panel = team_n * Tile::kPanels, chunk = team_k * Tile::kChunks, strip = threadIdx.x / 32 % 4;
    Tile::Mma::prefetch(p_);
#pragma unroll
    for (int i = 0; i < Tile::kPanels; ++i) channel_scales<F, Stage>(p_, work, panel + i, strip).prefetch();
    links.prefetch(work);
    wait_for_previous_kernel();

    links.find_factors(work, reinterpret_cast<float*>(empty_ + p_.stages));
    const TokenScales<F> token_scales(p_, work.first_token);
    token_scales.prefetch(Tile::kTokens);
    typename Tile::Mma mma(p_);
    RingReader<Stage> ring(stages_, full_, empty_, p_.stages);
    mma.run(ring, steps_.count, Slice{panel, chunk, F::record_at(chunk * kChunkColumns)});
    token_scales.template apply<Tile::kTokens>(mma.sums);

    const TileWriter<typename F::Output> writer(p_, work, Tile::kRows, Tile::kConsumers);
    links.load_gains(writer.channel());
    float2 factors[Tile::kPanels];
#pragma unroll
    for (int i = 0; i < Tile::kPanels; ++i) {
      factors[i] = product(mma.final_factors(i), channel_scales<F, Stage>(p_, work, panel + i, strip).load());
    }
    cutlass::arch::NamedBarrier::sync(Tile::kConsumers, 0);  // the stages become the partial sums
#pragma unroll
    for (int i = 0; i < Tile::kPanels; ++i) {
      partials_.store(team_k, 0, (panel + i) * 4 + strip, mma.sums[i], factors[i]);
    }
    __syncwarp();
    if (p_.splits > 1) cluster_sync_shared();
    else cutlass::arch::NamedBarrier::sync(Tile::kConsumers, 0);
    constexpr int kBatch = write_batch(Tile::kTokens, Tile::kRows, Tile::kConsumers);
    const auto sum_at = [&](int token, int row) {
      if (p_.splits == 1) return partials_.sum(token, row);
      float4 total = in_block(0, partials_).sum(token, row);
      add(total, in_block(1, partials_).sum(token, row));
#pragma unroll 1
      for (int rank = 2; rank < p_.splits; ++rank) add(total, in_block(rank, partials_).sum(token, row));
      return total;
    };
    writer.template write<kBatch>(
        split_, p_.splits, [&](int token, int row) { return links.scaled(token, sum_at(token, row)); },
        [&](int token, float4 values) { links.pass_on(work.first_token + token, writer.channel(), values); });
  }

 private:
  __device__ void prefetch(const TileWeights<F, Stage>& weights) const {
    weights.prefetch(steps_.first, steps_.first + min(p_.prefetch_steps, steps_.count), *stages_);
  }

  const Problem& p_;
  Stage* const stages_;
  Partials& partials_;
  uint64_t* const full_;
  uint64_t* const empty_;
  const int split_;
  const Steps steps_;
};

template <class Tile, class Planned, class Links>
__device__ void run_stream_block(const Problem& p, const TensorMap& x, Links links) {
  static_assert(Planned::kStage == sizeof(typename Tile::Stage) &&
                Planned::kEpilogue == sizeof(typename Tile::Partials));
  extern __shared__ __align__(1024) char shared[];
  const StreamBlock<Tile> block(p, shared);
  block.prepare();
  if (p.routes && p.prefetch_steps && threadIdx.x == 0) block.prefetch_expert(blockIdx.x / p.splits);
  if (p.routes) wait_for_previous_kernel();
  const Work work = locate(p, blockIdx.x / p.splits);
  if (work.tokens == 0) return;

  const int warp = warp_index();
  if (warp < Tile::kConsumers / 32) {
    block.consume(work, warp / 4, links);
  } else {
    if (cute::elect_one_sync()) block.produce(work, x, links);
    __syncwarp();
    if (p.splits > 1) cluster_sync_shared();  // every thread of the cluster takes part
  }
  if (p.splits > 1) leave_cluster();
}

template <class Tile, class Planned>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    sm90_stream(const __grid_constant__ Problem p, const __grid_constant__ TensorMap x) {
  run_stream_block<Tile, Planned>(p, x, NoLinks());
}

}  // namespace dq
