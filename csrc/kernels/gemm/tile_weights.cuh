// Where a tile's weights lie. A step of K is two contiguous runs for each panel: one of words, one of records.
#pragma once

#include "common/chain.cuh"
#include "gemm/problem.cuh"
#include "gemm/stage.cuh"

namespace dq {

template <class F, class Stage>
class TileWeights {
 public:
  __device__ TileWeights(const Problem& p, const Work& work) : chunks_(p.chunks), records_(p.records_per_panel) {
#pragma unroll
    for (int i = 0; i < Stage::kPanels; ++i) {
      const int64_t panel = stored_panel(p, work, Stage::kPanels, i);
      first_word_[i] = p.words + panel * p.chunks * F::kChunkBytes;
      first_record_[i] = p.records + panel * p.records_per_panel * F::kRecordBytes;
    }
  }

  // Calls copy(destination, source, bytes) for each run. In the last step of K, runs may be short of their arrays.
  template <class Copy>
  __device__ void for_each_run(int step, Stage& stage, Copy copy) const {
#pragma unroll
    for (int i = 0; i < Stage::kPanels; ++i) {
      copy(stage.words[i], first_word_[i] + step * Stage::kChunks * F::kChunkBytes, word_bytes(step));
      copy(stage.records[i], first_record_[i] + record_of(step) * F::kRecordBytes, record_bytes(step));
    }
  }

  __device__ int bytes(int step) const { return Stage::kPanels * (word_bytes(step) + record_bytes(step)); }

  // By one thread, for the steps from `first` up to `end`.
  __device__ void prefetch(int first, int end, Stage& any) const {
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      for_each_run(step, any, [](auto&, const char* source, int bytes) { prefetch_to_l2(source, bytes); });
    }
  }

 private:
  static __device__ int record_of(int step) { return F::record_at(step * Stage::kChunks * kChunkColumns); }

  __device__ int word_bytes(int step) const {
    return (Stage::kChunks == 1 ? 1 : min(Stage::kChunks, chunks_ - step * Stage::kChunks)) * F::kChunkBytes;
  }

  __device__ int record_bytes(int step) const {
    return (Stage::kRecords == 1 ? 1 : min(Stage::kRecords, records_ - record_of(step))) * F::kRecordBytes;
  }

  const int chunks_, records_;
  const char* first_word_[Stage::kPanels];
  const char* first_record_[Stage::kPanels];
};

// For a lane's two rows in strip `strip` of the tile's panel `local`.
template <class F, class Stage>
__device__ ChannelScales<F> channel_scales(const Problem& p, const Work& work, int local, int strip) {
  return {p.records, p.records_per_panel, stored_panel(p, work, Stage::kPanels, local), lane_rows(strip)};
}

}  // namespace dq
