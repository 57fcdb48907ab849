// Brings keys and values to shared memory with cp.async. Rows and features past a request's end become zeros.
#pragma once

#include <cute/numeric/math.hpp>

#include "attention/multistage_tile.cuh"
#include "common/chain.cuh"
#include "common/sm80.cuh"

namespace dq {

// Brings the work's first keys and values to L2. A warp issues its lanes' prefetches one after another, so the keys
// are dealt out over all warps.
template <class Tile>
__device__ void prefetch_keys(const Attention& p, const AttentionWork& work) {
  constexpr int kBits = Tile::kKvHeads * Tile::kBits;
  const int count = min(work.blocks * Tile::kKeys, p.prefetch_keys);
#pragma unroll 1
  for (int i = threadIdx.x % 32 * Tile::kWarps + threadIdx.x / 32; i < count; i += Tile::kThreads) {
    const Place place = work.request.place_of_key(p, work.first_block * Tile::kKeys + i);
    if (!place.present(p)) continue;
    prefetch_to_l2(p.k + p.k_strides.of(place.outer, place.inner, work.kv_head), p.k_features * kBits / 8);
    if constexpr (!Tile::kValuesInKeys)
      prefetch_to_l2(p.v + p.v_strides.of(place.outer, place.inner, work.kv_head), p.v_features * kBits / 8);
  }
}

// Each warp loads its own run of a block's keys, a few whole rows at a time. With pages, a lane looks up one key's
// place a block ahead, so that the table's latency is hidden, and lends its address to the lanes that copy the row.
template <class Tile>
class KeyLoader {
  static constexpr int kRowLanes = Tile::Keys::kAtomVectors, kRowsAtOnce = 32 / kRowLanes;
  static constexpr int kWarpRows = cute::max(Tile::kKeys / Tile::kWarps, kRowsAtOnce);
  static_assert(kWarpRows <= 32 && kWarpRows % kRowsAtOnce == 0);

 public:
  __device__ KeyLoader(const Attention& p, const AttentionWork& work)
      : p_(p), work_(work), key_(work.first_block * Tile::kKeys + first_row()) {
    look_ahead();
  }

  __device__ void load_next(char* stage) {
    if (kWarpRows * Tile::kWarps > Tile::kKeys && first_row() >= Tile::kKeys) return;
    if constexpr (Tile::kPaged) load_from_pages(stage);
    else load_from_slot(stage);
    key_ += Tile::kKeys;
    look_ahead();
  }

  // Waits for the table entry that is on its way, by shuffling it to the lane that already has it. Without such a wait
  // before the main loop, ptxas can put one inside it, where every step then stalls on its newest lookup.
  __device__ void await_lookup() {
    if constexpr (Tile::kPaged) ahead_.outer = __shfl_sync(~0u, ahead_.outer, threadIdx.x % 32);
  }

 private:
  static __device__ int first_row() { return threadIdx.x / 32 * kWarpRows; }
  static __device__ int lane_row() { return threadIdx.x % 32 / kRowLanes; }

  __device__ void look_ahead() {
    if constexpr (Tile::kPaged) ahead_ = work_.request.place_of_key(p_, key_ + threadIdx.x % kWarpRows);
  }

  __device__ const char* address(const char* base, const Strides& strides, const Place& place) const {
    return base + strides.of(place.outer, place.inner, work_.kv_head);
  }

  // Without pages, only the lane's first row needs an address computed. The others lie a fixed stride apart.
  __device__ void load_from_slot(char* stage) const {
    static_assert(!Tile::kQuantized);
    const Place first = {work_.request.outer, work_.request.first_key + key_ + lane_row()};
    const char *k = address(p_.k, p_.k_strides, first), *v = address(p_.v, p_.v_strides, first);
    const int remaining = first.present(p_) ? work_.request.keys - key_ - lane_row() : 0;
#pragma unroll
    for (int pass = 0; pass < kWarpRows; pass += kRowsAtOnce) {
      copy_rows(stage, pass, k, v, pass < remaining);
      k += kRowsAtOnce * p_.k_strides.inner, v += kRowsAtOnce * p_.v_strides.inner;
    }
  }

  __device__ void load_from_pages(char* stage) const {
    const bool present = ahead_.present(p_);
    const uint32_t present_rows = __ballot_sync(~0u, present) >> lane_row();
    const char *k = address(p_.k, p_.k_strides, ahead_), *v = address(p_.v, p_.v_strides, ahead_);
#pragma unroll
    for (int pass = 0; pass < kWarpRows; pass += kRowsAtOnce) {
      const auto lent = [&](const char* own) {
        return bit_cast<const char*>(__shfl_sync(~0u, bit_cast<uint64_t>(own), pass + lane_row()));
      };
      copy_rows(stage, pass, lent(k), Tile::kValuesInKeys ? nullptr : lent(v), present_rows >> pass & 1);
    }
    if constexpr (Tile::kQuantized) {
      copy_scales<Tile::kKeyFeatures>(stage + Tile::kKeyScalesAt, address(p_.k_scales, p_.k_scale_strides, ahead_),
                                      present);
      copy_scales<Tile::kValueFeatures>(stage + Tile::kValueScalesAt, address(p_.v_scales, p_.v_scale_strides, ahead_),
                                        present);
    }
  }

  __device__ void copy_rows(char* stage, int pass, const char* k, const char* v, bool present) const {
    copy_row<typename Tile::Keys, Tile::kKeyFeatures>(stage, pass, k, p_.k_features, present);
    if constexpr (!Tile::kValuesInKeys)
      copy_row<typename Tile::Values, Tile::kValueFeatures>(stage + Tile::kValuesAt, pass, v, p_.v_features, present);
  }

  template <class Layout, int Features>
  static __device__ void copy_row(char* tile, int pass, const char* from, int features, bool present) {
    constexpr int kPerVector = 8 * Tile::kSpread, kVectors = Features / kPerVector;
    const unsigned lane = threadIdx.x % kRowLanes;
    from += lane * 16;
#pragma unroll
    for (int first = 0; first < kVectors; first += kRowLanes) {
      const int vector = first + lane;
      if (kVectors % kRowLanes && vector >= kVectors) break;
      // Only the last 64 features can be padding.
      const bool real = Tile::kQuantized || (first + kRowLanes) * 8 <= Features - 64 || vector * kPerVector < features;
      char* const to = tile + Layout::offset(first_row() + pass % 8 + lane_row(), vector);
      // A decode step does not come back to a row, so the row is marked to leave L2 first. A row that shares a cache
      // line with another head's is not marked, because that head's block may need the line later.
      constexpr bool kOnce = Tile::kStreams && kVectors * 16 % kRowBytes == 0;
      (kOnce ? stream_or_zero : copy_or_zero<>)(to + Layout::rows_down(pass / 8 * 8), from + first * 16,
                                                present && real);
    }
  }

  // Copies the scales of the key that this lane looked up. An instruction costs a cycle for each cache line that it
  // touches, so the copies are as wide, and as few, as possible: lanes that looked up the same key share them out.
  template <int Features>
  static __device__ void copy_scales(char* scales, const char* from, bool present) {
    constexpr int kBytes = Tile::scale_groups(Features) * sizeof(float), kWidth = cute::gcd(kBytes, 16);
    char* const to = scales + (first_row() + threadIdx.x % kWarpRows) * kBytes;
#pragma unroll
    for (int first = 0; first < kBytes; first += 32 / kWarpRows * kWidth) {
      const int at = first + threadIdx.x % 32 / kWarpRows * kWidth;
      if (at < kBytes) copy_or_zero<kWidth>(to + at, from + at, present);
    }
  }

  const Attention& p_;
  const AttentionWork& work_;
  int key_;
  Place ahead_;
};

}  // namespace dq
