// Turns a chunk of the packed layout into operands for the dot products. In the layout a vector holds many columns of
// two rows. The dot products want the opposite: two columns of a strip's 16 rows, with a lane for each position.

constexpr int kStrips = kPanelRows / kLanes, kStripLines = kPairs / kStrips;
constexpr int kQuarters = 4;  // word w of a line holds columns of the chunk's quarter w % 4

// Indices from 16 up select from `second`.
DQ_INLINE Ints pick(Ints first, Ints second, Ints indices) {
  return Ints(_mm512_permutex2var_epi32(__m512i(first), __m512i(indices), __m512i(second)));
}

template <class Reader>
class Chunk {
 public:
  static constexpr int kQuarterColumns = Reader::kColumns / kQuarters, kQuarterPairs = kQuarterColumns / 2;
  static constexpr int kWordPairs = kQuarterPairs / 4;  // the pairs of columns that one word holds for one row

  // The first column, within its quarter, of the i-th pair that `decode` yields.
  static constexpr int column_of(int i) { return Reader::column_at(i % kWordPairs * kLineWords + i / kWordPairs * 4); }

  // Sorts the words by quarter, in two rounds that each merge two vectors.
  DQ_INLINE Chunk(Reader& reader, int64_t column) : reader_(reader), words_(reader.enter(column)) {
    const Ints lane = lane_indices();
    const Ints of_two_lines = lane % 8 * 4 + lane / 8, of_four_lines = lane / 8 * 16 + lane % 8;
    for (int four = 0; four < kPairs / 4; ++four) {
      Ints lines[4];
      DQ_UNROLL for (int i = 0; i < 4; ++i) lines[i] = Reader::load_line(words_ + (4 * four + i) * kLineWords);
      DQ_UNROLL for (int q = 0; q < kQuarters; q += 2) {
        const Ints upper = pick(lines[0], lines[1], of_two_lines + q),
                   lower = pick(lines[2], lines[3], of_two_lines + q);
        quarters_[q][four] = pick(upper, lower, of_four_lines);
        quarters_[q + 1][four] = pick(upper, lower, of_four_lines + 8);
      }
    }
  }

  // Calls use(i, strip, values) for each of the quarter's pairs of columns in turn.
  template <class Use>
  DQ_INLINE void decode(size_t quarter, Use use) const {
    const Ints lane = lane_indices();
    DQ_UNROLL for (int word = 0; word < 4; ++word) {
      DQ_UNROLL for (int s = 0; s < kStrips; ++s) {
        // Prefetches are spread over the arithmetic, because a burst of them would stall it.
        if (s % 2) prefetch(words_ + (quarter * kPairs / kQuarters + 2 * word + s / 2) * kLineWords);
        const Ints both_rows = pick(quarters_[quarter][2 * s], quarters_[quarter][2 * s + 1], lane / 2 * 4 + word);
        Ints values[kWordPairs];
        reader_.decode(both_rows >> lane % 2 * Reader::kCodeBits, quarter * kQuarterColumns, s, values);
        DQ_UNROLL for (int i = 0; i < kWordPairs; ++i) use(word * kWordPairs + i, s, values[i]);
      }
    }
  }

 private:
  const Reader& reader_;
  const uint32_t* const words_;
  Ints quarters_[kQuarters][kPairs / 4];  // a vector holds the quarter's four words from each of four lines
};
