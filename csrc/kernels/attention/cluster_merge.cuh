// Decoding a short context: a tile's few splits are a cluster, and merge through shared memory, which saves a launch.
#pragma once

#include "attention/merge.cuh"
#include "attention/output.cuh"
#include "attention/splits.cuh"
#include "common/cluster.cuh"

namespace dq {

constexpr int kMostClusterSplits = 8;

// One block's partial result, for a single query. It reuses the shared memory of the queries and stages.
template <class Tile>
struct ClusterPart {
  alignas(16) float outputs[Tile::kRows * Tile::kValueFeatures];  // [heads][features]
  float lses[Tile::kRows];

  __device__ Destination<float> destination(const Attention& p, const AttentionWork& work, const Split& split) {
    return {outputs - work.first_head * p.v_features, lses - work.first_head, {0, 1, 0}, split.index == 0};
  }

  // Every thread of the cluster calls this. The warps share out the heads.
  __device__ void merge(const Attention& p, const AttentionWork& work, const Split& split) const {
    __syncwarp();
    cluster_sync_shared();
    const ResultRows result = work.request.result_rows(p);
    for (int head = threadIdx.x / 32 * split.count + split.index; head < p.pack; head += Tile::kWarps * split.count) {
      const int64_t row = result.in_output(p.heads, 0, work.first_head + head);
      for (int feature = threadIdx.x % 32 * 4; feature < p.v_features; feature += 32 * 4) {
        const Merged<4> merged = merge_four(head, head * p.v_features + feature, split.count);
        merged.store(static_cast<typename Tile::T*>(p.out) + row * p.v_features + feature);
        if (feature == 0) p.lse[result.in_lse(p.heads, 0, work.first_head + head)] = merged.lse();
      }
    }
    leave_cluster();
  }

 private:
  __device__ Merged<4> merge_four(int head, int at, int blocks) const {
    Merged<4> merged = {-kInfinity};
    merged.template add_batch<kMostClusterSplits>(blocks, [&](int rank, float& lse) {
      const ClusterPart& part = in_block(rank, *this);
      lse = part.lses[head];
      return reinterpret_cast<const Features<float, 4>&>(part.outputs[at]);
    });
    return merged;
  }
};

}  // namespace dq
