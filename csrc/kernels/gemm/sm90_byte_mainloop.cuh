// A consumer warpgroup's work on 8-bit activations.
//
// The tensor core sums one group of columns at a time, without the group's scale. That sum is then scaled and added in
// float32, since its own keep only about 13 bits. While one warpgroup adds, another multiplies.
#pragma once

#include "gemm/sm90_mainloop.cuh"

namespace dq {

// ptxas moves no instruction across a loop. This one would spin for ever if `count` were 0, which it never is.
__device__ inline void keep_order(int count) {
  asm volatile("{.reg .pred p; AGAIN: setp.eq.u32 p, %0, 0; @p nanosleep.u32 0; @p bra.uni AGAIN;}" ::"r"(count)
               : "memory");
}

template <class F, class Stage, int Panels, int Chunks>
class WarpgroupByteMma {
  using Record = typename F::template Record<Scaling::kSums>;
  static constexpr int kGroups = Chunks * kChunkColumns / F::kGroupColumns * Panels;  // in a stage
  static constexpr int kGroupChunks = F::kGroupColumns / kChunkColumns, kSteps = 2 * kGroupChunks;
  static constexpr int kMostTokensAtOnce = 192;  // a group's sums need registers beside the totals

  // The steps that are decoded before a group's first is multiplied. Of 8-bit codes, the second half arrives late.
  static constexpr int kEarlySteps = sizeof(typename F::Codes) > 16 ? kSteps / 2 : kSteps;
  // Whether a group's first chunk is loaded while the group before is multiplied. Narrower tiles lack the registers.
  static constexpr bool kLoadsAhead = Stage::kTokens > 128 && kGroupChunks > 1;

  // The panels take turns.
  struct Group {
    int panel, column;

    constexpr explicit Group(int i) : panel(i % Panels), column(i / Panels * F::kGroupColumns) {}
  };

 public:
  float sums[Panels][Stage::kTokens / 2];

  static __device__ void prefetch(const Problem&) {}
  __device__ explicit WarpgroupByteMma(const Problem&) {}

  // Multiplies the first Tokens tokens of the ring's next `count` stages. A wide tile's tokens go in two parts, which
  // share the decoded weights.
  template <int Tokens = Stage::kTokens, class Ring>
  __device__ void run(Ring& ring, int count, const Slice& slice) {
    __builtin_assume(count > 0);
    constexpr int kParts = ceil_div(Tokens, kMostTokensAtOnce), kPartSums = Tokens / kParts / 2;
#pragma unroll
    for (int i = 0; i < Panels * Tokens / 2; ++i) sums[i / (Tokens / 2)][i % (Tokens / 2)] = 0;
    float group_sums[kPartSums];
    const Stage* stage = &ring.acquire();
    load_first(*stage, slice, Group(0));
    load_rest(*stage, slice, Group(0));
    decode(Group(0), 0, kEarlySteps);
#pragma unroll 1
    for (int step = 1; step <= count; ++step) {
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        const Group group(i), next((i + 1) % kGroups);
        scales_[group.panel] = record_.scales();
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const bool ends_group = part == kParts - 1, ends_stage = ends_group && i == kGroups - 1;
          if (i + part > 0) keep_order(count);  // or the next sums would be started first, in registers of their own
          start_multiplying(*stage, slice, group, part, group_sums);
          if (ends_stage) stage = &ring.acquire_if(step < count);
          if (ends_group && kLoadsAhead) load_first(*stage, slice, next);
          cute::warpgroup_wait<0>();
          if (ends_group && !kLoadsAhead) load_first(*stage, slice, next);
          if (ends_group) load_rest(*stage, slice, next);
          if (ends_stage) finish_reading(), ring.release_previous_if(true);
          add_scaled(group_sums, scales_[group.panel], sums[group.panel] + part * kPartSums);
        }
        decode(next, 0, kEarlySteps);
      }
    }
  }

  __device__ float2 final_factors(int panel) const {
    return F::kPerChannel ? product(record_.final_factors(), scales_[panel]) : record_.final_factors();
  }

 private:
  __device__ void load_first(const Stage& stage, const Slice& slice, Group group) {
    record_.load(stage.records[slice.panel + group.panel][slice.record + F::record_at(group.column)], team_strip());
    load_codes(stage, slice, group, 0);
  }

  __device__ void load_rest(const Stage& stage, const Slice& slice, Group group) {
    if constexpr (kGroupChunks > 1) load_codes(stage, slice, group, 1);
  }

  // As Codes::load. ptxas would split a plain load into four, each with a four-way bank conflict, to save a few moves.
  __device__ void load_codes(const Stage& stage, const Slice& slice, Group group, int chunk) {
    const char* words = stage.words[slice.panel + group.panel][slice.chunk + group.column / kChunkColumns + chunk];
#pragma unroll
    for (int i = 0; i < sizeof(codes_[0]) / 16; ++i) {
      uint32_t* to = codes_[chunk].words + 4 * i;
      asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(cute::cast_smem_ptr_to_uint(words + (i * 128 + threadIdx.x % 128) * 16)));
    }
  }

  __device__ void decode(Group group, int first, int end) {
#pragma unroll
    for (int i = first; i < end; ++i)
      record_.fragment(codes_[i / 2], group.column / F::kStepColumns % 4 + i, fragments_[i]);
#pragma unroll
    for (int i = 4 * first; i < 4 * end; ++i) cute::warpgroup_fence_operand(fragments_[i / 4][i % 4]);
  }

  template <int Count>
  __device__ void start_multiplying(const Stage& stage, const Slice& slice, Group group, int part,
                                    float (&group_sums)[Count]) {
    const uint64_t x = swizzled_descriptor(stage.x[slice.chunk / F::kRowChunks + group.column / kRowBytes]);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const bool decodes = part == 0 && i == kEarlySteps;
      if (decodes) decode(group, kEarlySteps, kSteps);
      if (decodes || i == 0) cute::warpgroup_arrive();
      const int x_bytes = part * 2 * Count * kRowBytes + group.column % kRowBytes + i * F::kStepColumns;
      wgmma<typename F::Weight, 2 * Count>(fragments_[i], x + x_bytes / 16, group_sums, i > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // A plain addition reads fewer registers, which the tensor core competes for. So a channel's scale waits for the end.
  template <int Count>
  static __device__ void add_scaled(float (&group_sums)[Count], float2 scales, float* totals) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      cute::warpgroup_fence_operand(group_sums[i]);
      totals[i] = F::kPerChannel ? totals[i] + group_sums[i] : fmaf(group_sums[i], of_row(scales, i), totals[i]);
    }
  }

  Record record_;
  float2 scales_[Panels];  // of each panel's latest group
  typename F::Codes codes_[kGroupChunks];
  uint32_t fragments_[kSteps][4];
};

// The main loop for an encoding's activations.
template <class F, class Stage, int Panels, int Chunks, Scaling How>
using Mainloop = cute::conditional_t<F::kRounded, WarpgroupByteMma<F, Stage, Panels, Chunks>,
                                     WarpgroupMma<F, Stage, Panels, Chunks, How>>;

}  // namespace dq
