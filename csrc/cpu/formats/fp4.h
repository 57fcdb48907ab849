// MXFP4 and NVFP4: an e2m1 code times a scale of one byte. A record holds the scales of one chunk.
class Fp4Reader : public LineReader<4> {
 protected:
  DQ_INLINE explicit Fp4Reader(const Tile& tile) : LineReader(tile) {}

  static DQ_INLINE void decode_codes(const uint32_t* lines, int pair, int h, Floats scales,
                                     Floats (&weights)[kVectors]) {
    DQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      weights[v] = values(as_nibbles(load_words(lines, pair, v)), code_shift(v, h)) * scales;
    }
  }

  template <class Reader, int kCount>
  static DQ_INLINE void decode_scales(const void* stored, float (&scales)[kCount]) {
    int32_t bytes[kCount];
    for (int i = 0; i < kCount; ++i) bytes[i] = static_cast<const uint8_t*>(stored)[i];
    for (int i = 0; i < kCount; i += kLanes) {
      Ints codes;
      std::memcpy(&codes, bytes + i, sizeof codes);
      const Floats decoded = Reader::as_scales(codes);
      std::memcpy(scales + i, &decoded, sizeof decoded);
    }
  }

  // The packer spreads each code's bits to suit the GPU (BIT_PLACES in dqgemm/quant/formats/fp4.py). This undoes that.
  static DQ_INLINE Ints as_nibbles(Ints words) {
    using Bits = uint32_t __attribute__((vector_size(sizeof(Ints))));
    const Bits spread = Bits(words), turned = spread >> 8 | spread << 24;
    return Ints((spread & 0x80778077) | (spread >> 6 & 0x00880088) | (spread >> 2 & 0x17001700) |
                (turned & 0x08000800) | (spread << 6 & 0x60006000));
  }

  static DQ_INLINE Floats values(Ints words, int shift) {
    constexpr float kValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    Floats table;
    std::memcpy(&table, kValues, sizeof table);
    if constexpr (kLanes == 16) return look_up(table, words >> shift);
    return E2m1::with_signs(kLanes == 8 ? look_up(table, words >> shift) : E2m1::magnitudes(words, shift), words,
                            shift);
  }
};

class Mxfp4Reader : public Fp4Reader {
 public:
  static constexpr int kGroups = 2;  // in a chunk

  DQ_INLINE explicit Mxfp4Reader(const Tile& tile) : Fp4Reader(tile) {}

  // A byte is float32's exponent field, except that 0 stands for the subnormal 2 ** -127.
  static DQ_INLINE Floats as_scales(Ints bytes) { return Floats(bytes == 0 ? Ints{} + (1 << 22) : bytes << 23); }

  DQ_INLINE const uint32_t* enter(int64_t column) {
    decode_scales<Mxfp4Reader>(weight_.record(panel_, column / kColumns), scales_);
    return words_at(column);
  }

  DQ_INLINE void decode(const uint32_t* lines, int pair, int h, Floats (&weights)[kVectors]) const {
    const float* scales = scales_ + 2 * (2 * pair + h);
    decode_codes(lines, pair, h, by_half_chunk(scales[0], scales[1]), weights);
  }

 private:
  alignas(64) float scales_[kGroups * kPanelRows];  // [position][group]
};

class Nvfp4Reader : public Fp4Reader {
 public:
  static constexpr int kGroups = 4;  // in a chunk

  DQ_INLINE explicit Nvfp4Reader(const Tile& tile) : Fp4Reader(tile) {}

  static DQ_INLINE Floats as_scales(Ints bytes) { return E4m3::magnitudes(bytes, 0); }

  DQ_INLINE const uint32_t* enter(int64_t column) {
    const char* record = weight_.record(panel_, column / kColumns);
    // A pair's bytes come in twos: groups 0 and 1 for either row, then groups 2 and 3. Swap the middle two.
    uint64_t by_row[kPairs];
    for (int pair = 0; pair < kPairs; ++pair) {
      const auto stored = read<uint64_t>(record, pair);
      by_row[pair] = (stored & 0xffff00000000ffff) | (stored >> 16 & 0xffff0000) | (stored & 0xffff0000) << 16;
    }
    decode_scales<Nvfp4Reader>(by_row, scales_);
    return words_at(column);
  }

  DQ_INLINE void decode(const uint32_t* lines, int pair, int h, Floats (&weights)[kVectors]) const {
    decode_codes(lines, pair, h, splat_four(scales_ + 4 * (2 * pair + h)), weights);
  }

  // The panel's last two records hold each row's global scale.
  DQ_INLINE float finished(int position, float sum) const {
    return sum * read<double>(weight_.record(panel_, weight_.records_per_panel - 2), position);
  }

 private:
  alignas(64) float scales_[kGroups * kPanelRows];  // [position][group]
};
