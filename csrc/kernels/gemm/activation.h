// The functions that a GEMM can apply to its result. The CPU kernel and Python (_C.Activation) share them.
#pragma once

namespace dq {

enum class Activation : int { kNone, kSilu, kGelu, kGeluTanh };

}  // namespace dq
