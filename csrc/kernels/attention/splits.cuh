// Decoding: which part of which request's keys a block takes.
//
// Requests get parts in proportion to their lengths, so that one long request among short ones fills the GPU. Every
// warp works that out from the lengths for itself, which is quicker than a launch to plan it.
#pragma once

#include "attention/work.cuh"
#include "common/warp.cuh"

namespace dq {

struct Split {
  int request = -1;  // negative if the launch has more blocks than this batch needs
  int index, count;  // this part, and how many the request has
  int slot;          // where the partial result goes
};

__device__ inline int visible_blocks(const Attention& p, int r, int block_keys) {
  if (r >= p.batch) return 0;
  const Request request(p, r);
  const int keys = clamp(int64_t(p.left) + request.queries, 0, request.keys);
  return request.queries > 0 ? ceil_div(keys, block_keys) : 0;
}

// A request has at least one part and at most its share of split_target, so batch + split_target slots are enough.
__device__ inline Split balanced_split(const Attention& p, int slot, int block_keys) {
  const int lane = threadIdx.x % 32;
  unsigned total = 0;
  for (int r = lane; r < p.batch; r += 32) total += visible_blocks(p, r, block_keys);
  const float parts_per_block = __fdiv_rd(p.split_target, max(__reduce_add_sync(~0u, total), 1u)) * 1.000001f;

  for (int first_request = 0, taken = 0; first_request < p.batch; first_request += 32) {
    const int blocks = visible_blocks(p, first_request + lane, block_keys);
    const int share = max(min(min(int(blocks * parts_per_block), blocks), p.most_splits), 1);
    const int count = first_request + lane < p.batch ? share : 0;
    const int end = taken + warp_prefix_sum(count) + count;
    if (const unsigned past = __ballot_sync(~0u, end > slot)) {
      const int owner = __ffs(past) - 1;
      return {first_request + owner, slot - __shfl_sync(~0u, end - count, owner), __shfl_sync(~0u, count, owner), slot};
    }
    taken = __shfl_sync(~0u, end, 31);
  }
  return {};
}

// Every request has most_splits parts, or as many as the caller says. The slots are laid out as [most_splits][batch].
__device__ inline Split fixed_split(const Attention& p, int slot) {
  const int r = slot % p.batch, index = slot / p.batch;
  const int count = p.split_counts ? clamp(p.split_counts[r], 1, p.most_splits) : p.most_splits;
  return index < count || p.keep_parts ? Split{r, index, count, slot} : Split{};
}

// Leaves `work` with only this part's blocks of keys. Parts differ by one block at most.
__device__ inline void narrow_to(const Split& split, AttentionWork& work) {
  const unsigned each = unsigned(work.blocks) / split.count, longer = work.blocks - each * split.count;
  work.first_block += each * split.index + min(split.index, longer);
  work.blocks = split.index < split.count ? each + (split.index < longer) : 0;
}

// A thread block's tile and its part of the keys, found by one whole warp. The tile may have no tokens.
template <bool CanSplit>
__device__ AttentionWork find_work(const Attention& p, unsigned block, int block_keys, Split& split) {
  if (!CanSplit || !(p.partial_out || p.clustered)) return locate(p, block, block_keys);
  const unsigned head_groups = p.heads / p.pack, tiles = head_groups * p.token_tiles;
  const unsigned cluster = p.clustered ? p.most_splits : 1, slot = block / cluster / tiles;
  const unsigned tile = block / cluster - slot * tiles;
  if (p.clustered) split = {int(slot), int(block % cluster), p.most_splits};
  else split = p.split_target ? balanced_split(p, slot, block_keys) : fixed_split(p, slot);
  if (split.request < 0) return {};
  AttentionWork work(p, split.request, tile % head_groups, tile / head_groups, block_keys);
  narrow_to(split, work);
  return work;
}

// Whether find_work would find `work` again. The answer is no wherever the work depends on other requests too.
__device__ inline bool is_unchanged(const Attention& p, const AttentionWork& work) {
  if (p.split_target || p.split_counts || p.packed_tiles) return false;
  if (p.q_offsets || p.k_offsets || p.slots || p.left_pad) return Request(p, work.request.index) == work.request;
  return !p.lengths || p.lengths[work.request.index] == work.request.cached;
}

}  // namespace dq
