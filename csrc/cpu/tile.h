// One thread's unit of work: a panel of the weight times a few tokens, over all columns.
#pragma once

#include <span>
#include <string_view>

#include "operands.h"

namespace dq::cpu {

constexpr int kTileTokens = 48;               // each decoded weight serves this many tokens, unless a kernel takes more
constexpr int kPassTokens = 4 * kTileTokens;  // bounds the scratch memory, and the largest tile
constexpr int kBlockColumns = 512;            // a few tokens' activations for one block stay in the L1 cache
constexpr int kLineWords = 16;                // of a cache line, and of the widest vector

// The panel's row that words and records keep at `position`.
constexpr int row_at(int position) { return position / 16 * 16 + position % 2 * 8 + position % 16 / 2; }

struct alignas(64) Workspace {
  float sums[kTileTokens * kPanelRows * kLineWords];  // [token][position][lane]
  float weights[kPanelRows * kBlockColumns];          // [position][column]
};

struct Tile {
  const Weight& weight;
  int64_t panel;
  int tokens;
  const float* x;  // [block][tokens * kBlockColumns], as `Kernel::reorder` wrote it, and aligned like Workspace
  float* y;        // [token][kPanelRows], with rows `y_stride` apart
  int64_t y_stride;
};

// The code for one packing on one instruction set.
struct Kernel {
  // Writes one token's activations into the block that it shares with its tile's others, in the order of the weights.
  void (*reorder)(const float* natural, int columns, int token, int tokens, float* block);
  void (*multiply)(const Tile&, Workspace&);
  int tile_tokens = kTileTokens;  // the most that one call of `multiply` takes
};

struct Format {
  std::string_view name;
  Kernel (*kernel)(const Weight&);
};

// The list in formats.h, compiled for each instruction set.
using Formats = std::span<const Format>;
Formats portable_formats();
#ifdef __x86_64__
Formats avx2_formats();
Formats avx512_formats();
Formats avx512_bfloat16_formats();  // the list in bfloat16/readers.h, for bfloat16 activations only
#endif

}  // namespace dq::cpu
