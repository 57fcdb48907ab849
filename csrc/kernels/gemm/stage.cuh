// One stage of a GEMM's pipeline in shared memory.
#pragma once

#include "common/swizzle.cuh"
#include "gemm/encoding.cuh"

namespace dq {

// Its depth is a power of two, so a stage starts on a record's boundary or lies within one record.
template <class F, int Tokens, int Panels, int Chunks>
struct alignas(8 * kRowBytes) Stage {  // the swizzle repeats every eight rows
  static_assert((Chunks & (Chunks - 1)) == 0);
  static_assert(cute::is_same_v<typename F::Input, typename F::Mma>, "activations are multiplied as they are loaded");
  static_assert(kChunkColumns * sizeof(typename F::Input) == kRowBytes, "a token's chunk is one swizzled row");
  static constexpr int kTokens = Tokens, kPanels = Panels, kChunks = Chunks, kRecords = F::records_in(Chunks);

  char x[Chunks][Tokens * kRowBytes];
  char words[Panels][Chunks][F::kChunkBytes];
  char records[Panels][kRecords][F::kRecordBytes];
};

// The planner's idea of a kernel's shared memory. Each kernel checks it against its own types, so that a
// disagreement fails the build.
template <int StageBytes, int EpilogueBytes>
struct Sizes {
  static constexpr int kStage = StageBytes, kEpilogue = EpilogueBytes;
};

}  // namespace dq
