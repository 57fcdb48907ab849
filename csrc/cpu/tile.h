// One thread's unit of work: a panel of the weight times a few tokens, over all columns.
#pragma once

#include <span>

#include "operands.h"

namespace dq::cpu {

constexpr int kTileTokens = 48;     // each decoded weight serves this many tokens
constexpr int kBlockColumns = 512;  // a few tokens' activations for one block stay in the L1 cache
constexpr int kLineWords = 16;      // of a cache line, and of the widest vector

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
  const float* x;  // [block][token][kBlockColumns], reordered, and aligned like Workspace
  float* y;        // [token][kPanelRows], with rows `y_stride` apart
  int64_t y_stride;
};

// The code for one packing on one instruction set.
struct Kernel {
  void (*reorder)(const float* natural, int columns, float* ordered);  // puts activations in the order of the weights
  void (*multiply)(const Tile&, Workspace&);
};

struct Format {
  const char* name;
  Kernel (*kernel)(const Weight&);
};

// The list in formats.h, compiled for each instruction set.
using Formats = std::span<const Format>;
Formats portable_formats();
#ifdef __x86_64__
Formats avx2_formats();
Formats avx512_formats();
#endif

}  // namespace dq::cpu
