// wgmma with its first operand in registers, in every width that a GEMM tile has.
//
// CuTe keeps most widths in a header that would double a kernel's time to compile. Two narrower instructions in place
// of one are up to 7% slower.
#pragma once

#include "common/numeric.cuh"

namespace dq {

// The parts of the instruction that depend on the weights' type. 8-bit activations are always e4m3.
template <class Weight>
struct WgmmaText;
template <>
struct WgmmaText<f16> {
  static constexpr char kTypes[] = "k16.f32.f16.f16", kOptions[] = "1, 1, 0";
};
template <>
struct WgmmaText<bf16> {
  static constexpr char kTypes[] = "k16.f32.bf16.bf16", kOptions[] = "1, 1, 0";
};
template <>
struct WgmmaText<e4m3> {
  static constexpr char kTypes[] = "k32.f32.e4m3.e4m3", kOptions[] = "1, 1";
};
template <>
struct WgmmaText<e5m2> {
  static constexpr char kTypes[] = "k32.f32.e5m2.e4m3", kOptions[] = "1, 1";
};

template <int Columns>
struct Wgmma;

// Inline assembly names each register by a literal number. These list a thread's sums after its first, which has no
// comma before it.
#define DQ_SUMS_8(each) each(1) each(2) each(3)
#define DQ_SUMS_16(each) DQ_SUMS_8(each) each(4) each(5) each(6) each(7)
#define DQ_SUMS_24(each) DQ_SUMS_16(each) each(8) each(9) each(10) each(11)
#define DQ_SUMS_32(each) DQ_SUMS_24(each) each(12) each(13) each(14) each(15)
#define DQ_SUMS_40(each) DQ_SUMS_32(each) each(16) each(17) each(18) each(19)
#define DQ_SUMS_48(each) DQ_SUMS_40(each) each(20) each(21) each(22) each(23)
#define DQ_SUMS_56(each) DQ_SUMS_48(each) each(24) each(25) each(26) each(27)
#define DQ_SUMS_64(each) DQ_SUMS_56(each) each(28) each(29) each(30) each(31)
#define DQ_SUMS_72(each) DQ_SUMS_64(each) each(32) each(33) each(34) each(35)
#define DQ_SUMS_80(each) DQ_SUMS_72(each) each(36) each(37) each(38) each(39)
#define DQ_SUMS_88(each) DQ_SUMS_80(each) each(40) each(41) each(42) each(43)
#define DQ_SUMS_96(each) DQ_SUMS_88(each) each(44) each(45) each(46) each(47)
#define DQ_SUMS_104(each) DQ_SUMS_96(each) each(48) each(49) each(50) each(51)
#define DQ_SUMS_112(each) DQ_SUMS_104(each) each(52) each(53) each(54) each(55)
#define DQ_SUMS_120(each) DQ_SUMS_112(each) each(56) each(57) each(58) each(59)
#define DQ_SUMS_128(each) DQ_SUMS_120(each) each(60) each(61) each(62) each(63)
#define DQ_SUMS_136(each) DQ_SUMS_128(each) each(64) each(65) each(66) each(67)
#define DQ_SUMS_144(each) DQ_SUMS_136(each) each(68) each(69) each(70) each(71)
#define DQ_SUMS_152(each) DQ_SUMS_144(each) each(72) each(73) each(74) each(75)
#define DQ_SUMS_160(each) DQ_SUMS_152(each) each(76) each(77) each(78) each(79)
#define DQ_SUMS_168(each) DQ_SUMS_160(each) each(80) each(81) each(82) each(83)
#define DQ_SUMS_176(each) DQ_SUMS_168(each) each(84) each(85) each(86) each(87)
#define DQ_SUMS_184(each) DQ_SUMS_176(each) each(88) each(89) each(90) each(91)
#define DQ_SUMS_192(each) DQ_SUMS_184(each) each(92) each(93) each(94) each(95)
#define DQ_SUMS_200(each) DQ_SUMS_192(each) each(96) each(97) each(98) each(99)
#define DQ_SUMS_208(each) DQ_SUMS_200(each) each(100) each(101) each(102) each(103)
#define DQ_SUMS_216(each) DQ_SUMS_208(each) each(104) each(105) each(106) each(107)
#define DQ_SUMS_224(each) DQ_SUMS_216(each) each(108) each(109) each(110) each(111)
#define DQ_SUMS_232(each) DQ_SUMS_224(each) each(112) each(113) each(114) each(115)
#define DQ_SUMS_240(each) DQ_SUMS_232(each) each(116) each(117) each(118) each(119)
#define DQ_SUMS_248(each) DQ_SUMS_240(each) each(120) each(121) each(122) each(123)
#define DQ_SUMS_256(each) DQ_SUMS_248(each) each(124) each(125) each(126) each(127)
#define DQ_NAME(i) ", %" #i
#define DQ_OPERAND(i) , "+f"(c[i])

// After the width come the numbers of the eight inputs, which follow those of the sums.
#define DQ_WGMMA(n, a0, a1, a2, a3, b, keep, types, options)                                                         \
  template <>                                                                                                        \
  struct Wgmma<n> {                                                                                                  \
    template <class Text>                                                                                            \
    static __device__ void start(const uint32_t (&a)[4], uint64_t x, float* c, int accumulate) {                     \
      asm volatile("{.reg .pred p; setp.ne.b32 p, %" #keep ", 0; wgmma.mma_async.sync.aligned.m64n" #n "%" #types    \
                   " {%0" DQ_SUMS_##n(DQ_NAME) "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", p, %" #options \
                                               ";}"                                                                  \
                   : "+f"(c[0])DQ_SUMS_##n(DQ_OPERAND)                                                               \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(x), "r"(accumulate), "C"(Text::kTypes),         \
                     "C"(Text::kOptions));                                                                           \
    }                                                                                                                \
  };
DQ_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
DQ_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
DQ_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
DQ_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
DQ_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
DQ_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
DQ_WGMMA(104, 52, 53, 54, 55, 56, 57, 58, 59)
DQ_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
DQ_WGMMA(136, 68, 69, 70, 71, 72, 73, 74, 75)
DQ_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
DQ_WGMMA(152, 76, 77, 78, 79, 80, 81, 82, 83)
DQ_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
DQ_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
DQ_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
DQ_WGMMA(200, 100, 101, 102, 103, 104, 105, 106, 107)
DQ_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
DQ_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)

// c[64 x Columns] (+)= a b, over 32 bytes of depth, with a in registers and b in shared memory.
template <class Weight, int Columns>
__device__ void wgmma(const uint32_t (&a)[4], uint64_t b, float* c, bool accumulate) {
  Wgmma<Columns>::template start<WgmmaText<Weight>>(a, b, c, accumulate);
}

}  // namespace dq
