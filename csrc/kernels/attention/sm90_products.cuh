// A warpgroup's two multiplications, Q K^T and P V, with wgmma. Both only start the work; the caller waits.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>  // widths such as 80 and 112, which fill shared memory best

#include "common/sm80.cuh"
#include "common/sm90.cuh"
#include "common/swizzle.cuh"

namespace dq {

constexpr int kAtomFeatures = kRowBytes / 2;

// Rows of 16-bit features as TMA writes them: atoms of 64 features, each a swizzled tile of its own.
template <int Rows, int Features>
struct alignas(8 * kRowBytes) TmaTile {
  static constexpr int kRows = Rows, kFeatures = Features, kAtoms = ceil_div(Features, kAtomFeatures);
  char atoms[kAtoms][Rows * kRowBytes];
};

template <class T, int Width>
struct AttentionAtoms;

#define DQ_ATTENTION_ATOM(T, types, n)                                                           \
  template <>                                                                                    \
  struct AttentionAtoms<T, n> {                                                                  \
    using Major = cute::SM90::GMMA::Major;                                                       \
    using Keys = cute::SM90::GMMA::MMA_64x##n##x16_F32##types##_SS<Major::K, Major::K>;          \
    using HeldKeys = cute::SM90::GMMA::MMA_64x##n##x16_F32##types##_RS<Major::K, Major::K>;      \
    using Values = cute::SM90::GMMA::MMA_64x##n##x16_F32##types##_RS<Major::K, Major::MN>;       \
    using SharedValues = cute::SM90::GMMA::MMA_64x##n##x16_F32##types##_SS<Major::K, Major::MN>; \
  };
#define DQ_ATTENTION_ATOMS(n) DQ_ATTENTION_ATOM(f16, F16F16, n) DQ_ATTENTION_ATOM(bf16, BF16BF16, n)
DQ_ATTENTION_ATOMS(32)
DQ_ATTENTION_ATOMS(48)
DQ_ATTENTION_ATOMS(64)
DQ_ATTENTION_ATOMS(80)
DQ_ATTENTION_ATOMS(96)
DQ_ATTENTION_ATOMS(112)
DQ_ATTENTION_ATOMS(128)
DQ_ATTENTION_ATOMS(160)
DQ_ATTENTION_ATOMS(192)
DQ_ATTENTION_ATOMS(224)
DQ_ATTENTION_ATOMS(256)
#undef DQ_ATTENTION_ATOMS
#undef DQ_ATTENTION_ATOM

// Keeps the compiler from moving accesses to wgmma's registers across this point, and so past a fence or wait.
template <class Register, int Count>
__device__ void pin(Register (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {  // a range-based loop may be unrolled too late to keep them in registers
    if constexpr (sizeof(Register) == 4) cute::warpgroup_fence_operand(registers[i]);
    else pin(registers[i]);
  }
}

template <class Atom, int Count, class... Operands>
__device__ void issue(float (&sums)[Count], bool accumulate, const Operands&... operands) {
  const auto keep = accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero;
  [&]<int... I>(cute::int_sequence<I...>) {
    Atom::fma(operands..., sums[I]..., keep);
  }(cute::make_int_sequence<Count>{});
}

// How far a descriptor moves to reach a tile's features from 16 `step` on.
template <class Tile>
constexpr int descriptor_step(int step) {
  return (step / 4 * Tile::kRows * kRowBytes + step % 4 * 32) / 16;
}

// A warpgroup's 64 rows of a tile of queries, which wgmma reads in place.
template <class Tile>
class SharedQueries {
 public:
  __device__ SharedQueries(const Tile& tile, int group)
      : descriptor_(swizzled_descriptor(tile.atoms[0] + group * 64 * kRowBytes)) {}

  template <class Atoms, int Count>
  __device__ void multiply(int step, uint64_t keys, float (&scores)[Count]) const {
    issue<typename Atoms::Keys>(scores, step > 0, descriptor_ + descriptor_step<Tile>(step), keys);
  }

 private:
  const uint64_t descriptor_;
};

// A warpgroup's queries held in registers, which saves a fifth of the reads from shared memory.
template <class Tile>
class HeldQueries {
 public:
  __device__ HeldQueries(const Tile& tile, int group) {
    const int lane = threadIdx.x % 32, row = group * 64 + threadIdx.x / 32 % 4 * 16 + lane % 16;
#pragma unroll
    for (int step = 0; step < Tile::kFeatures / 16; ++step)
      load_matrices<4>(tile.atoms[step / 4] + swizzled_offset(row, step % 4 * 2 + lane / 16), fragments_[step]);
    pin(fragments_);
  }

  template <class Atoms, int Count>
  __device__ void multiply(int step, uint64_t keys, float (&scores)[Count]) const {
    const uint32_t (&a)[4] = fragments_[step];
    issue<typename Atoms::HeldKeys>(scores, step > 0, a[0], a[1], a[2], a[3], keys);
  }

 private:
  uint32_t fragments_[Tile::kFeatures / 16][4];
};

template <class T, class Queries, class Keys>
__device__ void start_keys(const Queries& queries, const Keys& keys, float (&scores)[Keys::kRows / 2]) {
  const uint64_t k = swizzled_descriptor(keys.atoms);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < Keys::kFeatures / 16; ++step)
    queries.template multiply<AttentionAtoms<T, Keys::kRows>>(step, k + descriptor_step<Keys>(step), scores);
  cute::warpgroup_commit_batch();
}

// Values are read transposed. The descriptor's leading offset, which is otherwise an unused 1, must then be the
// distance from one atom to the next.
template <class Values>
__device__ uint64_t transposed_descriptor(const Values& values) {
  return swizzled_descriptor(values.atoms) + ((sizeof(values.atoms[0]) / 16 - 1) << 16);
}

template <class T, class Values>
__device__ void start_values(uint32_t (&probabilities)[Values::kRows / 16][4], const Values& values,
                             float (&outputs)[Values::kFeatures / 2]) {
  const uint64_t v = transposed_descriptor(values);
  pin(probabilities);
  pin(outputs);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < Values::kRows / 16; ++step) {
    const uint32_t (&a)[4] = probabilities[step];
    issue<typename AttentionAtoms<T, Values::kFeatures>::Values>(outputs, true, a[0], a[1], a[2], a[3],
                                                                 v + step * kRowBytes);
  }
  cute::warpgroup_commit_batch();
}

// Probabilities that one warpgroup leaves in shared memory for others. Each 8 x 8 matrix is 128 consecutive bytes, so
// they need no swizzle.
template <int Keys>
struct SharedProbabilities {
  uint4 vectors[Keys / 8][64];  // each has 8 keys of one row

  __device__ void write(const uint32_t (&operand)[Keys / 16][4]) {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
#pragma unroll
    for (int step = 0; step < Keys / 16; ++step) {
      const uint32_t (&a)[4] = operand[step];
      auto& to = reinterpret_cast<cute::uint128_t&>(vectors[2 * step + lane / 16][row]);
      cute::SM90_U32x4_STSM_N::copy(a[0], a[1], a[2], a[3], to);
    }
    cutlass::arch::fence_view_async_shared();
  }

  // Like the address, a descriptor's distances are in units of 16 bytes.
  __device__ uint64_t descriptor(int step) const {
    constexpr uint64_t kEightRowsApart = 8ull << 32, kEightKeysApart = 64ull << 16;
    return (kEightRowsApart | kEightKeysApart | (cute::cast_smem_ptr_to_uint(this) & 0x3ffff) >> 4) + step * 2 * 64;
  }
};

template <class T, class Values>
__device__ void start_values(const SharedProbabilities<Values::kRows>& probabilities, const Values& values,
                             float (&outputs)[Values::kFeatures / 2]) {
  const uint64_t v = transposed_descriptor(values);
  pin(outputs);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < Values::kRows / 16; ++step) {
    issue<typename AttentionAtoms<T, Values::kFeatures>::SharedValues>(outputs, true, probabilities.descriptor(step),
                                                                       v + step * kRowBytes);
  }
  cute::warpgroup_commit_batch();
}

}  // namespace dq
