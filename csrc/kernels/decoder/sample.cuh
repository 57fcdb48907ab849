// Chooses each request's next token: the best, or one drawn as transformers draws it.
//
// A draw is a race, as in torch.multinomial: each token has an exponential delay, and the one with the most probability
// per delay wins. Top-p then needs no sorting. If too much probability lies ahead of the winner, the race is run again
// among the tokens ahead of it. The idea of rejecting winners is from FlashInfer's sampling kernels.
//
// A cluster takes one request, and makes a few passes over its logits.
#pragma once

#include "common/chain.cuh"
#include "common/cluster.cuh"
#include "common/ordered.cuh"
#include "common/warp.cuh"

namespace dq {

struct Sampling {
  const void* logits;    // [requests][vocabulary]
  const float* delays;   // likewise; null to take the best token
  float* scores;         // likewise: scratch for a draw
  uint8_t* is_seen;      // likewise, for the penalty; may be null. The chosen token is marked.
  int64_t* tokens;       // [requests]
  int64_t* host_tokens;  // the same, but -1 where a draw meets NaN or infinity
  FloatType type;
  int vocabulary;
  int blocks;  // in a cluster
  int top_k;   // 0 for all
  float penalty, inverse_penalty, inverse_temperature, top_p, min_p;
};

constexpr int kSampleThreads = 1024, kMostSampleBlocks = 8;
constexpr int kTokensInFlight = 10, kBlockTokens = kTokensInFlight * kSampleThreads;
constexpr int kDigits = 4, kDigitBits = 8, kBins = 1 << kDigitBits;

// What a pass finds: the leading token, which of equal ones is the lowest, and a sum of probabilities.
struct alignas(16) Tally {
  uint32_t lead;  // 0 if there is no token
  int token;
  float score, mass;

  // A thread meets its tokens in rising order.
  __device__ void enter(uint32_t key, int candidate, float its_score) {
    if (key > lead) lead = key, token = candidate, score = its_score;
  }

  __device__ Tally over_warp() const {
    const uint32_t most = __reduce_max_sync(~0u, lead);
    const int leader = __reduce_min_sync(~0u, lead == most ? unsigned(token) : ~0u);
    const uint32_t its_score = __reduce_max_sync(~0u, lead == most && token == leader ? __float_as_uint(score) : 0);
    return {most, leader, __uint_as_float(its_score), warp_sum(mass)};
  }
};

struct SampleStorage {
  Tally warps[kSampleThreads / 32];
  Tally block[2];  // passes take turns, because another block may still be reading the last one's
  int counts[kDigits][kBins];
  alignas(16) int totals[kBins];
};

// Every thread of the cluster calls each method, and gets the same result.
class Sampler {
 public:
  __device__ Sampler(const Sampling& p, SampleStorage& shared)
      : p_(p),
        shared_(shared),
        row_(int64_t(blockIdx.x / p.blocks) * p.vocabulary),
        first_(blockIdx.x % p.blocks * kBlockTokens + threadIdx.x) {}

  // Or -1.
  __device__ int choose() {
    const Tally best = over_cluster(p_.type == FloatType::kF16    ? score_tokens<f16>()
                                    : p_.type == FloatType::kBf16 ? score_tokens<bf16>()
                                                                  : score_tokens<f32>());
    if (!p_.delays) return best.token;
    if (!isfinite(best.score)) return -1;

    uint64_t lowest = p_.top_k ? uint64_t(kth_best()) << 32 : 0;
    float allowed_ahead = 0;
    for (int winner = -1;;) {
      const Tally found = over_cluster(race(best.score, lowest));
      if (winner < 0) allowed_ahead = p_.top_p * found.mass;
      else if (found.mass < allowed_ahead || !found.lead) return winner;
      winner = found.token;
      if (p_.top_p == 1) return winner;
      lowest = standing(winner, found.score) + 1;
    }
  }

 private:
  // Top-p may cut between equal scores, and then keeps the later tokens, as transformers' sort does.
  __device__ static uint64_t standing(int token, float score) { return uint64_t(to_ordered(score)) << 32 | token; }

  // Calls visit(token, first[token], second[token]) for this thread's tokens. A null table reads as zeros.
  template <class First, class Second, class Visit>
  __device__ void for_each_token(const First* first, const Second* second, Visit visit) const {
#pragma unroll 1
    for (int start = first_; start < p_.vocabulary; start += p_.blocks * kBlockTokens) {
      const int64_t place = row_ + start;
      const int room = p_.vocabulary - start, second_room = second ? room : 0;
      First firsts[kTokensInFlight] = {};
      decltype(+*second) seconds[kTokensInFlight] = {};
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        if (i * kSampleThreads < room) firsts[i] = (first + place)[i * kSampleThreads];
        if (i * kSampleThreads < second_room) seconds[i] = (second + place)[i * kSampleThreads];
      }
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        if (i * kSampleThreads < room) visit(start + i * kSampleThreads, firsts[i], seconds[i]);
      }
    }
  }

  // Applies the penalty and the temperature, and finds this thread's best token.
  template <class T>
  __device__ Tally score_tokens() const {
    Tally own = {};
    const float for_gains = p_.inverse_penalty, for_losses = p_.penalty;
    float* scores = p_.scores + row_;
    for_each_token(static_cast<const T*>(p_.logits), p_.is_seen, [&](int token, float logit, int is_seen) {
      const float factor = logit < 0 ? for_losses : for_gains;
      const float score = (is_seen ? logit * factor : logit) * p_.inverse_temperature;
      if (p_.delays) scores[token] = score;
      own.enter(to_ordered(score), token, score);
    });
    return own;
  }

  // Among this thread's tokens of at least this standing. Those below min-p cannot win, but count for top-p.
  __device__ Tally race(float best_score, uint64_t lowest) const {
    Tally own = {};
    for_each_token(p_.scores, p_.delays, [&](int token, float score, float delay) {
      if (standing(token, score) < lowest) return;
      const float odds = __expf(score - best_score);
      own.mass += odds;
      if (odds >= p_.min_p) own.enter(__float_as_uint(__fdividef(odds, delay)) + 1, token, score);
    });
    return own;
  }

  // The k-th best score as an ordered integer. Each pass finds one more digit of its complement, by counting.
  __device__ uint32_t kth_best() {
    uint32_t known = 0;
    int place = p_.top_k;
#pragma unroll 1
    for (int digit = 0; digit < kDigits; ++digit) {
      int* counts = shared_.counts[digit];
      for_each_token(p_.scores, static_cast<const float*>(nullptr), [&](int, float score, float) {
        const uint32_t digits = ~to_ordered(score) >> kDigitBits * (kDigits - 1 - digit);
        if (digits >> kDigitBits == known) atomicAdd(counts + digits % kBins, 1);
      });
      known = known << kDigitBits | bin_of(place, counts);
    }
    return ~known;
  }

  // The bin that holds the token in this place. `place` becomes its place within the bin.
  __device__ int bin_of(int& place, const int* counts) {
    constexpr int kLaneBins = kBins / 32;
    sync();
    if (threadIdx.x < kBins) {
      int total = 0;
#pragma unroll
      for (int rank = 0; rank < kMostSampleBlocks; ++rank)
        total += rank < p_.blocks ? from(rank, counts[threadIdx.x]) : 0;
      shared_.totals[threadIdx.x] = total;
    }
    __syncthreads();
    const int* own = shared_.totals + threadIdx.x % 32 * kLaneBins;
    int sum = 0, bins_ahead = 0, tokens_ahead = 0;
#pragma unroll
    for (int i = 0; i < kLaneBins; ++i) sum += own[i];
    sum = warp_prefix_sum(sum);
#pragma unroll
    for (int i = 0; i < kLaneBins; ++i) {
      if ((sum += own[i]) < place) ++bins_ahead, tokens_ahead = sum;
    }
    place -= __reduce_max_sync(~0u, tokens_ahead);
    return __reduce_add_sync(~0u, bins_ahead);
  }

  __device__ Tally over_cluster(Tally own) {
    const int lane = threadIdx.x % 32;
    Tally& block = shared_.block[passes_++ % 2];
    own = own.over_warp();
    if (lane == 0) shared_.warps[threadIdx.x / 32] = own;
    __syncthreads();
    if (threadIdx.x < 32) {
      own = shared_.warps[lane].over_warp();
      if (lane == 0) block = own;
    }
    sync();
    return (lane < p_.blocks ? from(lane, block) : Tally{}).over_warp();
  }

  __device__ void sync() const { p_.blocks > 1 ? cluster_sync_shared() : __syncthreads(); }

  template <class Shared>
  __device__ Shared from(int rank, const Shared& own) const {
    return p_.blocks > 1 ? in_block(rank, own) : own;
  }

  const Sampling& p_;
  SampleStorage& shared_;
  const int64_t row_;
  const int first_;  // of this thread's tokens
  unsigned passes_ = 0;
};

__global__ void __launch_bounds__(kSampleThreads) sample(const __grid_constant__ Sampling p) {
  __shared__ SampleStorage shared;
  admit_next_kernel();
  static_assert(kDigits * kBins == kSampleThreads);
  shared.counts[threadIdx.x / kBins][threadIdx.x % kBins] = 0;
  wait_for_previous_kernel();
  const int token = Sampler(p, shared).choose();
  if (p.blocks > 1) leave_cluster();
  if (blockIdx.x % p.blocks || threadIdx.x) return;
  const int64_t request = blockIdx.x / p.blocks;
  p.host_tokens[request] = token;
  p.tokens[request] = max(token, 0);
  if (p.is_seen && token >= 0) p.is_seen[request * p.vocabulary + token] = 1;
}

}  // namespace dq
