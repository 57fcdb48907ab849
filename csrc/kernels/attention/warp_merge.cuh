// Decoding: joins the warps that took different keys, through shared memory.
//
// For a short context a tile's few splits are a cluster. Its blocks then join their results too, which
// saves the merge kernel's launch.
#pragma once

#include "attention/hadamard.cuh"
#include "attention/output.cuh"
#include "attention/splits.cuh"
#include "common/cluster.cuh"

namespace dq {

constexpr int kMostClusterSplits = 8;

// What one warp has found, not yet normalized. It reuses the shared memory of the queries and stages.
template <class Tile>
struct WarpPart {
  static constexpr int kRows = Tile::kHalf ? 8 : 16;
  struct alignas(16) RowPart {
    float outputs[Tile::kValueFeatures];
    float2 own, of_block;  // a maximum and a sum; the second is used in the first warp's part alone
    float padding[4];      // rows that start 8 banks apart can be written together
  } rows[kRows];
};

// Some adjacent features of a row over some of its keys, and their softmax's maximum and sum.
template <class Tile>
struct FeatureRun {
  static constexpr int kWidth = Tile::kQuantized ? 8 : 4, kPerRow = Tile::V::kValueFeatures / kWidth;
  struct alignas(16) Totals {
    float of[kWidth];
  } totals;
  float maximum, sum;

  static __device__ FeatureRun read(float2 softmax, const float* outputs) {
    return {*reinterpret_cast<const Totals*>(outputs), softmax.x, softmax.y};
  }

  // Over the keys of all of a block's warps.
  static __device__ FeatureRun of_warps(const WarpPart<Tile>* parts, int index, int feature) {
    return joined<Tile::kWarps>(
        [&](int i) { return read(parts[i].rows[index].own, parts[i].rows[index].outputs + feature); });
  }

  // Over the keys of one block of the cluster, which has joined its warps.
  static __device__ FeatureRun of_block(int rank, const WarpPart<Tile>* own_parts, int index, int feature) {
    const auto& row = in_block(rank, *own_parts).rows[index];
    return read(row.of_block, row.outputs + feature);
  }

  static __device__ FeatureRun of_cluster(int blocks, const WarpPart<Tile>* own_parts, int index, int feature) {
    return joined<kMostClusterSplits>([&](int rank) {
      return rank < blocks ? of_block(rank, own_parts, index, feature) : FeatureRun{{}, -kInfinity, 0};
    });
  }

  template <int Count, class Read>
  static __device__ FeatureRun joined(Read run_at) {
    FeatureRun runs[Count], all = {{}, -kInfinity, 0};
#pragma unroll
    for (int i = 0; i < Count; ++i) runs[i] = run_at(i);
#pragma unroll
    for (const FeatureRun& run : runs) all.maximum = fmaxf(all.maximum, run.maximum);
#pragma unroll
    for (const FeatureRun& run : runs) {
      const float weight = correction(run.maximum, all.maximum);
      all.sum = fmaf(weight, run.sum, all.sum);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) all.totals.of[i] = fmaf(weight, run.totals.of[i], all.totals.of[i]);
    }
    return all;
  }

  // Takes in the sink, and the runs of the lanes that lie a multiple of `lanes` away.
  __device__ void join_lanes(int lanes, float sink) {
    const auto for_each_distance = [&](auto step) {
#pragma unroll
      for (int distance = 16; distance >= 4; distance /= 2) {
        if (distance >= lanes) step([&](float value) { return __shfl_xor_sync(~0u, value, distance); });
      }
    };
    float raised = fmaxf(maximum, sink);
    for_each_distance([&](auto other) { raised = fmaxf(raised, other(raised)); });
    const float weight = correction(maximum, raised);
    maximum = raised, sum *= weight;
#pragma unroll
    for (float& total : totals.of) total *= weight;
    for_each_distance([&](auto other) {
      sum += other(sum);
#pragma unroll
      for (float& total : totals.of) total += other(total);
    });
    sum += correction(sink, raised);
  }

  template <class Out>
  __device__ void store(Out* to) const {
    struct alignas(cute::min(kWidth * sizeof(Out), 16)) Result {
      Pair<Out> pairs[kWidth / 2];
    } result;
    const float factor = sum == 0 ? 0.f : __fdividef(1, sum);
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const float first = totals.of[2 * i] * factor, second = totals.of[2 * i + 1] * factor;
      if constexpr (sizeof(Out) == 2) result.pairs[i] = narrow<Out>(first, second);
      else result.pairs[i] = {first, second};
    }
    *reinterpret_cast<Result*>(to) = result;
  }
};

// Where a row's features start in its part.
template <class Tile>
__device__ int first_in_part(const Attention& p, const AttentionWork& work, const Row& row) {
  return Tile::own_kv_head(p, work, row.head) * Tile::V::kValueFeatures;
}

// Leaves the whole block's result in its first warp's part.
template <class Tile>
__device__ void join_in_place(const Attention& p, const AttentionWork& work, WarpPart<Tile>* parts) {
  using Run = FeatureRun<Tile>;
  __syncthreads();
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < work.tokens * p.pack * Run::kPerRow; i += Tile::kThreads) {
    const int index = i / Run::kPerRow;
    const int feature = first_in_part<Tile>(p, work, work.row(p, index)) + i % Run::kPerRow * Run::kWidth;
    const Run run = Run::of_warps(parts, index, feature);
    reinterpret_cast<typename Run::Totals&>(parts->rows[index].outputs[feature]) = run.totals;
    if (i % Run::kPerRow == 0) parts->rows[index].of_block = {run.maximum, run.sum};
  }
}

// Every thread of the block, or of the cluster, calls this after filling its warp's part.
//
// Reading another block's memory is slow, so each block of a cluster first joins its own warps. Where the cluster has
// threads enough, a warp then has a group of lanes for each block. Otherwise one lane reads a run from all the blocks.
template <class Tile, class Out>
__device__ void merge_warps(const Attention& p, const AttentionWork& work, const Split& split, WarpPart<Tile>* parts,
                            const Destination<Out>& to) {
  using Run = FeatureRun<Tile>;
  const unsigned rows = work.tokens * p.pack, runs = rows * Run::kPerRow, blocks = p.clustered ? p.most_splits : 1;
  const bool in_groups = runs <= Tile::kThreads;
  const int lane = threadIdx.x % 32, lane_bits = in_groups ? 6 - __ffs(blocks) : 5, lanes = 1 << lane_bits;
  if (p.clustered) join_in_place(p, work, parts);
  __syncwarp();
  if (p.clustered) cluster_sync_shared();
  else __syncthreads();

  const unsigned warp = threadIdx.x / 32 * blocks + (p.clustered ? split.index : 0);
#pragma unroll 1
  for (unsigned first = warp << lane_bits; first < runs; first += blocks * Tile::kThreads) {
    const unsigned i = first + (lane & (lanes - 1));
    const int index = min(i / Run::kPerRow, rows - 1), feature = i % Run::kPerRow * Run::kWidth;
    const Row row = work.row(p, index);
    const float sink = p.sinks && to.with_sink ? p.sinks[row.head] * kLog2e : -kInfinity;
    const int at = first_in_part<Tile>(p, work, row) + feature;
    Run run = !p.clustered ? Run::of_warps(parts, index, at)
              : in_groups  ? Run::of_block(lane >> lane_bits, parts, index, at)
                           : Run::of_cluster(blocks, parts, index, at);
    run.join_lanes(lanes, sink);
    if constexpr (Tile::kQuantized) {
      if (p.rotated) hadamard(run.totals.of);
    }
    if (lane >= lanes || i >= runs || feature >= p.v_features) continue;
    run.store(to.out + to.rows.in_output(p.heads, row.token, row.head) * p.v_features + feature);
    const float lse = (origin(run.maximum) + __log2f(run.sum)) * kLn2;
    if (feature == 0) to.lse[to.rows.in_lse(p.heads, row.token, row.head)] = lse;
  }
  if (p.clustered) leave_cluster();
}

}  // namespace dq
