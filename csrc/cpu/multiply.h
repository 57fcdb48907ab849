// The inner loops, written once on the compilers' vector types. Each instruction set's file includes this inside an
// unnamed namespace, after defining
//   Floats, Ints             its vectors
//   splat, splat_four        one float in every lane; four floats in every four lanes
//   fma, lesser, total       a * b + c; the minimum; the sum of the lanes
//   look_up                  table[index % lanes] in each lane
//   kFewTokens               up to this many tokens, weights are multiplied straight from registers,
//   kSweepTokens             by this many at a time
//   kStepRows, kStepTokens   the accumulators that its registers hold for more than a few tokens
//
// A Reader is a weight format's part, which formats/panel.h describes. Every lane of every sum takes its products in
// the reader's order on both paths, so a token's result does not depend on the batch, down to the last bit.

#define DQ_UNROLL _Pragma("GCC unroll 16")

constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr int kBlockVectors = kBlockColumns / kLanes;
constexpr int kPairs = kPanelRows / 2;
constexpr int kPrefetchWords = 1024;  // hardware prefetchers stop at the end of a page

DQ_INLINE void prefetch(const uint32_t* words) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(words) + kPrefetchWords * 4));
}

// Few tokens: sweeps the panel, front to back, for up to kTokens from `first` on, and never stores a decoded weight.
template <class Reader, int kTokens = kSweepTokens>
void multiply_few(const Tile& tile, int first, Floats* __restrict sums) {
  if constexpr (kTokens > 1) {
    if (tile.tokens - first < kTokens) return multiply_few<Reader, kTokens - 1>(tile, first, sums);
  }
  Reader reader(tile);
  for (int64_t column = 0; column < tile.weight.stored_columns; column += Reader::kColumns) {
    const uint32_t* lines = reader.enter(column);
    const float* block = tile.x + (column / kBlockColumns * tile.tokens + first) * kBlockColumns;
    const Floats* __restrict x = reinterpret_cast<const Floats*>(block + column % kBlockColumns);
    for (int pair = 0; pair < kPairs; ++pair) {
      prefetch(lines + pair * kLineWords);
      Floats weights[2][Reader::kVectors];
      DQ_UNROLL for (int h = 0; h < 2; ++h) reader.decode(lines, pair, h, weights[h]);
      DQ_UNROLL for (int h = 0; h < 2; ++h) {
        DQ_UNROLL for (int t = 0; t < kTokens; ++t) {
          Floats sum = sums[t * kPanelRows + 2 * pair + h];
          DQ_UNROLL for (int v = 0; v < Reader::kVectors; ++v) sum = fma(weights[h][v], x[t * kBlockVectors + v], sum);
          sums[t * kPanelRows + 2 * pair + h] = sum;
        }
      }
    }
  }
}

// sums += a decoded block times up to kTokens tokens.
template <int kTokens = kStepTokens>
void multiply_block(const Floats* weights, const Floats* x, int tokens, int vectors, Floats* sums) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_block<kTokens - 1>(weights, x, tokens, vectors, sums);
  }
  for (int first = 0; first < kPanelRows; first += kStepRows) {
    Floats held[kTokens][kStepRows];
    DQ_UNROLL for (int t = 0; t < kTokens; ++t) {
      DQ_UNROLL for (int r = 0; r < kStepRows; ++r) held[t][r] = sums[t * kPanelRows + first + r];
    }
    for (int v = 0; v < vectors; ++v) {
      DQ_UNROLL for (int t = 0; t < kTokens; ++t) {
        DQ_UNROLL for (int r = 0; r < kStepRows; ++r) {
          held[t][r] = fma(weights[(first + r) * kBlockVectors + v], x[t * kBlockVectors + v], held[t][r]);
        }
      }
    }
    DQ_UNROLL for (int t = 0; t < kTokens; ++t) {
      DQ_UNROLL for (int r = 0; r < kStepRows; ++r) sums[t * kPanelRows + first + r] = held[t][r];
    }
  }
}

// Many tokens: decodes one block of columns at a time into the cache, where all of them use it.
template <class Reader>
void multiply_many(const Tile& tile, Floats* __restrict weights, Floats* sums) {
  Reader reader(tile);
  for (int64_t start = 0; start < tile.weight.stored_columns; start += kBlockColumns) {
    const int columns = std::min<int64_t>(kBlockColumns, tile.weight.stored_columns - start);
    for (int column = 0; column < columns; column += Reader::kColumns) {
      const uint32_t* lines = reader.enter(start + column);
      for (int pair = 0; pair < kPairs; ++pair) {
        prefetch(lines + pair * kLineWords);
        Floats decoded[2][Reader::kVectors];
        DQ_UNROLL for (int h = 0; h < 2; ++h) reader.decode(lines, pair, h, decoded[h]);
        DQ_UNROLL for (int h = 0; h < 2; ++h) {
          DQ_UNROLL for (int v = 0; v < Reader::kVectors; ++v) {
            weights[(2 * pair + h) * kBlockVectors + column / kLanes + v] = decoded[h][v];
          }
        }
      }
    }
    const auto* x = reinterpret_cast<const Floats*>(tile.x + start * tile.tokens);
    for (int t = 0; t < tile.tokens; t += kStepTokens) {
      multiply_block(weights, x + t * kBlockVectors, tile.tokens - t, columns / kLanes, sums + t * kPanelRows);
    }
  }
}

template <class Reader>
void multiply(const Tile& tile, Workspace& workspace) {
  auto* sums = reinterpret_cast<Floats*>(workspace.sums);
  std::memset(sums, 0, tile.tokens * kPanelRows * sizeof(Floats));
  if (tile.tokens <= kFewTokens) {
    for (int t = 0; t < tile.tokens; t += kSweepTokens) multiply_few<Reader>(tile, t, sums + t * kPanelRows);
  } else {
    multiply_many<Reader>(tile, reinterpret_cast<Floats*>(workspace.weights), sums);
  }
  Reader reader(tile);
  for (int t = 0; t < tile.tokens; ++t) {
    for (int position = 0; position < kPanelRows; ++position) {
      tile.y[t * tile.y_stride + row_at(position)] = reader.finished(position, total(sums[t * kPanelRows + position]));
    }
  }
}

template <class Reader>
void reorder(const float* __restrict natural, int columns, int token, int, float* __restrict block) {
  float* ordered = block + token * kBlockColumns;
  for (int chunk = 0; chunk < columns; chunk += Reader::kColumns) {
#pragma GCC unroll 64
    for (int i = 0; i < Reader::kColumns; ++i) ordered[chunk + i] = natural[chunk + Reader::column_at(i)];
  }
}

template <class Reader>
Kernel kernel_with(const Weight&) {
  return {reorder<Reader>, multiply<Reader>};
}
