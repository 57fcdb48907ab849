// One tile of queries with the keys that it sees, and the order in which tiles are taken.
#pragma once

#include "attention/problem.cuh"

namespace dq {

struct Row {
  int token, head;  // the token is counted within the request
  bool real;
};

struct AttentionWork {
  Request request;
  int first_head, kv_head, first_token, tokens;
  int first_block, blocks;  // the blocks of keys that some row's window reaches

  AttentionWork() = default;

  __device__ AttentionWork(const Attention& p, int r, int head_group, int token_tile, int block_keys)
      : request(p, r), first_head(head_group * p.pack), kv_head(first_head / p.group) {
    first_token = token_tile * p.tile_tokens;
    tokens = min(request.queries - first_token, p.tile_tokens);
    const int first = clamp(position(first_token) - int64_t(p.left), 0, request.keys);
    const int end = clamp(position(first_token + tokens) + int64_t(p.right), 0, request.keys);
    first_block = first / block_keys;
    blocks = end > first ? (end - 1) / block_keys + 1 - first_block : 0;
  }

  // The key at which a query stands: the last query and the last key are aligned.
  __device__ int position(int token) const { return token + request.keys - request.queries; }

  __device__ Row row(const Attention& p, unsigned index) const {
    const int token = p.by_pack.divide(index);
    return {first_token + token, first_head + int(index) - token * p.pack, token < tokens};
  }

  // The keys from `first` up to `end` are seen by every row, and need no mask.
  struct Unmasked {
    int first, end;

    __device__ bool contains(int key, int count) const { return key >= first && key + count <= end; }
  };

  __device__ Unmasked unmasked(const Attention& p) const {
    return {clamp(position(first_token + tokens - 1) - int64_t(p.left), 0, request.keys),
            clamp(position(first_token) + int64_t(p.right) + 1, 0, request.keys)};
  }
};

// Packed request r owns the tiles from offsets[r] / tile_tokens + r on. That leaves at most one of its tiles empty,
// and needs no prefix sum over the requests.
__device__ inline int first_packed_tile(const Attention& p, int r) {
  return clamp(p.q_offsets[r], 0, p.q_inner) / p.tile_tokens + r;
}

// Tiles are taken head by head, so that blocks share their keys in L2. A head's last queries come first: under a causal
// mask they have the most keys. The last few heads interleave their tiles, so that the launch ends with many short
// tiles and the SMs finish together. The result may have no tokens.
__device__ inline AttentionWork locate(const Attention& p, unsigned tile, int block_keys) {
  const unsigned head_groups = p.heads / p.pack, all = p.packed_tiles ? head_groups : head_groups * p.batch;
  const unsigned first = min(tile / p.token_tiles, all - p.mixed), within = tile - first * p.token_tiles;
  const unsigned width = first < all - p.mixed ? 1 : p.mixed, group = first + within % width;
  int r = group / head_groups, token_tile = p.token_tiles - 1 - within / width;
  if (p.packed_tiles) {  // bisect for the request that owns this tile
    for (int end = p.batch; end - r > 1;) {
      const int middle = (r + end) / 2;
      if (first_packed_tile(p, middle) <= token_tile) r = middle;
      else end = middle;
    }
    token_tile -= first_packed_tile(p, r);
  }
  AttentionWork work(p, r, group % head_groups, max(token_tile, 0), block_keys);
  if (token_tile < 0) work.tokens = 0;
  return work;
}

}  // namespace dq
