// The weight formats' part in the bfloat16 loops. Besides what LineReader gives, each of these readers has:
//
//   group_columns()                        the columns that share a scale, at most kStretchColumns
//   load_scales(column, scales)            the scales of the group that starts at `column`
//   enter(column)                          moves to the next chunk, which starts at `column`, and returns its words
//   load_line(words)                       a line, with each code's bits side by side
//   decode(codes, column, strip, values)   the codes as unscaled bfloat16 values
//
// The codes for values[i] start at bits 8 i and 8 i + 16 of each lane. Their quarter starts at the chunk's `column`.

using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
using Halves = uint16_t __attribute__((vector_size(sizeof(Ints))));

// table[index % 32] in each half of a lane.
DQ_INLINE Halves look_up(Halves table, Halves indices) {
  return Halves(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
}

// Looks up the low byte of each half for values[0], and the high byte for values[1].
DQ_INLINE void look_up_bytes(Halves table, Halves indices, Ints* values) {
  values[0] = Ints(look_up(table, indices));
  values[1] = Ints(look_up(table, indices >> 8));
}

// The floats must be exact in bfloat16.
DQ_INLINE Ints as_pairs(Floats first, Floats second) {
  return Ints(_mm512_srli_epi32(__m512i(first), 16)) | Ints(second);
}

// The formats whose records start with a float scale for each row.
template <int kBits>
class FloatScales : public LineReader<kBits> {
 public:
  DQ_INLINE explicit FloatScales(const Tile& tile) : LineReader<kBits>(tile) {}

  DQ_INLINE int group_columns() const {
    return this->weight_.record_span ? this->weight_.record_span : kStretchColumns;
  }

  DQ_INLINE void load_scales(int64_t column, PanelFloats& scales) const {
    widen(this->record_at(column), this->weight_.scale_dtype, kPanelRows, reinterpret_cast<float*>(scales));
  }

  DQ_INLINE const uint32_t* enter(int64_t column) const { return this->words_at(column); }

  static DQ_INLINE Ints load_line(const uint32_t* words) { return LineReader<kBits>::load_words(words, 0, 0); }
};

// int4 and int8: code - zero point has at most 8 bits, as a bfloat16's significand does.
template <int kBits>
class IntegerPairs : public FloatScales<kBits> {
  using Base = FloatScales<kBits>;

 public:
  DQ_INLINE explicit IntegerPairs(const Tile& tile) : Base(tile) {}

  DQ_INLINE const uint32_t* enter(int64_t column) {
    if (this->starts_record(column)) {
      for (int part = 0; part < kParts; ++part) load_zeros(this->record_at(column + part * kPartColumns), zeros_[part]);
    }
    return this->words_at(column);
  }

  DQ_INLINE void decode(Ints codes, unsigned column, int strip, Ints* values) const {
    const Ints zeros = zeros_[column / kPartColumns][strip];
    if constexpr (kBits == 4) {  // a difference's five low bits choose among the numbers from -16 to 15
      const Floats evens = __builtin_convertvector((2 * lane_indices() ^ 16) - 16, Floats);
      look_up_bytes(Halves(as_pairs(evens, evens + 1)), Halves((Bytes(codes) & 15) - Bytes(zeros)), values);
    } else {  // this subtracts 2 ** 23 + zero point from 2 ** 23 + code
      *values = as_pairs(Floats((codes & 255) | kCountingFloat) - Floats(zeros),
                         Floats((codes >> 16 & 255) | kCountingFloat) - Floats(zeros));
    }
  }

 private:
  // Prepares the zero points for `decode`'s subtraction: in every byte for int4, and as floats for int8.
  DQ_INLINE void load_zeros(const char* record, Ints (&zeros)[kStrips]) const {
    const char* after_scales = record + kPanelRows * size_of(this->weight_.scale_dtype);
    for (int s = 0; s < kStrips; ++s) {
      Ints points = Ints{} + (1 << (kBits - 1));
      if (this->weight_.has_zeros) points = Ints(_mm512_cvtepu8_epi32(read<__m128i>(after_scales, s)));
      zeros[s] = kBits == 4 ? points * 0x01010101 : points | kCountingFloat;
    }
  }

  // A record serves at least 32 columns, so a chunk may have two.
  static constexpr int kPartColumns = 32, kParts = Base::kColumns / kPartColumns;
  static constexpr int32_t kCountingFloat = bit_cast<int32_t>(0x1p23f);  // its last bit is worth 1
  Ints zeros_[kParts][kStrips];
};

class Fp8Pairs : public FloatScales<8> {
 public:
  DQ_INLINE explicit Fp8Pairs(const Tile& tile) : FloatScales(tile) {}

  // A normal code's exponent and mantissa only move. The eight subnormal ones are looked up.
  DQ_INLINE void decode(Ints codes, int, int, Ints* values) const {
    const Floats evens = __builtin_convertvector(2 * lane_indices(), Floats);
    const Halves subnormals = Halves(as_pairs(evens * 0x1p-9f, (evens + 1) * 0x1p-9f));
    const Halves magnitudes = Halves(codes) & 127;
    const Halves normal = (magnitudes << 4) + ((127 - E4m3::kBias) << 7);
    *values = Ints((magnitudes < 8 ? look_up(subnormals, magnitudes) : normal) | (Halves(codes) << 8 & 0x8000));
  }
};

// MXFP4 and NVFP4. `Reader` is the format's float32 reader, whose `finished` applies the global scale.
template <class Reader>
class Fp4Pairs : public Reader {
 public:
  DQ_INLINE explicit Fp4Pairs(const Tile& tile) : Reader(tile) {}

  DQ_INLINE int group_columns() const { return Reader::kColumns / Reader::kGroups; }

  // docs/layout.md gives each scale's byte. A word holds those of two groups, for both rows of a pair.
  DQ_INLINE void load_scales(int64_t column, PanelFloats& scales) const {
    constexpr int kPairWords = Reader::kGroups / 2, kStripWords = kStripLines * kPairWords;
    const auto* record =
        reinterpret_cast<const int32_t*>(this->weight_.record(this->panel_, column / Reader::kColumns));
    const int group = column % Reader::kColumns / group_columns();
    const Ints lane = lane_indices(), word = lane / 2 * kPairWords + group / 2, shift = lane % 2 * 16 + group % 2 * 8;
    for (int s = 0; s < kStrips; ++s) {
      const Ints words = Ints(_mm512_maskz_loadu_epi32((1 << kStripWords) - 1, record + s * kStripWords));
      scales[s] = Reader::as_scales(pick(words, words, word) >> shift & 255);
    }
  }

  DQ_INLINE const uint32_t* enter(int64_t column) const { return this->words_at(column); }

  static DQ_INLINE Ints load_line(const uint32_t* words) { return Reader::as_nibbles(Reader::load_words(words, 0, 0)); }

  // The table repeats, so the next code's bit in each index does no harm.
  DQ_INLINE void decode(Ints codes, int, int, Ints* values) const {
    const Ints evens = 2 * lane_indices();
    look_up_bytes(Halves(as_pairs(Reader::values(evens, 0), Reader::values(evens + 1, 0))), Halves(codes), values);
  }
};

Kernel integer_dot_kernel(const Weight& weight) {
  return weight.bits == 8 ? dot_kernel_with<IntegerPairs<8>>(weight) : dot_kernel_with<IntegerPairs<4>>(weight);
}

// A format that is missing here takes the float32 loops.
constexpr Format kBfloat16Formats[] = {
    {"int", integer_dot_kernel},
    {"fp8", dot_kernel_with<Fp8Pairs>},
    {"mxfp4", dot_kernel_with<Fp4Pairs<Mxfp4Reader>>},
    {"nvfp4", dot_kernel_with<Fp4Pairs<Nvfp4Reader>>},
};
