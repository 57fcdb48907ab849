// Ampere's instructions: cp.async, ldmatrix and mma.sync.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

#include "common/cache_policy.cuh"
#include "common/numeric.cuh"

namespace dq {

// Copies Bytes bytes, or writes zeros and reads nothing. CuTe's atom chooses between them by a source size, which
// takes several more instructions than this predicate.
template <int Bytes = 16>
__device__ void copy_or_zero(void* shared, const void* global, bool in_bounds) {
  const uint32_t to = cute::cast_smem_ptr_to_uint(shared), real = in_bounds;
  if constexpr (Bytes == 16) {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(to),
        "l"(global), "r"(real));
  } else {
    asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p;}" ::"r"(to),
                 "l"(global), "r"(real), "n"(Bytes));
  }
}

// Likewise, for bytes that are read once: they should not push anything else out of L2. ptxas can make an illegal
// instruction of this hint. CUDA 13.1 to 13.3 often do, and so get a plain copy. With any other version,
// dqgemm/runtime/compiler.py looks for that instruction, and then compiles again with DQ_NO_COPY_HINT.
__device__ inline void stream_or_zero(void* shared, const void* global, bool in_bounds) {
#if __CUDA_ARCH__ == 900 && !defined(DQ_NO_COPY_HINT) && \
    !(__CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ >= 1 && __CUDACC_VER_MINOR__ <= 3)
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, p, "
      "%3;}" ::"r"(cute::cast_smem_ptr_to_uint(shared)),
      "l"(global), "r"(int(in_bounds)), "l"(kEvictFirst));
#else
  copy_or_zero(shared, global, in_bounds);
#endif
}

template <int Matrices>
__device__ void load_matrices(const void* row, uint32_t* to) {
  const auto& source = *static_cast<const cute::uint128_t*>(row);
  if constexpr (Matrices == 2) cute::SM75_U32x2_LDSM_N::copy(source, to[0], to[1]);
  else cute::SM75_U32x4_LDSM_N::copy(source, to[0], to[1], to[2], to[3]);
}

__device__ inline void load_transposed(const void* row, uint32_t* to) {
  cute::SM75_U16x8_LDSM_T::copy(*static_cast<const cute::uint128_t*>(row), to[0], to[1], to[2], to[3]);
}

template <class T>
struct MmaAtom;
template <>
struct MmaAtom<f16> : cute::SM80_16x8x16_F32F16F16F32_TN {};
template <>
struct MmaAtom<bf16> : cute::SM80_16x8x16_F32BF16BF16F32_TN {};
template <>
struct MmaAtom<int8_t> : cute::SM80_16x8x32_S32S8S8S32_TN {};
template <>
struct MmaAtom<e4m3> : cute::SM89_16x8x32_F32E4M3E4M3F32_TN {};
template <>
struct MmaAtom<e5m2> : cute::SM89_16x8x32_F32E5M2E4M3F32_TN {};

// c[16 x 8] += a b, over 32 bytes of depth. T is a's type, and b's too unless it is e5m2, which meets e4m3. Sums are
// floats, or for int8 the bits of integers.
template <class T, class Sum>
__device__ void mma(const uint32_t (&a)[4], const uint32_t* b, Sum* c) {
  MmaAtom<T>::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]);
}

}  // namespace dq
