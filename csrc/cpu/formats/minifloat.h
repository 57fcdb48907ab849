// The small float types of FP8 and FP4, whose codes are a sign bit, an exponent and a mantissa.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kMagnitudeBits = kExponentBits + kMantissaBits, kBias = (1 << (kExponentBits - 1)) - 1;

  // The size of the codes that start at bit `shift`. No float32 on the way is subnormal: some processors are very slow
  // with those, and torch.set_flush_denormal makes them zero.
  static DQ_INLINE Floats magnitudes(Ints words, int shift) {
    constexpr int kPlace = 23 - kMantissaBits, kMask = ((1 << kMagnitudeBits) - 1) << kPlace;
    constexpr float kLeastNormal = 2.0f / (1 << kBias);
    const Ints moved = shift < kPlace ? words << (kPlace - shift) : words >> (shift - kPlace);
    const Floats as_normal = Floats((moved & kMask) + ((127 - kBias) << 23));
    // An exponent of 0 has no leading 1 and counts as 1. The formula for that is the smaller one just where it applies.
    return lesser(as_normal, fma(as_normal, splat(2), splat(-kLeastNormal)));
  }

  // `values`, negated where those codes are negative.
  static DQ_INLINE Floats with_signs(Floats values, Ints words, int shift) {
    return Floats(Ints(values) ^ (words << (31 - kMagnitudeBits - shift) & INT32_MIN));
  }
};

using E4m3 = Minifloat<4, 3>;
using E2m1 = Minifloat<2, 1>;
