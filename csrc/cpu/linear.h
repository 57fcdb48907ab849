#pragma once

#include "kernels/gemm/activation.h"
#include "operands.h"
#include "tile.h"

namespace dq::cpu {

// out = function(x W^T + bias) + residual. If gated, W is [gate; up] and out = function(gate) * up + residual.
struct Problem {
  int64_t tokens;
  Matrix x;  // the only matrix whose column stride may differ from 1
  Weight weight;
  Matrix bias, residual, out;
  Activation function;
  bool gated;
};

void linear(const Problem& problem, Kernel kernel, int threads);

}  // namespace dq::cpu
