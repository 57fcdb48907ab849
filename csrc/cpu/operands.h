// Views of the tensors that the CPU GEMM reads and writes. Python has checked them all.
#pragma once

#include <cstdint>

#include "kernels/common/float_type.h"

namespace dq::cpu {

constexpr int kPanelRows = 64;

constexpr int size_of(FloatType dtype) { return dtype == FloatType::kF32 ? 4 : 2; }

struct Matrix {
  char* data;  // null for an absent bias or residual
  FloatType dtype;
  int64_t row_stride, column_stride;  // in elements

  char* at(int64_t row, int64_t column) const {
    return data + (row * row_stride + column * column_stride) * size_of(dtype);
  }
};

// dqgemm/quant/packed.py explains the fields, and docs/layout.md draws them.
struct Weight {
  const uint32_t* words;
  const char* records;
  const int32_t* columns;  // null without act-order
  int64_t out_features, in_features, stored_columns, records_per_panel;
  int record_bytes, bits, record_span;
  FloatType scale_dtype;
  bool has_zeros;

  int64_t panels() const { return (out_features + kPanelRows - 1) / kPanelRows; }

  const char* record(int64_t panel, int64_t index) const {
    return records + (panel * records_per_panel + index) * record_bytes;
  }
};

}  // namespace dq::cpu
