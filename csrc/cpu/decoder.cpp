#include "decoder.h"

#include <cmath>
#include <vector>

#include "convert.h"
#include "parallel.h"

namespace dq::cpu {
namespace {

constexpr int kLanes = 8;

// Separate sums let the compiler vectorize the loop. `count` is a multiple of kLanes.
DQ_INLINE float dot(const float* a, const float* b, int count) {
  float sums[kLanes] = {}, total = 0;
  for (int i = 0; i < count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (const float sum : sums) total += sum;
  return total;
}

DQ_INLINE void load(const Matrix& from, int64_t row, int64_t column, int count, float* to) {
  widen(from.at(row, column), from.dtype, count, to);
}

DQ_INLINE void store(const float* from, int count, const Matrix& to, int64_t row, int64_t column) {
  narrow(from, count, to.dtype, to.at(row, column));
}

// Features t and t + angles turn together.
void rotate(float* x, const float* cos, const float* sin, int angles) {
  for (int t = 0; t < angles; ++t) {
    const float a = x[t], b = x[t + angles];
    x[t] = a * cos[t] - b * sin[t];
    x[t + angles] = a * sin[t] + b * cos[t];
  }
}

// One query head's softmax, taken a key at a time. Its sums are relative to the largest score so far.
struct Head {
  float *query, *sums;
  float largest, total;

  DQ_INLINE void add(const float* key, const float* __restrict value, int features, float scale) {
    const float score = dot(query, key, features) * scale;
    if (score > largest) {
      multiply(std::exp(largest - score), features);
      largest = score;
    }
    const float weight = std::exp(score - largest);
    total += weight;
    for (int i = 0; i < features; ++i) sums[i] += weight * value[i];
  }

  DQ_INLINE void multiply(float factor, int features) {
    total *= factor;
    for (int i = 0; i < features; ++i) sums[i] *= factor;
  }
};

// For the heads that share one KV head. `scratch` has 2 * (group + 2) rows of features.
void attend(const AttentionStep& call, int64_t request, int kv_head, Head* heads, float* scratch) {
  const int features = call.features, group = call.heads / call.kv_heads, column = kv_head * features;
  const int64_t position = call.lengths[request];
  const auto row_of = [&](int64_t at) {
    return int64_t(call.pages[request * call.pages_stride + at / call.page_size]) * call.page_size +
           at % call.page_size;
  };
  float *key = scratch, *value = key + features, *cos = value + features, *sin = cos + features;
  load(call.cos, position, 0, call.angles, cos);
  load(call.sin, position, 0, call.angles, sin);

  load(call.qkv, request, call.heads * features + column, features, key);
  load(call.qkv, request, (call.heads + call.kv_heads) * features + column, features, value);
  rotate(key, cos, sin, call.angles);
  store(key, features, call.keys, row_of(position), column);
  store(value, features, call.values, row_of(position), column);

  for (int i = 0; i < group; ++i) {
    const int head = kv_head * group + i;
    float* query = scratch + 2 * (i + 2) * features;
    load(call.qkv, request, head * features, features, query);
    rotate(query, cos, sin, call.angles);
    std::fill_n(query + features, features, 0.f);
    // A sink counts as a key whose value is zero.
    heads[i] = {query, query + features, call.sinks ? call.sinks[head] : -INFINITY, call.sinks ? 1.f : 0.f};
  }
  for (int64_t at = call.window < 0 ? 0 : std::max<int64_t>(position - call.window, 0); at <= position; ++at) {
    const int64_t row = row_of(at);
    load(call.keys, row, column, features, key);
    load(call.values, row, column, features, value);
    for (int i = 0; i < group; ++i) heads[i].add(key, value, features, call.scale);
  }
  for (int i = 0; i < group; ++i) {
    heads[i].multiply(1 / heads[i].total, features);
    store(heads[i].sums, features, call.out, request, (kv_head * group + i) * features);
  }
}

}  // namespace

void rms_norm(const RmsNorm& call, int threads) {
  const int width = call.width;
  std::vector<float> scratch(size_t(threads) * 2 * width);
  parallel_for(call.tokens, threads, [&](int64_t token, int worker) {
    float *x = &scratch[size_t(worker) * 2 * width], *other = x + width;
    for (int group = 0; group < call.groups; ++group) {
      const int column = group * width;
      load(call.x, token, column, width, x);
      if (call.addend.data) {
        load(call.addend, token, column, width, other);
        for (int i = 0; i < width; ++i) x[i] += other[i];
        store(x, width, call.x, token, column);
        load(call.x, token, column, width, x);  // the norm is that of the rounded sum
      }
      const float factor = 1 / std::sqrt(dot(x, x, width) / width + call.epsilon);
      load(call.gain, group, 0, width, other);
      for (int i = 0; i < width; ++i) x[i] = x[i] * factor * other[i];
      store(x, width, call.out, token, column);
    }
  });
}

void attention_step(const AttentionStep& call, int threads) {
  const size_t group = call.heads / call.kv_heads, floats = 2 * (group + 2) * call.features;
  const size_t heads_stride = group + 3;  // three spare heads keep two workers off one cache line
  std::vector<float> scratch(threads * floats);
  std::vector<Head> heads(threads * heads_stride);
  parallel_for(call.requests * call.kv_heads, threads, [&](int64_t item, int worker) {
    attend(call, item / call.kv_heads, item % call.kv_heads, &heads[worker * heads_stride], &scratch[worker * floats]);
  });
}

}  // namespace dq::cpu
