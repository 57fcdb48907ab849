// What a Decoder's step does between its GEMMs. As PyTorch operators, these would take longer than the GEMMs.
// The Decoder makes all their arguments itself. The features of every matrix's row are contiguous.
#pragma once

#include "operands.h"

namespace dq::cpu {

// Each of a token's groups of features is normalized and multiplied by its own row of `gain`.
struct RmsNorm {
  int64_t tokens;
  int groups, width;
  float epsilon;
  Matrix x, addend, gain, out;  // an addend is first added to x in place
};

// Each request has one new token. Its key is rotated and cached with its value, and its queries attend to the cache.
struct AttentionStep {
  int64_t requests;
  int heads, kv_heads, features;  // `features` is a multiple of 16
  int angles, page_size;
  int64_t window;  // how many keys before its own a query sees, or -1 for all
  float scale;
  Matrix qkv, out;
  Matrix keys, values;  // a row for each place in each page
  Matrix cos, sin;      // a row for each position
  const int32_t* lengths;
  const int32_t* pages;
  int64_t pages_stride;
  const float* sinks;  // may be null
};

void rms_norm(const RmsNorm& call, int threads);
void attention_step(const AttentionStep& call, int threads);

}  // namespace dq::cpu
