// int4 and int8: (code - zero point) * scale. kSplit: groups are half as wide as a chunk, so two records share each.
template <int kBits, bool kSplit>
class IntegerReader : public LineReader<kBits> {
  using Base = LineReader<kBits>;

 public:
  DQ_INLINE explicit IntegerReader(const Tile& tile) : Base(tile) {}

  DQ_INLINE const uint32_t* enter(int64_t column) {
    if (this->starts_record(column)) {
      records_[0].load(this->weight_, this->record_at(column));
      if constexpr (kSplit) records_[1].load(this->weight_, this->record_at(column + Base::kColumns / 2));
    }
    return this->words_at(column);
  }

  DQ_INLINE void decode(const uint32_t* lines, int pair, int h, Floats (&weights)[Base::kVectors]) const {
    const int position = 2 * pair + h;
    Floats scale = splat(records_[0].scales[position]), zero = splat(records_[0].zeros[position]);
    if constexpr (kSplit) {
      scale = by_half_chunk(records_[0].scales[position], records_[1].scales[position]);
      zero = by_half_chunk(records_[0].zeros[position], records_[1].zeros[position]);
    }
    DQ_UNROLL for (int v = 0; v < Base::kVectors; ++v) {
      const Ints codes = Base::load_words(lines, pair, v) >> Base::code_shift(v, h);
      if constexpr (1 << kBits == kLanes && !kSplit) {  // all of a group's possible weights fit in one register
        weights[v] = look_up((__builtin_convertvector(lane_indices(), Floats) - zero) * scale, codes);
      } else {
        weights[v] = (__builtin_convertvector(codes & ((1 << kBits) - 1), Floats) - zero) * scale;
      }
    }
  }

 private:
  struct Record {
    float scales[kPanelRows], zeros[kPanelRows];  // by position

    DQ_INLINE void load(const Weight& weight, const char* record) {
      widen(record, weight.scale_dtype, kPanelRows, scales);
      const char* after_scales = record + kPanelRows * size_of(weight.scale_dtype);
      const auto* __restrict points = reinterpret_cast<const uint8_t*>(after_scales);
      if (weight.has_zeros) {
        for (int i = 0; i < kPanelRows; ++i) zeros[i] = points[i];
      } else {
        for (int i = 0; i < kPanelRows; ++i) zeros[i] = 1 << (kBits - 1);
      }
    }
  } records_[1 + kSplit];
};

Kernel integer_kernel(const Weight& weight) {
  if (weight.bits == 8) return kernel_with<IntegerReader<8, false>>(weight);
  if (weight.record_span == 32) return kernel_with<IntegerReader<4, true>>(weight);
  return kernel_with<IntegerReader<4, false>>(weight);
}
