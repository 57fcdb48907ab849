// Mixture of experts: reads a router's choices. A pair is one token's choice of one expert.
#pragma once

#include "common/numeric.cuh"

namespace dq {

struct ChoiceFormat {
  int experts;
  int bytes;  // of an index: 4 or 8

  // Or -1, if the pair names none. Read from L2, since a prefetching block asks before it has waited.
  __device__ int expert_of(const void* choices, int pair) const {
    const int64_t expert = bytes == 8 ? __ldcg(static_cast<const long long*>(choices) + pair)
                                      : __ldcg(static_cast<const int*>(choices) + pair);
    return expert >= 0 && expert < experts ? expert : -1;
  }
};

}  // namespace dq
