// What a GEMM launch is told, and which part of it a block takes.
#pragma once

#include "formats/panel.cuh"
#include "gemm/activation.h"
#include "gemm/choices.cuh"

namespace dq {

// One tile's worth of the tokens that were sent to an expert. Entries past the last have no tokens.
struct alignas(16) Route {
  int expert, first_token, tokens, unused;
};

struct Problem {
  const void* x;
  const char* words;
  const char* records;
  const int* exponent;
  const void* bias;      // may be null
  const void* residual;  // may be null, or the output itself
  void* out;
  const void* routes;  // null for a dense layer; else Routes, or for a lone token the router's choices
  float* workspace;    // the multistage kernel's sums, when K is split over blocks

  int64_t x_stride, residual_stride, out_stride;  // in elements; x has a single row if its stride is 0
  int64_t tokens;
  int width;      // of the output
  int x_columns;  // those past it read as zero
  int panels;     // of one expert
  int chunks, records_per_panel;
  FloatType bias_type;
  int bias_width;  // of each expert's bias, or of each half if gated; the output may be padded beyond it
  Activation activation;
  int gated;  // the weight is [gate; up], and the output activation(gate) * up
  Gate gate;
  int wide_output;  // float32, for a later kernel to finish

  ChoiceFormat choices;  // of `routes`; all zero unless they are choices

  int tile_tokens;  // the most that a tile is given
  int channel_tiles, splits, stages;
  int prefetch_steps;  // brought to L2 while the kernel before still runs
  int evict_weights;   // they are read once, and should not push anything else out of L2
};

struct Work {
  int channel_tile, expert, tokens;
  int64_t first_token;
};

// Consecutive blocks take consecutive channel tiles, so that they share their activations, the larger operand, in L2.
__device__ inline Work locate(const Problem& p, unsigned tile) {
  const int channel_tile = tile % p.channel_tiles, token_tile = tile / p.channel_tiles;
  if (!p.routes) {
    const int64_t first_token = int64_t(token_tile) * p.tile_tokens;
    return {channel_tile, 0, int(min(p.tokens - first_token, int64_t(p.tile_tokens))), first_token};
  }
  if (p.choices.experts) {
    const int expert = p.choices.expert_of(p.routes, token_tile);
    return {channel_tile, expert, expert < 0 ? 0 : 1, token_tile};
  }
  const auto route = bit_cast<Route>(__ldcg(static_cast<const int4*>(p.routes) + token_tile));
  return {channel_tile, route.expert, route.tokens, route.first_token};
}

// The stored panel behind a tile's panel `local`. A gated tile alternates gate and up panels. Past the edge the last
// panel repeats, and its results are dropped.
__device__ inline int64_t stored_panel(const Problem& p, const Work& work, int tile_panels, int local) {
  const int half = p.panels / 2, index = work.channel_tile * tile_panels + local;
  const int panel = p.gated ? min(index / 2, half - 1) + local % 2 * half : min(index, p.panels - 1);
  return int64_t(work.expert) * p.panels + panel;
}

// A block's share of K, in steps of one stage. The planner never makes more splits than steps, so none is empty.
struct Steps {
  int first, count;

  __device__ Steps(const Problem& p, int stage_chunks, int split) {
    const int all = ceil_div(p.chunks, stage_chunks);
    first = all * split / p.splits;
    count = all * (split + 1) / p.splits - first;
    __builtin_assume(count > 0);
  }
};

}  // namespace dq
