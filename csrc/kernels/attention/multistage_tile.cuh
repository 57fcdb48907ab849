// The shape of the multistage attention kernel, and its shared memory.
#pragma once

#include "attention/atoms.cuh"
#include "attention/scores.cuh"

namespace dq {

// Features are rounded up to a multiple of 32; the loaders fill the rest with zeros.
template <class Element, int KeyFeatures, int ValueFeatures, int Bits, bool ValuesInKeys, bool Paged, Mode How>
struct Variant {
  using T = Element;
  static constexpr int kKeyFeatures = KeyFeatures, kValueFeatures = ValueFeatures, kBits = Bits;
  static constexpr bool kValuesInKeys = ValuesInKeys, kPaged = Paged, kQuantized = Bits < 16;
  static constexpr Mode kMode = How;
  static constexpr int kSpread = 16 / Bits;  // features in 16 bits

  static constexpr int scale_groups(int features) { return Bits == 4 ? features / kInt4Group : 1; }
};

// Warps divide a tile over queries (prefill), over keys (decode), or over features (heads too wide for one warp).
template <class Variant, int Strips, int WarpKeys, int WarpsQ, int WarpsK, int WarpsF, int Stages, int Resident,
          bool Wgmma, bool Half>
struct AttentionTile : Variant {
  using V = Variant;
  static_assert(WarpsF == 1 || (WarpsK == 1 && Strips == 1 && !V::kQuantized));
  static_assert(WarpsK == 1 || Strips == 1);
  static_assert(!Half || (V::kQuantized && Strips == 1 && WarpsQ == 1));
  static constexpr int kStrips = Strips, kWarpKeys = WarpKeys, kWarpsQ = WarpsQ, kWarpsK = WarpsK, kWarpsF = WarpsF;
  static constexpr int kWarps = WarpsQ * WarpsK * WarpsF, kThreads = 32 * kWarps, kStages = Stages,
                       kResident = Resident;
  static constexpr int kRows = 16 * Strips * WarpsQ, kKeys = WarpKeys * WarpsK;
  static constexpr int kLoadingWarps = Wgmma ? 4 : kWarps;
  static constexpr bool kSplits = WarpsK > 1 || WarpsF > 1, kWgmma = Wgmma;
  static constexpr bool kRescalesLazily = kSplits;  // decoding has long rows, whose maxima seldom rise
  static constexpr bool kHalf = Half;               // only the first 8 rows are used, so the others need no arithmetic
  static constexpr bool kWholeStep = WarpsK > 1;    // the kernel can also append new keys, and merge splits

  using Queries = AtomTile<kRows, 2 * V::kKeyFeatures>;
  using Keys = AtomTile<kKeys, V::kKeyFeatures * V::kBits / 8>;
  using Values = cute::conditional_t<V::kValuesInKeys, Keys, AtomTile<kKeys, V::kValueFeatures * V::kBits / 8>>;

  // A stage is keys, values unless they lie in the keys, and for codes the scales of both as [key][group].
  static constexpr int kValuesAt = V::kValuesInKeys ? 0 : Keys::kBytes, kKeyScalesAt = kValuesAt + Values::kBytes;
  static constexpr int kScaleBytes = V::kQuantized ? kKeys * sizeof(float) : 0;  // of one scale for each key
  static constexpr int kValueScalesAt = kKeyScalesAt + V::scale_groups(V::kKeyFeatures) * kScaleBytes;
  static constexpr int kStageBytes =
      ceil_div(kValueScalesAt + V::scale_groups(V::kValueFeatures) * kScaleBytes, kRowBytes) * kRowBytes;

  // Warps that divide the features exchange partial scores, or with wgmma 16-bit probabilities and a softmax's state.
  static constexpr int kExchangeAt = Queries::kBytes + Stages * kStageBytes;
  static constexpr int kExchangeBytes = Wgmma ? 128 * (WarpKeys + 16) : WarpsF > 1 ? kThreads * 2 * WarpKeys : 0;
  static constexpr int kAssignmentBytes = 128, kSharedBytes = kExchangeAt + kExchangeBytes + kAssignmentBytes;

  static __device__ int warp_q() { return threadIdx.x / 32 / WarpsK % WarpsQ; }
  static __device__ int warp_k() { return threadIdx.x / 32 % WarpsK; }
  static __device__ int warp_f() { return WarpsF == 1 ? 0 : threadIdx.x / 32 / WarpsQ; }
};

}  // namespace dq
