// FP8: an e4m3 code times a scale.
class Fp8Reader : public LineReader<8> {
 public:
  DQ_INLINE explicit Fp8Reader(const Tile& tile) : LineReader(tile) {}

  DQ_INLINE const uint32_t* enter(int64_t column) {
    if (starts_record(column)) widen(record_at(column), weight_.scale_dtype, kPanelRows, scales_);
    return words_at(column);
  }

  DQ_INLINE void decode(const uint32_t* lines, int pair, int h, Floats (&weights)[kVectors]) const {
    const Floats scale = splat(scales_[2 * pair + h]);
    DQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints words = load_words(lines, pair, v);
      weights[v] = E4m3::magnitudes(words, code_shift(v, h)) * E4m3::with_signs(scale, words, code_shift(v, h));
    }
  }

 private:
  float scales_[kPanelRows];  // by position
};
