// The functions that a GEMM can apply to its result. The CPU kernel and Python (_C.Activation) share them.
#pragma once

namespace dq {

enum class Activation : int { kNone, kSilu, kGelu, kGeluTanh, kRelu2 };

// How some mixtures depart from function(gate) * up. dqgemm/gemm/activations.py has the formula.
struct Gate {
  float input_limit, output_limit;  // upper bounds on the function's argument and on its result
  float up_limit, up_offset;
  float slope;  // of SiLU's sigmoid
};

}  // namespace dq
