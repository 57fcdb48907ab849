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
//
// A tile of two KV heads takes them for one head of twice the features, in which a query is zero outside its own half.
// An int4 row then fills a cache line, and the rows that a half tile has to spare save half of the softmax's work.
template <class Variant, int Strips, int WarpKeys, int WarpsQ, int WarpsK, int WarpsF, int Stages, int Resident,
          bool Half, int KvHeads>
struct AttentionTile : Variant {
  using V = Variant;
  static_assert(WarpsF == 1 || (WarpsK == 1 && Strips == 1 && !V::kQuantized));
  static_assert(WarpsK == 1 || (Strips == 1 && WarpsQ == 1));
  static_assert(!Half || (V::kQuantized && WarpsK > 1));
  static_assert(KvHeads == 1 || (KvHeads == 2 && Half && V::kBits == 4));
  static constexpr int kKvHeads = KvHeads;
  static constexpr int kKeyFeatures = KvHeads * V::kKeyFeatures, kValueFeatures = KvHeads * V::kValueFeatures;
  static constexpr int kStrips = Strips, kWarpKeys = WarpKeys, kWarpsK = WarpsK, kWarpsF = WarpsF;
  static constexpr int kWarps = WarpsQ * WarpsK * WarpsF, kThreads = 32 * kWarps, kStages = Stages,
                       kResident = Resident;
  static constexpr int kRows = 16 * Strips * WarpsQ, kKeys = WarpKeys * WarpsK;
  static constexpr bool kSplits = WarpsK > 1 || WarpsF > 1;
  static constexpr bool kStreams = kSplits && WarpsQ == 1;  // it is for decoding, which reads a key once
  static constexpr bool kRescalesLazily = kSplits;          // decoding has long rows, whose maxima seldom rise
  static constexpr bool kHalf = Half;             // only the first 8 rows are used, so the others need no arithmetic
  static constexpr bool kWholeStep = WarpsK > 1;  // the kernel can also append new keys, and merge splits

  using Queries = AtomTile<kRows, 2 * kKeyFeatures>;
  using Keys = AtomTile<kKeys, kKeyFeatures * V::kBits / 8>;
  using Values = cute::conditional_t<V::kValuesInKeys, Keys, AtomTile<kKeys, kValueFeatures * V::kBits / 8>>;

  // A stage is keys, values unless they lie in the keys, and for codes the scales of both as [key][group].
  static constexpr int kValuesAt = V::kValuesInKeys ? 0 : Keys::kBytes, kKeyScalesAt = kValuesAt + Values::kBytes;
  static constexpr int kScaleBytes = V::kQuantized ? kKeys * sizeof(float) : 0;  // of one scale for each key
  static constexpr int kValueScalesAt = kKeyScalesAt + V::scale_groups(kKeyFeatures) * kScaleBytes;
  static constexpr int kStageBytes =
      ceil_div(kValueScalesAt + V::scale_groups(kValueFeatures) * kScaleBytes, kRowBytes) * kRowBytes;

  // Warps that divide the features exchange partial scores.
  static constexpr int kExchangeAt = Queries::kBytes + Stages * kStageBytes;
  static constexpr int kExchangeBytes = WarpsF > 1 ? kThreads * 2 * WarpKeys : 0;
  static constexpr int kAssignmentBytes = 128, kSharedBytes = kExchangeAt + kExchangeBytes + kAssignmentBytes;

  // Which of the tile's KV heads a query head uses.
  static __device__ int own_kv_head(const Attention& p, const AttentionWork& work, int head) {
    return KvHeads > 1 && head - work.first_head >= p.group;
  }

  static __device__ int warp_q() { return threadIdx.x / 32 / WarpsK % WarpsQ; }
  static __device__ int warp_k() { return threadIdx.x / 32 % WarpsK; }
  static __device__ int warp_f() { return WarpsF == 1 ? 0 : threadIdx.x / 32 / WarpsQ; }
};

// Hides how a lane's offset came about. The compiler then adds constants to it within the loads and copies themselves,
// where it would otherwise spend a register on each sum.
__device__ inline int opaque(int offset) {
  asm("" : "+r"(offset));
  return offset;
}

// The offset in an AtomTile of a row's vector `first + own`, where all lanes have the same `first`. The 16-bit
// kernels need fewer registers if the compiler sees the whole sum.
template <class Tile, class Layout>
__device__ int lane_offset(int row, unsigned first, int own) {
  if constexpr (!Tile::kQuantized) return Layout::offset(row, first + own);
  const unsigned within = first % Layout::kAtomVectors;
  return opaque(Layout::offset(row, within + own)) + Layout::offset(0, first - within);
}

}  // namespace dq
