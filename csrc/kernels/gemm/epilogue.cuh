// From float32 sums to the output: bias, activation, gate and residual, then one rounding.
#pragma once

#include "common/swizzle.cuh"
#include "gemm/problem.cuh"

namespace dq {

// The normal distribution function, to 5e-8: the logarithm of its lower tail is a polynomial, fitted for least maximum
// error. erff takes twice the instructions, and registers that the largest tiles do not have.
__device__ inline float normal_cdf(float x) {
  constexpr float kLog2Tail[] = {-1.74920399e-6f, 2.77605213e-5f, -1.3733143e-4f, -2.40273235e-4f, 7.18034944e-3f,
                                 -5.25656231e-2f, -0.459188491f,  -1.15110731f,   -0.99999994f};
  float tail = kLog2Tail[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) tail = fmaf(tail, fabsf(x), kLog2Tail[i]);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return x > 0 ? 1.f - tail : tail;
}

__device__ inline float activate(Activation activation, float x, float silu_slope = 1) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kGelu) return __fmul_rn(x, normal_cdf(x));
  if (activation == Activation::kRelu2) return x < 0 ? 0.f : __fmul_rn(x, x);
  // (1 + tanh(u)) / 2 is sigmoid(2 u).
  const float slope = activation == Activation::kSilu ? silu_slope : fmaf(x * x, 0.07135481627f, 1.5957691216f);
  return __fmul_rn(x, __fdividef(1.f, 1.f + __expf(-x * slope)));
}

// The rounded intrinsics stop the compiler from contracting differently in each kernel: batch_invariant needs that.
__device__ inline float finish(Activation activation, bool gated, float value, float up, float residual) {
  value = activate(activation, value);
  return __fadd_rn(gated ? __fmul_rn(value, up) : value, residual);
}

// fminf would turn NaN into the limit.
__device__ inline float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

// With no limits, no offset and a slope of 1, this gives the bits of `finish`.
__device__ inline float finish_gate(Activation activation, const Gate& gate, float value, float up, float residual) {
  value = at_most(activate(activation, at_most(value, gate.input_limit), gate.slope), gate.output_limit);
  up = -at_most(-at_most(up, gate.up_limit), gate.up_limit);
  up = __fsub_rn(up, 0.f - gate.up_offset);  // adding an offset of 0 would turn -0 into 0
  return __fadd_rn(__fmul_rn(value, up), residual);
}

// Of output channel `channel`: its own bias, and for a gated weight that of its up row.
__device__ inline float2 load_biases(const Problem& p, int expert, int channel) {
  if (!p.bias || channel >= p.bias_width) return {};
  const int own = (expert * p.bias_width << p.gated) + channel;
  return {load_float(p.bias, p.bias_type, own), p.gated ? load_float(p.bias, p.bias_type, own + p.bias_width) : 0.f};
}

__device__ inline void add(float4& sum, float4 term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

// The sums of each slice of K, transposed so that a token's channels are adjacent. It takes the place of the stages.
template <int Slices, int Tokens, int Rows>
struct Partials {
  float values[Slices][Tokens][partial_pitch(Rows)];

  template <int Count>
  __device__ void store(int slice, int first_token, int strip, const float (&sums)[Count], float2 factors) {
    const int lane = threadIdx.x % 32;
    auto* corner = &values[slice][first_token + lane % 4 * 2][strip * 16 + lane / 4];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      corner[(i / 4 * 8 + i % 2) * partial_pitch(Rows) + (i & 2) * 4] = sums[i] * of_row(factors, i);
    }
  }

  __device__ float4 sum(int token, int row) const {
    float4 total = reinterpret_cast<const float4&>(values[0][token][row]);
#pragma unroll
    for (int slice = 1; slice < Slices; ++slice) add(total, reinterpret_cast<const float4&>(values[slice][token][row]));
    return total;
  }
};

// Each thread keeps four output channels and walks over the tile's tokens. Any width and alignment will do.
template <class T>
class TileWriter {
 public:
  // Loads the biases: construct it before the barrier that completes the sums, which hides their latency.
  __device__ TileWriter(const Problem& p, const Work& work, int tile_rows, int threads) : p_(p), work_(work) {
    const int quads = tile_rows / 4, column = (p.gated ? threadIdx.x % (quads / 2) : threadIdx.x % quads) * 4;
    token_ = p.gated ? threadIdx.x / (quads / 2) : threadIdx.x / quads;
    tokens_at_once_ = threads / quads << p.gated;
    row_ = p.gated ? column + column / kPanelRows * kPanelRows : column;
    channel_ = work.channel_tile * (tile_rows >> p.gated) + column;
    if (!p.bias) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) biases_[i] = load_biases(p, work.expert, channel_ + i);
  }

  __device__ int channel() const { return channel_; }

  // Writes share `share` of `shares`. sum_at(token, row) gives four rows' sums. Batch tokens are read before any is
  // written, because the output may be the residual, and the compiler would otherwise wait for each in turn.
  template <int Batch, class Sum>
  __device__ void write(int share, int shares, Sum sum_at) const {
    write<Batch>(share, shares, sum_at, [](int, float4) {});
  }

  // The same, and stored(token, values) sees each result.
  template <int Batch, class Sum, class Stored>
  __device__ void write(int share, int shares, Sum sum_at, Stored stored) const {
    if (channel_ >= p_.width) return;
    const int stride = shares * tokens_at_once_;
    for (int first = share * tokens_at_once_ + token_; first < work_.tokens; first += Batch * stride) {
      float4 sums[Batch], ups[Batch] = {}, residuals[Batch] = {};
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const int token = first + i * stride;
        if (token >= work_.tokens) break;
        if (p_.residual) residuals[i] = load_residual(token);
        sums[i] = sum_at(token, row_);
        if (p_.gated) ups[i] = sum_at(token, row_ + kPanelRows);
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (first + i * stride >= work_.tokens) break;
        const float4 values = finish_four(sums[i], ups[i], residuals[i]);
        store(first + i * stride, values);
        stored(first + i * stride, values);
      }
    }
  }

 private:
  template <class Element>
  __device__ bool is_whole_vector(const Element* address) const {
    return channel_ + 4 <= p_.width && reinterpret_cast<uint64_t>(address) % (4 * sizeof(Element)) == 0;
  }

  __device__ float4 load_residual(int token) const {
    const T* source = static_cast<const T*>(p_.residual) + (work_.first_token + token) * p_.residual_stride + channel_;
    const int last = p_.width - 1 - channel_;
    return {source[0], source[min(1, last)], source[min(2, last)], source[min(3, last)]};
  }

  __device__ float4 finish_four(float4 sums, float4 ups, float4 residuals) const {
    const auto with = [&](auto finish_one) {
      const auto one = [&](int i, float sum, float up, float residual) {
        return finish_one(__fadd_rn(sum, biases_[i].x), __fadd_rn(up, biases_[i].y), residual);
      };
      return float4{one(0, sums.x, ups.x, residuals.x), one(1, sums.y, ups.y, residuals.y),
                    one(2, sums.z, ups.z, residuals.z), one(3, sums.w, ups.w, residuals.w)};
    };
    if (p_.activation == Activation::kNone) {
      return with([](float sum, float, float residual) { return __fadd_rn(sum, residual); });
    }
    return with([&](float sum, float up, float residual) {
      return finish_gate(p_.activation, p_.gate, sum, p_.gated ? up : 1.f, residual);
    });
  }

  __device__ void store(int token, float4 values) const {
    const int64_t offset = (work_.first_token + token) * p_.out_stride + channel_;
    if (p_.wide_output) return store_four(static_cast<float*>(p_.out) + offset, values);
    const Pair<T> pairs[] = {narrow<T>(values.x, values.y), narrow<T>(values.z, values.w)};
    store_four(static_cast<uint16_t*>(p_.out) + offset, bit_cast<ushort4>(pairs));
  }

  template <class Element, class Vector>
  __device__ void store_four(Element* destination, Vector values) const {
    if (is_whole_vector(destination)) {
      *reinterpret_cast<Vector*>(destination) = values;
      return;
    }
    const Element elements[] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel_ + i < p_.width) destination[i] = elements[i];
    }
  }

  const Problem& p_;
  const Work work_;
  int token_, tokens_at_once_, row_, channel_;
  float2 biases_[4] = {};
};

// Tokens that a thread of TileWriter reads at once.
constexpr int write_batch(int tile_tokens, int tile_rows, int threads) {
  return tile_tokens * tile_rows / threads >= 32 ? 4 : 1;
}

}  // namespace dq
