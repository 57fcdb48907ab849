// Runs a weight format's own header on the host, a lane at a time, as the GEMM's main loops do.
#pragma once

// clang-format off: the kernels' headers need its declarations
#include "device.h"
// clang-format on

#include "gemm/encoding.cuh"

struct Weight {
  const char* words;
  const char* records;
  const int* exponent;
  int panels, chunks, records_per_panel;
};

// Writes [panel][step][128 threads][8 values]: each operand of the tensor core, times all that later scales its sums.
template <class F, dq::Scaling How>
void decode(const Weight& w, double* out) {
  using namespace dq;
  using Record = typename F::template Record<How>;
  for (int panel = 0; panel < w.panels; ++panel) {
    for (int step = 0; step < 4 * w.chunks; ++step) {
      for (threadIdx.x = 0; threadIdx.x < 128; ++threadIdx.x) {
        const int strip = threadIdx.x / 32;
        typename F::Codes codes;
        codes.load(w.words + (panel * w.chunks + step / 4) * F::kChunkBytes, strip);
        Record record;
        record.start(w.exponent);
        record.load(w.records + (panel * w.records_per_panel + F::record_at(16 * step)) * F::kRecordBytes, strip);
        uint32_t fragment[4];
        record.fragment(codes, step % 4, fragment);
        const float2 channels = ChannelScales<F>(w.records, w.records_per_panel, panel, lane_rows(strip)).load();
        const float2 factors = product(record.final_factors(), channels);
        for (int i = 0; i < 8; ++i) {
          const float2 pair = widen(bit_cast<Pair<typename F::Mma>>(fragment[i / 2]));
          const double group_scale = Record::kScalesSums ? of_row(record.scales(), i) : 1;
          *out++ = (i % 2 ? pair.y : pair.x) * group_scale * of_row(factors, i);
        }
      }
    }
  }
}

// The same for 8-bit activations, with 16 values in each step of 32 columns. `value_of` gives each byte's value.
template <class F>
void decode_bytes(const Weight& w, const double* value_of, double* out) {
  using namespace dq;
  for (int panel = 0; panel < w.panels; ++panel) {
    for (int step = 0; step < 2 * w.chunks; ++step) {
      for (threadIdx.x = 0; threadIdx.x < 128; ++threadIdx.x) {
        const int strip = threadIdx.x / 32;
        typename F::Codes codes;
        codes.load(w.words + (panel * w.chunks + step / 2) * F::kChunkBytes, strip);
        typename F::template Record<Scaling::kSums> record;
        const int first = F::record_at(32 * step / F::kGroupColumns * F::kGroupColumns);
        record.load(w.records + (panel * w.records_per_panel + first) * F::kRecordBytes, strip);
        uint32_t fragment[4];
        record.fragment(codes, step % 4, fragment);
        const float2 scales = product(record.scales(), record.final_factors());
        for (int i = 0; i < 16; ++i) *out++ = value_of[fragment[i / 4] >> i % 4 * 8 & 0xff] * of_row(scales, i / 2);
      }
    }
  }
}
