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
  unsigned requests, queries, heads, features;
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

// Where a request's parts are, and where their result goes.
struct MergeJob {
  Parts parts;
  ResultRows result;
  bool is_needed;

  __device__ MergeJob(const Merge& p, int request)
      : parts(p.parts ? p.parts[request] : Parts{request, p.count}), result{request, p.q_inner, 0} {
    is_needed = !p.parts || parts.count != 1;  // else the attention kernel wrote the result itself
    if (p.q_offsets) {
      const PackedRows rows(p.q_offsets, p.q_inner, request);
      is_needed &= rows.count > 0;  // a request without a query has no parts either
      result = {0, p.q_inner, rows.first};
    }
  }
};

// Merges 32 * Width features of one of a request's rows. The block's warps share out the parts, and each loads many at
// once, because the kernel's time is nearly all memory latency.
template <class In, class Out, int Width>
__device__ void merge_row(const Merge& p, Parts parts, ResultRows result, unsigned token, unsigned head) {
  __shared__ Merged<Width> of_warps[kMostMergeWarps][32];
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const unsigned feature = (blockIdx.y * 32 + lane) * Width, slot_rows = p.queries * p.heads;
  const unsigned within = token * p.heads + head, lse_within = head * p.queries + token;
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

// The compiler needs more registers for the same code on GPUs after Hopper.
constexpr int kResidentMerges = __CUDA_ARCH__ > 900 ? 3 : 4;

// A block takes the same row of every `step`th request. Most requests of a large batch have nothing to merge, and
// starting blocks for each would take longer than all the merging.
template <class In, class Out, int Width>
__global__ void __launch_bounds__(32 * kMostMergeWarps, kResidentMerges) merge(const __grid_constant__ Merge p) {
  admit_next_kernel();
  const unsigned slot_rows = p.queries * p.heads, step = gridDim.x / slot_rows, within = blockIdx.x % slot_rows;
  const unsigned first = blockIdx.x / slot_rows, token = within / p.heads, head = within % p.heads;
  wait_for_previous_kernel();
  if (step == p.requests) {  // a short decode would notice the shuffles below
    if (const MergeJob job(p, first); job.is_needed) merge_row<In, Out, Width>(p, job.parts, job.result, token, head);
    return;
  }
#pragma unroll 1
  for (unsigned from = first; from < p.requests; from += 32 * step) {
    const unsigned request = from + threadIdx.x % 32 * step;  // each lane looks one up
    const MergeJob job(p, min(request, p.requests - 1));
    for (unsigned lanes = __ballot_sync(~0u, request < p.requests && job.is_needed); lanes; lanes &= lanes - 1) {
      const auto lent = [&](int own) { return __shfl_sync(~0u, own, __ffs(lanes) - 1); };
      merge_row<In, Out, Width>(p, {lent(job.parts.first), lent(job.parts.count)},
                                {lent(job.result.outer), p.q_inner, lent(job.result.first)}, token, head);
      __syncthreads();  // the next row reuses the shared memory
    }
  }
}

}  // namespace dq
