// A consumer warpgroup's work on 8-bit activations.
//
// The weights reach the tensor core unscaled, and so exact. It sums one group of columns at a time, which is then
// scaled and added in float32; its own sums keep only about 13 bits. While one warpgroup adds, another multiplies.
#pragma once

#include "gemm/sm90_mainloop.cuh"

namespace dq {

template <class F, class Stage, int Panels, int Chunks>
class WarpgroupByteMma {
  using Record = typename F::template Record<Scaling::kSums>;
  static constexpr int kGroups = Chunks * kChunkColumns / F::kGroupColumns * Panels;  // in a stage
  static constexpr int kHalfSteps = F::kGroupColumns / F::kStepColumns / 2;

  // The panels take turns.
  struct Group {
    int panel, column;

    constexpr explicit Group(int i) : panel(i % Panels), column(i / Panels * F::kGroupColumns) {}
  };

 public:
  float sums[Panels][Stage::kTokens / 2];

  static __device__ void prefetch(const Problem&) {}
  __device__ explicit WarpgroupByteMma(const Problem&) {}

  // Multiplies the first Tokens tokens of the ring's next `count` stages. Half a group's weights are decoded while the
  // half before is multiplied, also from one stage to the next.
  template <int Tokens = Stage::kTokens, class Ring>
  __device__ void run(Ring& ring, int count, const Slice& slice) {
    __builtin_assume(count > 0);
#pragma unroll
    for (int i = 0; i < Panels * Tokens / 2; ++i) sums[i / (Tokens / 2)][i % (Tokens / 2)] = 0;
    float group_sums[Tokens / 2];
    const Stage* stage = &ring.acquire();
    decode(*stage, slice, Group(0), 0);
#pragma unroll 1
    for (int step = 1; step <= count; ++step) {
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        const bool ends_stage = i == kGroups - 1;
        const float2 scales = record_.scales();
        start_multiplying<Tokens>(*stage, slice, Group(i), 0, group_sums);
        decode(*stage, slice, Group(i), 1);
        start_multiplying<Tokens>(*stage, slice, Group(i), 1, group_sums);
        cute::warpgroup_wait<1>();
        if (ends_stage) stage = &ring.acquire_if(step < count);
        decode(*stage, slice, Group((i + 1) % kGroups), 0);
        cute::warpgroup_wait<0>();
        if (ends_stage) finish_reading(), ring.release_previous_if(true);
        add_scaled(group_sums, scales, sums[Group(i).panel]);
      }
    }
  }

  __device__ float2 final_factors(int) const { return record_.final_factors(); }

 private:
  __device__ void decode(const Stage& stage, const Slice& slice, Group group, int half) {
    const int panel = slice.panel + group.panel, column = group.column + half * F::kGroupColumns / 2;
    if (half == 0) record_.load(stage.records[panel][slice.record + F::record_at(column)], team_strip());
    if (column % kChunkColumns == 0) load_codes(stage.words[panel][slice.chunk + column / kChunkColumns]);
#pragma unroll
    for (int i = 0; i < kHalfSteps; ++i)
      record_.fragment(codes_, column / F::kStepColumns % 4 + i, fragments_[half][i]);
#pragma unroll
    for (int i = 0; i < 4 * kHalfSteps; ++i) cute::warpgroup_fence_operand(fragments_[half][i / 4][i % 4]);
  }

  // As Codes::load. ptxas would split a plain load into four, each with a four-way bank conflict, to save a few moves.
  __device__ void load_codes(const char* chunk) {
#pragma unroll
    for (int i = 0; i < sizeof(codes_) / 16; ++i) {
      uint32_t* to = codes_.words + 4 * i;
      asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(cute::cast_smem_ptr_to_uint(chunk + (i * 128 + threadIdx.x % 128) * 16)));
    }
  }

  template <int Tokens>
  __device__ void start_multiplying(const Stage& stage, const Slice& slice, Group group, int half, float* group_sums) {
    const int column = group.column + half * F::kGroupColumns / 2;
    const uint64_t x = swizzled_descriptor(stage.x[slice.chunk / F::kRowChunks + column / kRowBytes]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kHalfSteps; ++i) {
      const int x_bytes = column % kRowBytes + i * F::kStepColumns;
      wgmma<typename F::Mma, Tokens>(fragments_[half][i], x + x_bytes / 16, group_sums, half + i > 0);
    }
    cute::warpgroup_commit_batch();
  }

  template <int Count>
  static __device__ void add_scaled(float (&group_sums)[Count], float2 scales, float* totals) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      cute::warpgroup_fence_operand(group_sums[i]);
      totals[i] = fmaf(group_sums[i], of_row(scales, i), totals[i]);
    }
  }

  Record record_;
  typename F::Codes codes_;
  uint32_t fragments_[2][kHalfSteps][4];
};

// The main loop for an encoding's activations.
template <class F, class Stage, int Panels, int Chunks, Scaling How>
using Mainloop = cute::conditional_t<F::kRounded, WarpgroupByteMma<F, Stage, Panels, Chunks>,
                                     WarpgroupMma<F, Stage, Panels, Chunks, How>>;

}  // namespace dq
