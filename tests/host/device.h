// The CUDA built-ins that the kernels' arithmetic uses, for a host compiler. Include it before the kernels' headers.
#pragma once

#include <vector_types.h>

#include <array>
#include <bit>
#include <cmath>
#include <csetjmp>
#include <cstring>
#include <type_traits>
#include <vector>

inline uint3 threadIdx, blockIdx, gridDim;

template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return Common(a) < Common(b) ? a : b;
}

template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return Common(a) > Common(b) ? a : b;
}

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return ((static_cast<unsigned long long>(high) << 32 | low) << min(shift, 32u)) >> 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline unsigned __vabsdiffu4(unsigned a, unsigned b) {
  unsigned result = 0;
  for (int i = 0; i < 32; i += 8) result |= unsigned(std::abs(int(a >> i & 0xff) - int(b >> i & 0xff))) << i;
  return result;
}

inline unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }

template <class Pair>
Pair __hfma2(Pair a, Pair b, Pair c) {
  using T = decltype(a.x);
  const auto fused = [](float a, float b, float c) { return T(double(a) * b + c); };
  return {fused(a.x, b.x, c.x), fused(a.y, b.y, c.y)};
}

template <class T>
T __ldcg(const T* address) {
  return *address;
}

inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
#define __builtin_assume(condition)

inline float __fdiv_rd(float a, float b) {
  const float nearest = a / b;
  return double(nearest) * b > a ? std::nextafter(nearest, 0.f) : nearest;
}

inline float __fdividef(float a, float b) { return a / b; }
inline unsigned __float2uint_rn(float x) { return std::nearbyint(x); }

// Runs one warp, a lane at a time. A lane stops at the first exchange that not all lanes have reached, and leaves its
// value there. Then all lanes start again, and get one exchange further. So `lane` must have no side effects but its
// result.
class Warp {
 public:
  using Lanes = std::array<unsigned, 32>;

  template <class Lane>
  static void run(Lane lane) {
    complete_.clear();
    while (true) {
      stopped_ = false;
      for (threadIdx.x = 0; threadIdx.x < 32; ++threadIdx.x) {
        next_ = 0;
        if (setjmp(stop_) == 0) lane();
      }
      if (!stopped_) return;
      complete_.push_back(pending_);
    }
  }

  static const Lanes& exchange(unsigned own) {
    if (next_ < complete_.size()) return complete_[next_++];
    pending_[threadIdx.x] = own;
    stopped_ = true;
    std::longjmp(stop_, 1);
  }

 private:
  static inline std::vector<Lanes> complete_;
  static inline Lanes pending_;
  static inline size_t next_;
  static inline bool stopped_;
  static inline std::jmp_buf stop_;
};

template <class T>
T __shfl_sync(unsigned, T value, unsigned lane) {
  return std::bit_cast<T>(Warp::exchange(std::bit_cast<unsigned>(value))[lane % 32]);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x >= distance ? threadIdx.x - distance : threadIdx.x);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  unsigned sum = 0;
  for (unsigned each : Warp::exchange(value)) sum += each;
  return sum;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return __reduce_add_sync(mask, unsigned(vote) << threadIdx.x);
}
inline int __ffs(unsigned bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
