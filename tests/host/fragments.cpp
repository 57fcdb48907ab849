// Prints CuTe's register layouts as JSON: for each instruction, [thread][value] -> [row, column].

#include <cstdio>

// clang-format off: the traits need it first
#include <cute/tensor_impl.hpp>
// clang-format on

#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

using namespace cute;

// CuTe maps (thread, value) to an index into a column-major tile.
template <class Layout>
void print_fragment(Layout layout, int rows) {
  for (int thread = 0; thread < size<0>(layout); ++thread) {
    std::printf(thread ? ", [" : "[[");
    for (int value = 0; value < size<1>(layout); ++value) {
      int index = layout(thread, value);
      std::printf("%s[%d, %d]", value ? ", " : "", index % rows, index / rows);
    }
    std::printf("]");
  }
  std::printf("]");
}

template <class Instruction>
void print_instruction(const char* name) {
  using Traits = MMA_Traits<Instruction>;
  int rows = size<0>(typename Traits::Shape_MNK{});
  std::printf("{\"name\": \"%s\", \"a\": ", name);
  print_fragment(typename Traits::ALayout{}, rows);
  std::printf(", \"c\": ");
  print_fragment(typename Traits::CLayout{}, rows);
  std::printf("}\n");
}

int main() {
  constexpr auto kMajor = GMMA::Major::K;
  print_instruction<SM80_16x8x16_F32F16F16F32_TN>("mma.m16n8k16.f16");
  print_instruction<SM80_16x8x16_F32BF16BF16F32_TN>("mma.m16n8k16.bf16");
  print_instruction<SM80_16x8x32_S32S8S8S32_TN>("mma.m16n8k32.s8");
  print_instruction<SM90_64x8x32_F32E4M3E4M3_RS_TN<>>("wgmma.m64n8k32.e4m3");
  print_instruction<SM90_64x8x16_F32F16F16_RS<kMajor, kMajor>>("wgmma.m64n8k16.f16");
  print_instruction<SM90_64x8x16_F32BF16BF16_RS<kMajor, kMajor>>("wgmma.m64n8k16.bf16");
  print_instruction<SM90_64x256x16_F32F16F16_RS<kMajor, kMajor>>("wgmma.m64n256k16.f16");
  print_instruction<SM90_64x256x16_F32BF16BF16_RS<kMajor, kMajor>>("wgmma.m64n256k16.bf16");
}
