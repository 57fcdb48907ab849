// A consumer warpgroup's work on one stage: dequantize a batch of fragments while wgmma multiplies the batch before.
#pragma once

#include "common/sm90.cuh"
#include "common/wgmma.cuh"
#include "gemm/problem.cuh"
#include "gemm/stage.cuh"

namespace dq {

// The part of a stage that one warpgroup multiplies.
struct Slice {
  int panel, chunk, record;
};

// One lane releases a stage for its whole warp. The barrier puts the other lanes' reads of the stage before that.
__device__ inline void finish_reading() { __syncwarp(); }

__device__ inline int team_strip() { return threadIdx.x / 32 % 4; }

template <class F, class Stage, int Panels, int Chunks, Scaling How>
class WarpgroupMma {
  using Record = typename F::template Record<How>;
  using StageCodes = typename F::Codes[Chunks][Panels];
  static constexpr int kSums = Stage::kTokens / 2, kRecords = F::records_in(Chunks);
  // Fragments in one wgmma batch. Two take fewer registers than four and are as fast, unless there is almost nothing
  // else to do: 8 tokens, no scaling of weights, and one record.
  static constexpr int kBatchSteps = Stage::kTokens == 8 && Record::kScalesSums && kRecords == 1 ? 4 : 2;
  static constexpr int kBatches = Chunks * 4 / kBatchSteps * Panels;
  static_assert(kBatches % 2 == 0, "two buffers of fragments take turns");
  // Codes are loaded this many chunks ahead. Loading a whole stage's at once would leave no registers for zero points.
  static constexpr int kCodesAhead = 2;

  // A few consecutive steps of 16 columns, in one panel. The panels take turns.
  struct Batch {
    int panel, first_step, buffer;

    constexpr explicit Batch(int i) : panel(i % Panels), first_step(i / Panels * kBatchSteps), buffer(i % 2) {}
  };

 public:
  float sums[Panels][kSums];

  // May be called before the wait for the previous kernel. One thread of each team does it, since requests for one line
  // queue up.
  static __device__ void prefetch(const Problem& p) {
    if (Record::kReadsExponent && threadIdx.x % 128 == 0) prefetch_line_to_l2(p.exponent);
  }

  __device__ explicit WarpgroupMma(const Problem& p) {
#pragma unroll
    for (int i = 0; i < Panels * kRecords; ++i) records_[i / kRecords][i % kRecords].start(p.exponent);
  }

  // Multiplies the first Tokens tokens of the ring's next `count` stages.
  template <int Tokens = Stage::kTokens, class Ring>
  __device__ void run(Ring& ring, int count, const Slice& slice) {
    __builtin_assume(count > 0);  // otherwise ptxas sees the accumulators written mid-pipeline, and serializes it
    for_each_sum<Tokens / 2>([](float& sum) {
      sum = 0;
      cute::warpgroup_fence_operand(sum);
    });
    if constexpr (Record::kScalesSums) {
      for (int stage = 0; stage < count; ++stage) {
        add_scaled_groups(ring.acquire(), slice);
        finish_reading();
        ring.release();
      }
    } else {
      const auto issue = [&](int panel, int, const uint32_t (&a)[4], uint64_t b) {
        wgmma<typename F::Mma, Tokens>(a, b, sums[panel], true);
      };
      for (int stage = 0; stage < count; ++stage) {
        multiply(ring.acquire(), slice, issue, [&] {
          finish_reading();
          ring.release_previous_if(stage > 0);
        });
      }
      cute::warpgroup_wait<0>();
      finish_reading();
      ring.release();
      for_each_sum<Tokens / 2>([](float& sum) { cute::warpgroup_fence_operand(sum); });
    }
  }

  __device__ float2 final_factors(int panel) const { return records_[panel][0].final_factors(); }

 private:
  template <int Count, class Visit>
  __device__ void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < Panels * Count; ++i) visit(sums[i / Count][i % Count]);
  }

  // Each group has accumulators of its own, so that the pipeline drains only once a stage.
  __device__ void add_scaled_groups(const Stage& stage, const Slice& slice) {
    float groups[Panels][kRecords][kSums];
    const auto issue = [&](int panel, int step, const uint32_t (&a)[4], uint64_t b) {
      wgmma<typename F::Mma, Stage::kTokens>(a, b, groups[panel][F::record_at(16 * step)],
                                             !F::starts_record(16 * step));
    };
    multiply(stage, slice, issue, [] {});
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < Panels * kRecords * kSums; ++i) {
      const int panel = i / (kRecords * kSums), group = i / kSums % kRecords, index = i % kSums;
      cute::warpgroup_fence_operand(groups[panel][group][index]);
      sums[panel][index] =
          fmaf(groups[panel][group][index], of_row(records_[panel][group].scales(), index), sums[panel][index]);
    }
  }

  // issue(panel, step, a, b) starts one wgmma. `previous_done` is called once the stage before has been read to its
  // end.
  template <class Issue, class Done>
  __device__ void multiply(const Stage& stage, const Slice& slice, Issue issue, Done previous_done) {
    const uint64_t x = swizzled_descriptor(stage.x[slice.chunk]);
    StageCodes codes;
#pragma unroll
    for (int i = 0; i < kCodesAhead; ++i) load_codes(stage, slice, i, codes);
    load_records(stage, slice);
#pragma unroll
    for (int i = 0; i < kBatches; ++i) {
      dequantize(Batch(i), codes);
      start_multiplying(Batch(i), x, issue);
      cute::warpgroup_wait<1>();  // for the batch before, whose buffer the next one takes
      if (i == 0) previous_done();
      load_codes(stage, slice, i + kCodesAhead, codes);
    }
  }

  // The i-th chunk that the batches need, if there are so many.
  __device__ void load_codes(const Stage& stage, const Slice& slice, int i, StageCodes& codes) const {
    const int chunk = i / Panels, panel = i % Panels;
    if (chunk < Chunks) codes[chunk][panel].load(stage.words[slice.panel + panel][slice.chunk + chunk], team_strip());
  }

  __device__ void load_records(const Stage& stage, const Slice& slice) {
#pragma unroll
    for (int i = 0; i < Panels * kRecords; ++i) {
      const int panel = i / kRecords, record = i % kRecords;
      records_[panel][record].load(stage.records[slice.panel + panel][slice.record + record], team_strip());
    }
  }

  __device__ void dequantize(Batch batch, const StageCodes& codes) {
    auto& fragments = fragments_[batch.buffer];
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i) {
      const int step = batch.first_step + i;
      records_[batch.panel][F::record_at(16 * step)].fragment(codes[step / 4][batch.panel], step % 4, fragments[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatchSteps * 4; ++i) cute::warpgroup_fence_operand(fragments[i / 4][i % 4]);
  }

  template <class Issue>
  __device__ void start_multiplying(Batch batch, uint64_t x, Issue issue) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i) {
      const int step = batch.first_step + i;
      const int x_bytes = step / 4 * sizeof(Stage::x[0]) + step % 4 * 16 * sizeof(typename F::Input);
      issue(batch.panel, step, fragments_[batch.buffer][i], x + x_bytes / 16);
    }
    cute::warpgroup_commit_batch();
  }

  Record records_[Panels][kRecords];
  uint32_t fragments_[2][kBatchSteps][4];
};

}  // namespace dq
