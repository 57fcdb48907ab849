// What the weight formats share. Each has a reader, which walks along a panel and turns it into float32 weights:
//
//   kColumns, kVectors                  the columns of a chunk, and the vectors that one row's weights for them fill
//   column_at(i)                        the column, within its chunk, of the i-th of those weights
//   Reader(tile)                        starts at the front of the tile's panel
//   enter(column)                       moves to the next chunk, which starts at `column`, and returns its words
//   decode(words, pair, h, weights)     the chunk's weights for the row at position 2 * pair + h
//   finished(position, sum)             a row's sum, times any factor that its weights have left out

// A "line" is 16 consecutive words. It holds one pair of rows (r and r + 8 of a strip) for one chunk of columns.
// Bit field 2 * slot + h of each of its words belongs to the pair's row h, so one shift of the line isolates 16 weights
// of one row. The float32 loops put the activations in that same order, so their weights never cross lanes.
template <int kBits>
class LineReader {
 public:
  static constexpr int kCodeBits = kBits, kColumns = kLineWords * 16 / kBits, kVectors = kColumns / kLanes;

  static constexpr int column_at(int i) {
    constexpr int kSlots = 16 / kBits;
    const int slot = i / kLineWords, word = i % kLineWords, lane = word / 4;
    return 4 * kSlots * (word % 4) + 8 * (slot % (kSlots / 2)) + 2 * lane + slot / (kSlots / 2);
  }

  DQ_INLINE explicit LineReader(const Tile& tile) : weight_(tile.weight), panel_(tile.panel) {}

  DQ_INLINE float finished(int, float sum) const { return sum; }

 protected:
  // The words that hold vector v of a pair's rows, and the lowest bit of row h's codes in them.
  static DQ_INLINE Ints load_words(const uint32_t* lines, int pair, int v) {
    Ints words;
    std::memcpy(&words, lines + pair * kLineWords + v % kLineVectors * kLanes, sizeof words);
    return words;
  }

  static constexpr int code_shift(int v, int h) { return kBits * (v / kLineVectors * 2 + h); }

  DQ_INLINE const uint32_t* words_at(int64_t column) const {
    return weight_.words + (panel_ * weight_.stored_columns + column) * (kPanelRows * kBits / 32);
  }

  DQ_INLINE const char* record_at(int64_t column) const {
    return weight_.record(panel_, weight_.record_span ? column / weight_.record_span : 0);
  }

  // A span is a power of two, or 0 for the whole row. Then the mask has every bit, and only column 0 passes.
  DQ_INLINE bool starts_record(int64_t column) const { return (column & (weight_.record_span - 1)) == 0; }

  const Weight& weight_;
  const int64_t panel_;

 private:
  static constexpr int kLineVectors = kLineWords / kLanes;
};

DQ_INLINE Ints lane_indices() {
  Ints indices{};
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// With 4-bit codes, a vector's lane i lies in the (i % 4)-th 16 columns of the chunk. This gives `first` to the lanes
// in the chunk's first 32 columns, and `second` to the others.
DQ_INLINE Floats by_half_chunk(float first, float second) {
  return (lane_indices() & 2) != 0 ? splat(second) : splat(first);
}
