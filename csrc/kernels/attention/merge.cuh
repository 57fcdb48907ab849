// Joins attention over separate sets of keys, each weighted by its share of the softmax, in a fixed order.
#pragma once

#include "attention/softmax.cuh"
#include "common/chain.cuh"

namespace dq {

struct Merge {
  const void* partial_out;   // [slots][queries][heads][features]
  const float* partial_lse;  // [slots][heads][queries]
  const Parts* parts;        // for each request; if null, request r has `count` parts, from slot r on
  void* out;
  float* lse;
  const int* q_offsets;  // for a packed decode step, which of the `q_inner` result rows each request has; else null
  unsigned queries, heads, features;
  int count, slot_stride;  // a request's parts lie `slot_stride` slots apart
  int q_inner;
};

constexpr int kMostMergeWarps = 8;

template <class Value, int Width>
struct alignas(Width * sizeof(Value)) Features {
  Value values[Width];
};

// The running weighted mean of some parts. Weights are relative to `maximum`, the largest log-sum-exp so far.
template <int Width>
struct Merged {
  float maximum, sum, totals[Width];

  __device__ void raise_to(float at_least) {
    const float raised = fmaxf(maximum, at_least), factor = exp2_approx((maximum - origin(raised)) * kLog2e);
    maximum = raised;
    sum *= factor;
#pragma unroll
    for (float& total : totals) total *= factor;
  }

  template <class Value>
  __device__ void add(float lse, float weight, const Value (&values)[Width]) {
    if (lse == -kInfinity) return;  // an empty part may hold anything
    const float factor = exp2_approx((lse - maximum) * kLog2e);
    sum = fmaf(factor, weight, sum);
#pragma unroll
    for (int i = 0; i < Width; ++i) totals[i] = fmaf(factor, values[i], totals[i]);
  }

  // Adds the first `count` parts, or Batch if there are more. All are loaded at once, by load(part, lse).
  template <int Batch, class Load>
  __device__ void add_batch(int count, Load load) {
    float lses[Batch], largest = -kInfinity;
    decltype(load(0, largest)) loaded[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      loaded[i] = load(min(i, count - 1), lses[i]);
      largest = fmaxf(largest, lses[i]);
    }
    raise_to(largest);
#pragma unroll
    for (int i = 0; i < Batch; ++i) add(i < count ? lses[i] : -kInfinity, 1.f, loaded[i].values);
  }

  __device__ float lse() const { return origin(maximum) + __logf(sum); }

  template <class Out>
  __device__ void store(Out* to) const {
#pragma unroll
    for (int i = 0; i < Width; ++i) to[i] = sum == 0 ? 0.f : __fdividef(totals[i], sum);
  }
};

// A block takes 32 * Width features of one row. Its warps share out the parts, and each loads many at once,
// because the kernel's time is nearly all memory latency.
template <class In, class Out, int Width>
__global__ void __launch_bounds__(32 * kMostMergeWarps) merge(const __grid_constant__ Merge p) {
  __shared__ Merged<Width> of_warps[kMostMergeWarps][32];
  admit_next_kernel();
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const unsigned row = blockIdx.x, feature = (blockIdx.y * 32 + lane) * Width, slot_rows = p.queries * p.heads;
  const unsigned request = row / slot_rows, within = row % slot_rows;
  const unsigned token = within / p.heads, head = within % p.heads, lse_within = head * p.queries + token;
  wait_for_previous_kernel();
  const Parts parts = p.parts ? p.parts[request] : Parts{int(request), p.count};
  ResultRows result = {int(request), p.q_inner, 0};
  if (p.q_offsets) {
    const PackedRows rows(p.q_offsets, p.q_inner, request);
    if (rows.count == 0) return;  // the request has no query, and so no parts either
    result = {0, p.q_inner, rows.first};
  }
  if (p.parts && parts.count == 1) return;  // the attention kernel wrote this result itself

  const int64_t first = int64_t(parts.first) * slot_rows, stride = int64_t(p.slot_stride) * slot_rows;
  const In* outputs =
      static_cast<const In*>(p.partial_out) + (first + within) * p.features + min(feature, p.features - Width);
  Merged<Width> merged = {-kInfinity};
  constexpr int kInFlight = 8;
  for (int part = warp * kInFlight; part < parts.count; part += warps * kInFlight) {
    merged.template add_batch<kInFlight>(parts.count - part, [&](int i, float& lse) {
      const int64_t at = (part + i) * stride;
      lse = p.partial_lse[first + at + lse_within];
      return *reinterpret_cast<const Features<In, Width>*>(outputs + at * p.features);
    });
  }

  of_warps[warp][lane] = merged;
  __syncthreads();
  if (warp > 0 || feature >= p.features) return;
  for (int i = 1; i < warps; ++i) {
    const Merged<Width> other = of_warps[i][lane];
    merged.raise_to(other.maximum);
    merged.add(other.sum == other.sum ? other.maximum : other.sum, other.sum, other.totals);  // a NaN is passed on
  }
  if (feature == 0) p.lse[result.in_lse(p.heads, token, head)] = merged.lse();
  merged.store(static_cast<Out*>(p.out) + result.in_output(p.heads, token, head) * p.features + feature);
}

}  // namespace dq
