// A consumer warpgroup's work on one stage: dequantize a batch of fragments while wgmma multiplies the batch before.
#pragma once

#include "common/sm90.cuh"
#include "gemm/dequantizer.cuh"

namespace dq {

// The part of a stage that one warpgroup multiplies.
struct Slice {
  int panel, chunk, record;
};

template <class F, class Stage, int Panels, int Chunks, Scaling How>
class WarpgroupMma {
  using Decoder = Dequantizer<F, How>;
  static constexpr int kSums = Stage::kTokens / 2, kGroups = F::records_in(Chunks);
  // Fragments per wgmma batch. Two take fewer registers and are as fast, except in the leanest loop of all.
  static constexpr int kBatch = Stage::kTokens == 8 && Decoder::kScalesSums && kGroups == 1 ? 4 : 2;
  static_assert(Chunks * Panels * 4 / kBatch % 2 == 0, "two buffers take turns");
  // Batch i needs none of the codes after the i-th. Loading a whole stage's would leave no registers for zero points.
  static constexpr int kCodesAhead = 2;

 public:
  float sums[Panels][kSums];

  __device__ explicit WarpgroupMma(const Problem& p) {
#pragma unroll
    for (int i = 0; i < Panels * kGroups; ++i) decoders_[i / kGroups][i % kGroups].set_range(p.exponent);
  }

  // Multiplies the first Tokens tokens of the ring's next `count` stages.
  template <int Tokens = Stage::kTokens, class Ring>
  __device__ void run(Ring& ring, int count, const Slice& slice) {
    __builtin_assume(count > 0);  // otherwise ptxas sees the accumulators written mid-pipeline, and serializes it
    for_each_sum<Tokens / 2>([](float& sum) {
      sum = 0;
      cute::warpgroup_fence_operand(sum);
    });
    if constexpr (Decoder::kScalesSums) {
      for (int step = 0; step < count; ++step) {
        add_scaled_groups(ring.acquire(), slice);
        ring.release();
      }
    } else {
      const auto issue = [&](int panel, int, const uint32_t (&a)[4], uint64_t b) {
        wgmma<typename F::T, Tokens>(a, b, sums[panel], true);
      };
      for (int step = 0; step < count; ++step) {
        multiply(ring.acquire(), slice, issue, [&] { ring.release_previous_if(step > 0); });
      }
      cute::warpgroup_wait<0>();
      ring.release();
      for_each_sum<Tokens / 2>([](float& sum) { cute::warpgroup_fence_operand(sum); });
    }
  }

  __device__ float2 final_factors(int panel) const { return decoders_[panel][0].final_factors(); }

 private:
  template <int Count, class Visit>
  __device__ void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < Panels * Count; ++i) visit(sums[i / Count][i % Count]);
  }

  // Each group has accumulators of its own, so that the pipeline drains only once a stage.
  __device__ void add_scaled_groups(const Stage& stage, const Slice& slice) {
    float groups[Panels][kGroups][kSums];
    const auto issue = [&](int panel, int k, const uint32_t (&a)[4], uint64_t b) {
      wgmma<typename F::T, Stage::kTokens>(a, b, groups[panel][F::record_at(16 * k)], !starts_record(k));
    };
    multiply(stage, slice, issue, [] {});
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < Panels * kGroups * kSums; ++i) {
      const int panel = i / (kGroups * kSums), group = i / kSums % kGroups, index = i % kSums;
      cute::warpgroup_fence_operand(groups[panel][group][index]);
      sums[panel][index] =
          fmaf(groups[panel][group][index], of_row(decoders_[panel][group].scales(), index), sums[panel][index]);
    }
    __syncwarp();  // every lane has used what it read from the stage
  }

  // `k` counts 16-column steps. `previous_done` is called once the stage before has been read to its end.
  template <class Issue, class Done>
  __device__ void multiply(const Stage& stage, const Slice& slice, Issue issue, Done previous_done) {
    const uint64_t x = swizzled_descriptor(stage.x[slice.chunk]);
    Codes<F> codes[Chunks][Panels];
    const auto load_codes = [&](int i) {
      if (i >= Chunks * Panels) return;
      codes[i / Panels][i % Panels].load(stage.words[slice.panel + i % Panels][slice.chunk + i / Panels], strip());
    };
#pragma unroll
    for (int i = 0; i < kCodesAhead; ++i) load_codes(i);
#pragma unroll
    for (int i = 0; i < Panels * kGroups; ++i) {
      const int panel = i / kGroups, group = i % kGroups;
      decoders_[panel][group].load(stage.records[slice.panel + panel][slice.record + group], strip());
    }
#pragma unroll
    for (int batch = 0; batch < Chunks * 4 / kBatch * Panels; ++batch) {
      const int panel = batch % Panels, first = batch / Panels * kBatch;
      auto& fragments = fragments_[batch % 2];
#pragma unroll
      for (int k = first; k < first + kBatch; ++k) {
        decoders_[panel][F::record_at(16 * k)].fragment(codes[k / 4][panel], k % 4, fragments[k - first]);
      }
#pragma unroll
      for (int i = 0; i < kBatch * 4; ++i) cute::warpgroup_fence_operand(fragments[i / 4][i % 4]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = first; k < first + kBatch; ++k) {
        issue(panel, k, fragments[k - first], x + (k / 4 * sizeof(stage.x[0]) + k % 4 * 32) / 16);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (batch == 0) previous_done();
      load_codes(batch + kCodesAhead);
    }
  }

  static constexpr bool starts_record(int k) { return k == 0 || F::record_at(16 * k) != F::record_at(16 * k - 1); }
  static __device__ int strip() { return threadIdx.x / 32 % 4; }

  Decoder decoders_[Panels][kGroups];
  uint32_t fragments_[2][kBatch][4];
};

}  // namespace dq
