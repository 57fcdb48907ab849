// Each pass over some tokens has three steps: stage the activations, multiply tile by tile, and finish the results.
#include "linear.h"

#include <cmath>
#include <memory>

#include "convert.h"
#include "parallel.h"

namespace dq::cpu {
namespace {

constexpr int kTilesPerThread = 4;    // with fewer, some threads finish long before the others
constexpr int64_t kLightWork = 4096;  // staging or finishing fewer values is quicker than waking threads

struct alignas(64) Block {
  float values[kBlockColumns];
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// One token's activations for some stored columns, with zeros for padding.
void gather(const Problem& problem, int64_t token, int64_t start, int columns, float* natural) {
  const Matrix& x = problem.x;
  const Weight& weight = problem.weight;
  std::fill_n(natural, columns, 0.0f);
  if (weight.columns) {
    for (int i = 0; i < columns; ++i) {
      const int64_t source = weight.columns[start + i];
      if (source >= 0 && source < weight.in_features) widen(x.at(token, source), x.dtype, 1, natural + i);
    }
  } else {
    const int count = std::min<int64_t>(columns, weight.in_features - start);
    widen(x.at(token, start), x.dtype, count, natural, x.column_stride);
  }
}

void add(const Matrix& matrix, int64_t row, int64_t start, int count, float* values) {
  if (!matrix.data) return;
  float terms[kBlockColumns];
  widen(matrix.at(row, start), matrix.dtype, count, terms);
  for (int i = 0; i < count; ++i) values[i] += terms[i];
}

float activate(Activation function, float y) {
  constexpr float kSqrtHalf = 0.70710678f, kSqrt8OverPi = 1.59576912f;
  if (function == Activation::kGelu) return 0.5f * y * std::erfc(-kSqrtHalf * y);
  if (function == Activation::kRelu2) return y < 0 ? 0 : y * y;
  // (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative u.
  const float logit = function == Activation::kSilu ? y : kSqrt8OverPi * y * (1.0f + 0.044715f * y * y);
  return y / (1.0f + std::exp(-logit));
}

// The epilogue, for `count` of one token's outputs. `sums` is that token's whole row.
void finish(const Problem& problem, int64_t token, int64_t start, int count, float* sums) {
  float* values = sums + start;
  add(problem.bias, 0, start, count, values);
  if (problem.function != Activation::kNone) {
    for (int i = 0; i < count; ++i) values[i] = activate(problem.function, values[i]);
  }
  if (problem.gated) {
    const int64_t up = start + problem.weight.out_features / 2;
    add(problem.bias, 0, up, count, sums + up);
    for (int i = 0; i < count; ++i) values[i] *= sums[up + i];
  }
  add(problem.residual, token, start, count, values);
  narrow(values, count, problem.out.dtype, problem.out.at(token, start));
}

}  // namespace

void linear(const Problem& problem, Kernel kernel, int threads) {
  const Weight& weight = problem.weight;
  const int64_t panels = weight.panels(), padded_rows = panels * kPanelRows;
  const int64_t width = weight.out_features / (problem.gated ? 2 : 1);
  const int64_t in_blocks = ceil_div(weight.stored_columns, kBlockColumns), out_blocks = ceil_div(width, kBlockColumns);
  const int64_t most_tokens = std::min<int64_t>(problem.tokens, kPassTokens);
  const int tile_size = panels >= kTilesPerThread * threads ? kernel.tile_tokens : kTileTokens;
  const auto staged = std::make_unique_for_overwrite<Block[]>(most_tokens * in_blocks);  // [tile][block][token]
  const auto sums = std::make_unique_for_overwrite<float[]>(most_tokens * padded_rows);
  const auto workspaces = std::make_unique_for_overwrite<Workspace[]>(threads);

  for (int64_t first = 0; first < problem.tokens; first += kPassTokens) {
    const int tokens = std::min<int64_t>(kPassTokens, problem.tokens - first);
    const auto threads_for = [&](int64_t columns) { return tokens * columns < kLightWork ? 1 : threads; };

    parallel_for(tokens * in_blocks, threads_for(weight.stored_columns), [&](int64_t item, int) {
      const int token = item / in_blocks, block = item % in_blocks, tile_start = token / tile_size * tile_size;
      const int64_t tile_tokens = std::min(tile_size, tokens - tile_start);
      const int64_t start = int64_t(block) * kBlockColumns;
      const int columns = std::min<int64_t>(kBlockColumns, weight.stored_columns - start);
      float natural[kBlockColumns];
      gather(problem, first + token, start, columns, natural);
      Block& to = staged[tile_start * in_blocks + block * tile_tokens];
      kernel.reorder(natural, columns, token - tile_start, tile_tokens, to.values);
    });
    parallel_for(ceil_div(tokens, tile_size) * panels, threads, [&](int64_t item, int worker) {
      const int64_t panel = item % panels, tile_start = item / panels * tile_size;
      const int tile_tokens = std::min<int64_t>(tile_size, tokens - tile_start);
      const auto* x = reinterpret_cast<const float*>(staged.get() + tile_start * in_blocks);
      float* y = &sums[tile_start * padded_rows + panel * kPanelRows];
      kernel.multiply({weight, panel, tile_tokens, x, y, padded_rows}, workspaces[worker]);
    });
    parallel_for(tokens * out_blocks, threads_for(width), [&](int64_t item, int) {
      const int64_t token = item / out_blocks, start = item % out_blocks * kBlockColumns;
      const int count = std::min<int64_t>(kBlockColumns, width - start);
      finish(problem, first + token, start, count, &sums[token * padded_rows]);
    });
  }
}

}  // namespace dq::cpu
