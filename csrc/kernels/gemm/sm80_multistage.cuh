// sm_80 and later: a cp.async pipeline feeding mma.sync.
//
// All warps load, and all multiply: they divide a stage over tokens, N and K. Blocks that share a tile's K leave
// float32 sums in a workspace, for reduce.cuh to add in a fixed order.
#pragma once

#include "common/sm80.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/tile_weights.cuh"
#include "gemm/token_scales.cuh"

namespace dq {

// Each of WarpsM x WarpsN x WarpsK warps multiplies Strips 16-row strips by Chunks chunks, for its share of the tokens.
template <class Encoding, int Tokens, int Strips, int Chunks, int WarpsM, int WarpsN, int WarpsK, Scaling How,
          int Resident, int Stages>
struct MultistageTile {
  using F = Encoding;
  static constexpr int kTokens = Tokens, kWarpTokens = Tokens / WarpsM, kRows = WarpsN * Strips * 16;
  static constexpr int kStrips = Strips, kChunks = Chunks, kWarpsM = WarpsM, kWarpsN = WarpsN, kStages = Stages;
  static constexpr int kThreads = 32 * WarpsM * WarpsN * WarpsK, kResident = Resident;
  using Stage = dq::Stage<F, Tokens, kRows / kPanelRows, WarpsK * Chunks>;
  using Partials = dq::Partials<WarpsK, Tokens, kRows>;
  using Record = typename F::template Record<How>;
};

// Copies a step's operands, 16 bytes a thread at a time. Whatever lies past an edge becomes zero.
template <class Tile>
class StageLoader {
  using F = typename Tile::F;
  using Input = typename F::Input;
  using Stage = typename Tile::Stage;

 public:
  __device__ StageLoader(const Problem& p, const Work& work)
      : weights(p, work),
        p_(p),
        tokens_(work.tokens),
        first_token_(work.first_token),
        x_(static_cast<const Input*>(p.x) + work.first_token * p.x_stride) {}

  __device__ void load(int step, Stage& stage) const {
    weights.for_each_run(step, stage, [](auto& to, const char* from, int bytes) { copy_run(to, from, bytes); });
    constexpr int kRowVectors = Stage::kRows * 8, kRowsAtOnce = Tile::kThreads / kRowVectors;
    const int vector = threadIdx.x % kRowVectors,
              column = step * Stage::kChunks * kChunkColumns + vector * (16 / int(sizeof(Input)));
#pragma unroll
    for (int i = 0; i < ceil_div(Tile::kTokens, kRowsAtOnce); ++i) {
      const int token = i * kRowsAtOnce + threadIdx.x / kRowVectors;
      if (Tile::kTokens % kRowsAtOnce && token >= Tile::kTokens) break;
      copy_or_zero(stage.x[vector / 8] + swizzled_offset(token, vector % 8), x_ + (token * p_.x_stride + column),
                   token < tokens_ && column < p_.x_columns);
    }
    if constexpr (F::kIsInt8) copy_scales(step, stage);
  }

  const TileWeights<F, Stage> weights;

 private:
  template <class Run>
  static __device__ void copy_run(Run& destination, const char* source, int bytes) {
    constexpr int kBytesAtOnce = Tile::kThreads * 16;
#pragma unroll
    for (int i = 0; i < ceil_div(sizeof(Run), kBytesAtOnce); ++i) {
      const int offset = i * kBytesAtOnce + threadIdx.x * 16;
      if (sizeof(Run) % kBytesAtOnce && offset >= sizeof(Run)) break;
      copy_or_zero(reinterpret_cast<char*>(&destination) + offset, source + offset, offset < bytes);
    }
  }

  __device__ void copy_scales(int step, Stage& stage) const {
    static_assert(Stage::kRows * Tile::kTokens <= Tile::kThreads);
    const int row = threadIdx.x / Tile::kTokens, token = threadIdx.x % Tile::kTokens;
    const int groups = ceil_div(p_.chunks, F::kRowChunks), group = step * Stage::kRows + row;
    const float* source = scales_after_codes(p_) + ((first_token_ + token) * groups + group);
    if (row < Stage::kRows) copy_or_zero<4>(&stage.x_scales[row][token], source, token < tokens_ && group < groups);
  }

  const Problem& p_;
  const int tokens_;
  const int64_t first_token_;
  const Input* x_;
};

// One warp's share of a stage. `k` counts the instruction's steps; step k + 1 is fetched while step k is multiplied.
template <class Tile>
class WarpMma {
  using F = typename Tile::F;
  using Record = typename Tile::Record;
  static constexpr int kSums = Tile::kWarpTokens / 2;
  static constexpr bool kIsInt8 = F::kIsInt8;
  // Integer sums start from the bits of this float, and so end as the bits of that float plus their value. Taking it
  // off again is four times as quick as a conversion.
  static constexpr float kIntegerOrigin = 0x1.8p23f;

 public:
  static constexpr int kSteps = 4 * Tile::kChunks / F::kRowChunks;

  __device__ explicit WarpMma(const Problem& p) {
    const int warp = threadIdx.x / 32;
    first_token_ = warp % Tile::kWarpsM * Tile::kWarpTokens;
    first_strip_ = warp / Tile::kWarpsM % Tile::kWarpsN * Tile::kStrips;
    slice_ = warp / (Tile::kWarpsM * Tile::kWarpsN);
#pragma unroll
    for (auto& record : records_) record.start(p.exponent);
  }

  __device__ void fetch(const typename Tile::Stage& stage, int k) {
    Fragments& fragments = fragments_[k % 2];
    const int lane = threadIdx.x % 32, panel = first_strip_ / 4, column = k * F::kStepColumns;
    const int chunk = slice_ * Tile::kChunks + column / kChunkColumns, x_row = slice_ * (kSteps / 4) + k / 4;
    const int record = F::record_at(slice_ * Tile::kChunks * kChunkColumns) + F::record_at(column);
    constexpr int kMatrices = Tile::kWarpTokens == 8 ? 2 : 4;
    const int row = first_token_ + lane % (8 * kMatrices) / 16 * 8 + lane % 8;
    const char* x = stage.x[x_row] + swizzled_offset(row, k % 4 * 2 + lane / 8 % 2);
#pragma unroll
    for (int token = 0; token < Tile::kWarpTokens; token += 16) {
      load_matrices<kMatrices>(x + token * kRowBytes, fragments.x + token / 4);
    }
#pragma unroll
    for (int i = 0; i < Tile::kStrips; ++i) {
      if (column % kChunkColumns == 0) codes_[i].load(stage.words[panel][chunk], first_strip_ % 4 + i);
      if (F::starts_group(column)) records_[i].load(stage.records[panel][record], first_strip_ % 4 + i);
      records_[i].fragment(codes_[i], k % 4, fragments.weights[i]);
      fragments.scales[i] = records_[i].scales();
    }
    if constexpr (kIsInt8) {
      // Step 0 is fetched while the row before still needs its own scales.
      if (k % 4 == 1) fetch_token_scales(stage.x_scales[x_row]);
    }
  }

  __device__ void multiply(int k) {
    const Fragments& fragments = fragments_[k % 2];
#pragma unroll
    for (int i = 0; i < Tile::kStrips; ++i) {
      if constexpr (Record::kScalesSums) multiply_group(fragments, i, k);
      else multiply_strip(fragments, i, sums_[i]);
    }
  }

  __device__ void store(const Problem& p, const Work& work, typename Tile::Partials& partials) {
    TokenScales<F>(p, work.first_token + first_token_).template apply<Tile::kWarpTokens>(sums_);
#pragma unroll
    for (int i = 0; i < Tile::kStrips; ++i) {
      const auto channels = channel_scales<F, typename Tile::Stage>(p, work, first_strip_ / 4, first_strip_ % 4 + i);
      const float2 factors = product(records_[i].final_factors(), channels.load());
      partials.store(slice_, first_token_, first_strip_ + i, sums_[i], factors);
    }
  }

 private:
  struct Fragments {
    uint32_t weights[Tile::kStrips][4], x[Tile::kWarpTokens / 4];
    float2 scales[Tile::kStrips];
  };

  using GroupSum = cute::conditional_t<kIsInt8, uint32_t, float>;

  __device__ void fetch_token_scales(const float* scales) {
#pragma unroll
    for (int i = 0; i < Tile::kWarpTokens / 8; ++i) {
      token_scales_[i] = *reinterpret_cast<const float2*>(scales + first_token_ + 8 * i + threadIdx.x % 4 * 2);
    }
  }

  template <class Sum>
  static __device__ void multiply_strip(const Fragments& fragments, int strip, Sum* sums) {
#pragma unroll
    for (int j = 0; j < kSums; j += 4) mma<typename F::Weight>(fragments.weights[strip], fragments.x + j / 2, sums + j);
  }

  // A group has sums of its own, which are scaled and added to the totals after its last step.
  __device__ void multiply_group(const Fragments& fragments, int strip, int k) {
    auto& group = group_[strip];
#pragma unroll
    for (int j = 0; j < kSums; ++j) {
      if (F::starts_group(k * F::kStepColumns)) group[j] = bit_cast<GroupSum>(kIsInt8 ? kIntegerOrigin : 0.f);
    }
    multiply_strip(fragments, strip, group);
    if (!F::starts_group((k + 1) % kSteps * F::kStepColumns)) return;
#pragma unroll
    for (int j = 0; j < kSums; ++j) {
      float sum = bit_cast<float>(group[j]);
      if constexpr (kIsInt8) sum = (sum - kIntegerOrigin) * (j % 2 ? token_scales_[j / 4].y : token_scales_[j / 4].x);
      sums_[strip][j] = fmaf(sum, of_row(fragments.scales[strip], j), sums_[strip][j]);
    }
  }

  int first_token_, first_strip_, slice_;
  typename F::Codes codes_[Tile::kStrips];
  Record records_[Tile::kStrips];
  Fragments fragments_[2];
  float sums_[Tile::kStrips][kSums] = {};
  GroupSum group_[Tile::kStrips][kSums];
  float2 token_scales_[Tile::kWarpTokens / 8];
};

template <class Tile>
__device__ void multiply_tile(const Problem& p, const StageLoader<Tile>& loader, const Steps& steps,
                              typename Tile::Stage* stages, WarpMma<Tile>& mma) {
  const auto load = [&](int i, int slot) {
    if (i < steps.count) loader.load(steps.first + i, stages[slot]);
    cute::cp_async_fence();  // also when empty, so that the count of groups in flight is constant
  };
#pragma unroll 1
  for (int i = 0; i < Tile::kStages; ++i) load(i, i);
  cute::cp_async_wait<Tile::kStages - 1>();
  __syncthreads();
  admit_next_kernel();
  mma.fetch(stages[0], 0);

  constexpr int kLast = WarpMma<Tile>::kSteps - 1;
#pragma unroll 1
  for (int i = 0, slot = 0; i < steps.count; ++i) {
#pragma unroll
    for (int k = 0; k < kLast; ++k) {
      mma.fetch(stages[slot], k + 1);
      mma.multiply(k);
    }
    cute::cp_async_wait<Tile::kStages - 2>();
    __syncthreads();  // the next stage has arrived, and every warp has fetched the last of this one
    load(i + Tile::kStages, slot);
    // After the last step the same stage is fetched again, which leaves the right per-channel scales at hand.
    if (i + 1 < steps.count) slot = slot + 1 == Tile::kStages ? 0 : slot + 1;
    mma.fetch(stages[slot], 0);
    mma.multiply(kLast);
  }
}

template <class Tile, class Planned>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident) sm80_multistage(const __grid_constant__ Problem p) {
  using Stage = typename Tile::Stage;
  using Partials = typename Tile::Partials;
  static_assert(Planned::kStage == sizeof(Stage) && Planned::kEpilogue == sizeof(Partials));
  extern __shared__ __align__(1024) char shared[];
  if (p.routes) wait_for_previous_kernel();
  const Work work = locate(p, blockIdx.x / p.splits);
  if (work.tokens == 0) return;
  const Steps steps(p, Stage::kChunks, blockIdx.x % p.splits);
  const StageLoader<Tile> loader(p, work);
  Stage* stages = reinterpret_cast<Stage*>(shared);
  if (threadIdx.x == 0) loader.weights.prefetch(steps.first, steps.first + min(p.prefetch_steps, steps.count), *stages);
  wait_for_previous_kernel();

  WarpMma<Tile> mma(p);
  multiply_tile(p, loader, steps, stages, mma);

  const TileWriter<typename Tile::F::Output> writer(p, work, Tile::kRows, Tile::kThreads);
  Partials& partials = *reinterpret_cast<Partials*>(shared);
  __syncthreads();  // the stages become the partial sums
  mma.store(p, work, partials);
  __syncthreads();
  if (p.splits == 1) {
    constexpr int kBatch = write_batch(Tile::kTokens, Tile::kRows, Tile::kThreads);
    writer.template write<kBatch>(0, 1, [&](int token, int row) { return partials.sum(token, row); });
    return;
  }
  constexpr int kQuads = Tile::kRows / 4;
  float4* sums = reinterpret_cast<float4*>(p.workspace) + int64_t(blockIdx.x) * Tile::kTokens * kQuads;
  for (int i = threadIdx.x; i < work.tokens * kQuads; i += Tile::kThreads)
    sums[i] = partials.sum(i / kQuads, i % kQuads * 4);
}

}  // namespace dq
