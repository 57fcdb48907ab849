// What L2 is to do with the bytes of a copy, as Hopper's instructions encode it.
#pragma once

#include "common/numeric.cuh"

namespace dq {

constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;

}  // namespace dq
