// A lone token's GEMM inside a decode step, for a weight that fits in the GPU's shared memory.
//
// A small layer's time is latency, not bytes. So a block copies all its weights while the kernel before still runs,
// which is safe only in a Decoder, where no kernel writes them. A block has whole rows, and so needs no other block's
// sums. It also sees the whole token, and so can do the RMSNorm before the layer by itself.
//
// The chosen experts' second GEMMs and their weighted sum are one such layer, whose columns are theirs side by side.
#pragma once

#include "common/chain.cuh"
#include "common/eight.cuh"
#include "common/sm80.cuh"
#include "common/warp.cuh"
#include "gemm/encoding.cuh"
#include "gemm/epilogue.cuh"

namespace dq {

struct ResidentProblem {
  const Eight<bf16>* x;
  const Eight<bf16>* gain;  // null if no norm comes first
  const char* words;
  const char* records;
  const int* exponent;
  const void* bias;      // may be null
  const bf16* residual;  // may be null, or the output itself
  bf16* out;
  const unsigned* choices;  // [top_k]; null for a dense layer
  const float* shares;      // [top_k]: their weights
  int strips;               // of the output; a block has at most one for each warp
  int steps, expert_steps;  // of x, and of one expert's columns
  int experts, top_k;       // both 1 for a dense layer
  int records_per_panel;
  FloatType bias_type;
  Activation activation;
  int gated;
  float inverse_width, epsilon;  // for the norm
};

constexpr int kResidentWarps = 16, kResidentThreads = 32 * kResidentWarps;
constexpr int kStripRows = 16, kStepChunks = 2, kStepVectors = kStepChunks * kChunkColumns / 8;
constexpr int kTokenVectors = 3;  // that a thread loads

// One step of one strip. A block's pieces go to its warps in turn, and each warp copies its own.
template <class F>
struct alignas(16) Piece {
  static constexpr int kVectors = sizeof(typename F::Codes) / 16, kRecords = F::records_in(kStepChunks);

  uint4 words[kStepChunks * kVectors][32];
  uint4 records[kRecords][F::kRecordBytes / 16];  // of the whole panel, so that the format can read them as they are
  int strip, local;                               // within its panel, and within the block
  int step, choice;
};

// Each warp's sum for each row of a strip, laid out so that a row's can be read four at a time.
struct StripSums {
  alignas(16) float values[kResidentWarps / 4][kStripRows][4];
};

template <class F>
class ResidentBlock {
  using Piece = dq::Piece<F>;
  using Record = typename F::template Record<Scaling::kSums>;

 public:
  __device__ ResidentBlock(const ResidentProblem& p, uint4* shared)
      : p_(p),
        token_(shared),
        first_strip_(blockIdx.x * p.strips / gridDim.x),
        strips_((blockIdx.x + 1) * p.strips / gridDim.x - first_strip_),
        sums_(reinterpret_cast<StripSums*>(shared + p.steps * kStepVectors)),
        pieces_(reinterpret_cast<Piece*>(sums_ + (strips_ << p.gated))) {}

  // Lane i has choice i. Before the wait that is a guess, which can be anything.
  __device__ unsigned load_expert() const {
    return p_.choices && lane_ < p_.top_k ? min(__ldcg(p_.choices + lane_), p_.experts - 1) : 0;
  }

  __device__ float load_share() const { return p_.shares && lane_ < p_.top_k ? p_.shares[lane_] : 1.f; }

  __device__ void copy_weights(unsigned expert) const {
    for_each_piece([&](Piece& piece, unsigned index) {
      const unsigned local = index / p_.steps, choice = index % p_.steps / p_.expert_steps;
      const unsigned step = index % p_.steps - choice * p_.expert_steps;
      const unsigned strip = first_strip_ + (local >> p_.gated) + (local & p_.gated) * p_.strips;
      const uint64_t panel = (__shfl_sync(~0u, expert, choice) * p_.strips + strip) / 4;
      if (lane_ == 0)
        piece.strip = strip % 4, piece.local = local, piece.step = index % p_.steps, piece.choice = choice;
      const char* words = p_.words + (panel * p_.expert_steps + step) * (kStepChunks * F::kChunkBytes);
      const char* records =
          p_.records + (panel * p_.records_per_panel + F::record_at(step * 8 * kStepVectors)) * F::kRecordBytes;
#pragma unroll
      for (int i = 0; i < kStepChunks * Piece::kVectors; ++i)
        stream_or_zero(&piece.words[i][lane_], words + ((4 * i + strip % 4) * 32 + lane_) * 16, true);
#pragma unroll
      for (int i = 0; i < sizeof(Piece::records) / 16; i += 32) {
        if (i + lane_ < sizeof(Piece::records) / 16)
          copy_or_zero(piece.records[0] + i + lane_, records + (i + lane_) * 16, true);
      }
    });
    cute::cp_async_fence();
  }

  __device__ void clear_sums() const {
    for (int i = threadIdx.x; i < (strips_ << p_.gated) * sizeof(StripSums) / 16; i += kResidentThreads)
      reinterpret_cast<float4*>(sums_)[i] = {};
  }

  __device__ void load_vectors(const Eight<bf16>* from, uint4 (&to)[kTokenVectors]) const {
#pragma unroll
    for (int i = 0; i < kTokenVectors; ++i) {
      const int at = i * kResidentThreads + threadIdx.x;
      if (at < p_.steps * kStepVectors) to[i] = reinterpret_cast<const uint4*>(from)[at];
    }
  }

  // Keeps x times the gains, in an order in which one load gives a lane its part of 32 columns. Returns this thread's
  // sum of squares.
  __device__ float keep_token(const uint4 (&x)[kTokenVectors], const uint4 (&gains)[kTokenVectors]) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kTokenVectors; ++i) {
      const unsigned at = i * kResidentThreads + threadIdx.x;
      if (at >= p_.steps * kStepVectors) break;
      auto values = bit_cast<Eight<bf16>>(x[i]);
      if (p_.gain) squares = values.dot(values, squares), values = values * bit_cast<Eight<bf16>>(gains[i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) reinterpret_cast<Pair<bf16>*>(token_ + at / 4 * 4 + j)[at % 4] = values.pairs[j];
    }
    return squares;
  }

  // All eight of the instruction's tokens are the same one.
  __device__ void multiply(Record record, float share) const {
    for_each_piece([&](Piece& piece, unsigned) {
      const int strip = piece.strip, step = piece.step;
      float& kept = sums_[piece.local].values[warp_ / 4][row_][warp_ % 4];
      const float before = lane_ % 4 < 2 ? kept : 0.f;
      const float own_share = __shfl_sync(~0u, share, piece.choice);
      float2 total = {};
      float sums[4] = {};
      typename F::Codes codes;
      uint4 x;
#pragma unroll
      for (int k = 0; k < 4 * kStepChunks; ++k) {
        if (k % 4 == 0) {
#pragma unroll
          for (int i = 0; i < Piece::kVectors; ++i) {
            const uint4 vector = piece.words[k / 4 * Piece::kVectors + i][lane_];
            memcpy(codes.words + 4 * i, &vector, sizeof(vector));
          }
        }
        if (k % 2 == 0) x = token_[step * kStepVectors + 2 * k + lane_ % 4];
        if (F::starts_record(16 * k))
          record.load(reinterpret_cast<const char*>(piece.records[F::record_at(16 * k)]), strip);
        uint32_t weights[4];
        record.fragment(codes, k % 4, weights);
        const uint32_t columns[] = {k % 2 ? x.z : x.x, k % 2 ? x.w : x.y};
        mma<bf16>(weights, columns, sums);
        if (F::starts_record(16 * (k + 1) % (8 * kStepVectors))) {
          const float2 scales = Record::kScalesSums ? record.scales() : record.final_factors();
          total = {fmaf(sums[0], scales.x, total.x), fmaf(sums[2], scales.y, total.y)};
          sums[0] = sums[1] = sums[2] = sums[3] = 0;
        }
      }
      if (lane_ % 4 < 2) kept = fmaf(lane_ % 2 ? total.y : total.x, own_share, before);
    });
  }

  // Warp i finishes the block's strip i, with two lanes for each row.
  __device__ bool has_result() const { return warp_ < strips_; }
  __device__ int channel() const { return (first_strip_ + warp_) * kStripRows + row_; }

  // Of this thread's row in the gate's half, which is the only one without a gate, or in the up half.
  __device__ float2 scale_and_bias(int half) const {
    const int strip = first_strip_ + warp_ + half * p_.strips;
    const float2 scales = ChannelScales<F>(p_.records, p_.records_per_panel, strip / 4, lane_rows(strip % 4)).load();
    const float bias = p_.bias ? load_float(p_.bias, p_.bias_type, channel() + half * p_.strips * kStripRows) : 0.f;
    return {lane_ % 2 ? scales.y : scales.x, bias};
  }

  __device__ float sum(int half) const {
    const auto* own = sums_[(warp_ << p_.gated) + half].values + (lane_ & 2);
    float4 four = reinterpret_cast<const float4&>(own[0][row_]);
    add(four, reinterpret_cast<const float4&>(own[1][row_]));
    const float total = (four.x + four.y) + (four.z + four.w);
    return total + __shfl_xor_sync(~0u, total, 2);
  }

 private:
  // Calls visit(piece, its index) for this warp's pieces. A gate's strip is followed by its up strip.
  template <class Visit>
  __device__ void for_each_piece(Visit visit) const {
#pragma unroll 1
    for (int index = warp_; index < (strips_ << p_.gated) * p_.steps; index += kResidentWarps)
      visit(pieces_[index], index);
  }

  const ResidentProblem& p_;
  uint4* const token_;
  const int first_strip_, strips_;
  StripSums* const sums_;
  Piece* const pieces_;
  const int warp_ = threadIdx.x / 32, lane_ = threadIdx.x % 32;
  const int row_ = lane_ / 4 + lane_ % 2 * 8;  // one of the two that this lane has in a fragment
};

// By one warp, from every thread's sum of squares.
__device__ inline float norm_factor(const ResidentProblem& p, const float* squares) {
  float total = 0;
#pragma unroll
  for (int i = 0; i < kResidentThreads; i += 32) total += squares[i + threadIdx.x % 32];
  return rsqrtf(fmaf(warp_sum(total), p.inverse_width, p.epsilon));
}

template <class F, int PlannedPieceBytes>
__global__ void __launch_bounds__(kResidentThreads, 2) sm90_resident(const __grid_constant__ ResidentProblem p) {
  static_assert(PlannedPieceBytes == sizeof(Piece<F>));
  extern __shared__ uint4 shared[];
  __shared__ float squares[kResidentThreads], factor;
  const ResidentBlock<F> block(p, shared);
  admit_next_kernel();  // at once, so that its weights arrive while the kernel before this one still runs
  const unsigned guess = block.load_expert();
  block.copy_weights(guess);
  block.clear_sums();
  if (threadIdx.x == 0) factor = 1;
  uint4 x[kTokenVectors], gains[kTokenVectors];
  if (p.gain) block.load_vectors(p.gain, gains);
  typename F::template Record<Scaling::kSums> record;
  record.start(p.exponent);
  float2 own = {}, up = {};
  if (block.has_result()) own = block.scale_and_bias(0), up = block.scale_and_bias(p.gated);
  wait_for_previous_kernel();

  block.load_vectors(p.x, x);
  const bf16 residual = block.has_result() && p.residual ? p.residual[block.channel()] : bf16();
  const unsigned expert = block.load_expert();
  const float share = block.load_share();
  squares[threadIdx.x] = block.keep_token(x, gains);
  cute::cp_async_wait<0>();
  if (__any_sync(~0u, expert != guess)) block.copy_weights(expert), cute::cp_async_wait<0>();
  __syncthreads();
  if (p.gain && threadIdx.x / 32 == kResidentWarps - 1) factor = norm_factor(p, squares);
  block.multiply(record, share);
  __syncthreads();
  if (!block.has_result()) return;

  const float value = block.sum(0) * own.x * factor + own.y, up_value = block.sum(p.gated) * up.x * factor + up.y;
  if (threadIdx.x % 4 < 2) p.out[block.channel()] = finish(p.activation, p.gated, value, up_value, residual);
}

}  // namespace dq
