// The float types that a kernel can be told of at run time. The CPU kernel and Python (_C.FloatType) share them.
#pragma once

namespace dq {

enum class FloatType : int { kF16, kBf16, kF32 };

}  // namespace dq
