// The inner loops for bfloat16 activations on AVX-512's dot products, which do two multiplications in each lane.
//
// A bfloat16 holds every code's value exactly, but not its product with a scale. So the dot products take the bare
// values, and each group's sum is scaled afterwards. A lane belongs to one row, so one multiplication scales 16 sums.
//
// Both paths add the same products in the same order, so a token's result does not depend on the batch.

#define DQ_INLINE_LAMBDA __attribute__((always_inline))

// A "stretch" is the columns that are decoded at once. A group that is wider is summed and scaled stretch by stretch.
constexpr int kStretchColumns = 128, kStretchPairs = kStretchColumns / 2;
constexpr int kSmallestGroup = 16;

using PanelFloats = Floats[kStrips];  // one for each position

// Adds each lane's two values times the two activations. This is assembly because the intrinsic needs a compiler
// target that the rest of avx512.cpp must not have.
DQ_INLINE void add_dot_products(Floats& sums, Ints values, int32_t activations) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(values), "v"(Ints{} + activations));
}

// A block's activations lie two to a word, as [stretch][token][kStretchPairs], so the loops read them front to back.
constexpr size_t word_in_block(size_t column, int token, int tokens) {
  return (column / kStretchColumns * tokens + token) * kStretchPairs + column % kStretchColumns / 2;
}

// The first token's activations, from `column` to the end of its stretch.
DQ_INLINE const int32_t* activations_at(const Tile& tile, size_t column) {
  const float* block = tile.x + column / kBlockColumns * tile.tokens * kBlockColumns;
  return reinterpret_cast<const int32_t*>(block) + word_in_block(column % kBlockColumns, 0, tile.tokens);
}

template <int kTokens>
DQ_INLINE void clear(PanelFloats (&sums)[kTokens]) {
  // With `= {}`, GCC would keep the sums in memory.
  _Pragma("GCC unroll 32") for (int i = 0; i < kTokens * kStrips; ++i) sums[i / kStrips][i % kStrips] = Floats{};
}

template <int kTokens>
DQ_INLINE void add_scaled(const PanelFloats (&unscaled)[kTokens], const PanelFloats& scales, PanelFloats* sums) {
  DQ_UNROLL for (int t = 0; t < kTokens; ++t) {
    DQ_UNROLL for (int s = 0; s < kStrips; ++s) sums[t][s] = fma(unscaled[t][s], scales[s], sums[t][s]);
  }
}

// Few tokens: never stores a decoded weight.
template <class Reader, int kTokens = kSweepTokens>
void dot_few(const Tile& tile, PanelFloats* __restrict sums) {
  if constexpr (kTokens > 1) {
    if (tile.tokens < kTokens) return dot_few<Reader, kTokens - 1>(tile, sums);
  }
  Reader reader(tile);
  const int64_t columns = tile.weight.stored_columns;
  const int group_columns = reader.group_columns();
  PanelFloats unscaled[kTokens];
  clear(unscaled);
  for (int64_t column = 0, group_start = 0; column < columns;) {
    const Chunk<Reader> chunk(reader, column);
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      const int32_t* x = activations_at(tile, column);
      chunk.decode(quarter, [&](int pair, int s, Ints values) DQ_INLINE_LAMBDA {
        DQ_UNROLL for (int t = 0; t < kTokens; ++t) {
          add_dot_products(unscaled[t][s], values, x[t * kStretchPairs + pair]);
        }
      });
      column += chunk.kQuarterColumns;
      if (column == group_start + group_columns || column == columns) {
        PanelFloats scales;
        reader.load_scales(group_start, scales);
        add_scaled(unscaled, scales, sums);
        clear(unscaled);
        group_start = column;
      }
    }
  }
}

// A stretch of a panel, decoded. It fills half of the L1 cache.
struct Stretch {
  Ints values[kStretchPairs][kStrips];
  PanelFloats scales[kStretchColumns / kSmallestGroup];
  int pairs, group_pairs;

  template <class Reader>
  DQ_INLINE void fill(Reader& reader, int64_t start, int columns) {
    pairs = columns / 2;
    group_pairs = reader.group_columns() / 2;
    for (int group = 0; group * group_pairs < pairs; ++group) {
      reader.load_scales(start + 2 * group * group_pairs, scales[group]);
    }
    auto* next = values;
    for (int column = 0; column < columns; column += Reader::kColumns) {
      const Chunk<Reader> chunk(reader, start + column);
      for (int quarter = 0; quarter < kQuarters; ++quarter, next += chunk.kQuarterPairs) {
        chunk.decode(quarter, [&](int pair, int s, Ints decoded) DQ_INLINE_LAMBDA { next[pair][s] = decoded; });
      }
    }
  }
};

// sums += a stretch times up to kTokens tokens.
template <int kTokens = kStepTokens>
void dot_stretch(const Stretch& stretch, const int32_t* x, int tokens, PanelFloats* __restrict sums) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return dot_stretch<kTokens - 1>(stretch, x, tokens, sums);
  }
  for (int64_t pair = 0, group = 0; pair < stretch.pairs; ++group) {
    PanelFloats unscaled[kTokens];
    clear(unscaled);
    const int64_t end = std::min<int64_t>(pair + stretch.group_pairs, stretch.pairs);
    do {
      prefetch(reinterpret_cast<const uint32_t*>(x) + pair * kTokens);  // for the tokens that come next
      DQ_UNROLL for (int t = 0; t < kTokens; ++t) {
        DQ_UNROLL for (int s = 0; s < kStrips; ++s) {
          add_dot_products(unscaled[t][s], stretch.values[pair][s], x[t * kStretchPairs + pair]);
        }
      }
    } while (++pair < end);
    add_scaled(unscaled, stretch.scales[group], sums);
  }
}

// Many tokens: decodes one stretch at a time into the cache, where all of them use it.
template <class Reader>
void dot_many(const Tile& tile, PanelFloats* sums) {
  Reader reader(tile);
  Stretch stretch;
  for (int64_t start = 0; start < tile.weight.stored_columns; start += kStretchColumns) {
    stretch.fill(reader, start, std::min<int64_t>(kStretchColumns, tile.weight.stored_columns - start));
    for (int t = 0; t < tile.tokens; t += kStepTokens) {
      dot_stretch(stretch, activations_at(tile, start) + t * kStretchPairs, tile.tokens - t, sums + t);
    }
  }
}

template <class Reader>
void dot(const Tile& tile, Workspace& workspace) {
  static_assert(kPassTokens * sizeof(PanelFloats) <= sizeof workspace.sums);
  auto* sums = reinterpret_cast<PanelFloats*>(workspace.sums);
  std::memset(sums, 0, tile.tokens * sizeof *sums);
  tile.tokens <= kSweepTokens ? dot_few<Reader>(tile, sums) : dot_many<Reader>(tile, sums);
  const Reader reader(tile);
  for (int t = 0; t < tile.tokens; ++t) {
    for (int position = 0; position < kPanelRows; ++position) {
      tile.y[t * tile.y_stride + row_at(position)] =
          reader.finished(position, workspace.sums[t * kPanelRows + position]);
    }
  }
}

// The activations were bfloat16 before, so they lose no bit.
template <class Reader>
void reorder_pairs(const float* __restrict natural, int columns, int token, int tokens, float* __restrict block) {
  using Order = Chunk<Reader>;
  for (int column = 0; column < columns; column += Order::kQuarterColumns) {
    auto* pairs = reinterpret_cast<int32_t*>(block) + word_in_block(column, token, tokens);
    DQ_UNROLL for (int i = 0; i < Order::kQuarterPairs; ++i) {
      const float* pair = natural + column + Order::column_of(i);
      pairs[i] = bit_cast<uint32_t>(pair[0]) >> 16 | bit_cast<uint32_t>(pair[1]);
    }
  }
}

template <class Reader>
Kernel dot_kernel_with(const Weight&) {
  return {reorder_pairs<Reader>, dot<Reader>, kPassTokens};
}
