// Plain float32 weights, row by row, padded to whole panels and chunks. Python dequantizes to these where a format has
// no reader of its own.
class DenseReader {
 public:
  static constexpr int kColumns = 64, kVectors = kColumns / kLanes;

  static constexpr int column_at(int i) { return i; }

  DQ_INLINE explicit DenseReader(const Tile& tile)
      : stride_(tile.weight.stored_columns), panel_(tile.weight.words + tile.panel * kPanelRows * stride_) {}

  DQ_INLINE const uint32_t* enter(int64_t column) const { return panel_ + column; }

  DQ_INLINE void decode(const uint32_t* words, int pair, int h, Floats (&weights)[kVectors]) const {
    std::memcpy(weights, words + row_at(2 * pair + h) * stride_, sizeof weights);
  }

  DQ_INLINE float finished(int, float sum) const { return sum; }

 private:
  const int64_t stride_;
  const uint32_t* const panel_;
};
