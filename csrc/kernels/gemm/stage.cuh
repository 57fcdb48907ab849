// One stage of a GEMM's pipeline in shared memory.
#pragma once

#include "common/swizzle.cuh"
#include "gemm/encoding.cuh"

namespace dq {

template <class F, int Tokens, int Panels, int Chunks>
struct StageOperands {
  static constexpr int kRecords = F::records_in(Chunks);
  static constexpr int kRows = Chunks / F::kRowChunks;  // of each token's activations

  char x[kRows][Tokens * kRowBytes];
  char words[Panels][Chunks][F::kChunkBytes];
  char records[Panels][kRecords][F::kRecordBytes];
};

// int8 activations have a scale for each of those rows.
template <class F, int Tokens, int Panels, int Chunks>
struct ScaledOperands : StageOperands<F, Tokens, Panels, Chunks> {
  float x_scales[Chunks / F::kRowChunks][Tokens];
};

// Its depth is a power of two, so a stage starts on a record's boundary or lies within one record.
template <class F, int Tokens, int Panels, int Chunks>
struct alignas(8 * kRowBytes) Stage  // the swizzle repeats every eight rows
    : cute::conditional_t<F::kIsInt8, ScaledOperands<F, Tokens, Panels, Chunks>,
                          StageOperands<F, Tokens, Panels, Chunks>> {
  static_assert(cute::is_same_v<typename F::Input, typename F::Mma>, "activations are multiplied as they are loaded");
  static_assert((Chunks & (Chunks - 1)) == 0 && Chunks % F::kRowChunks == 0);
  static constexpr int kTokens = Tokens, kPanels = Panels, kChunks = Chunks;
};

// The planner's idea of a kernel's shared memory. Each kernel checks it against its own types, so that a
// disagreement fails the build.
template <int StageBytes, int EpilogueBytes>
struct Sizes {
  static constexpr int kStage = StageBytes, kEpilogue = EpilogueBytes;
};

}  // namespace dq
