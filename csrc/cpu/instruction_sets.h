// Which code a call runs, given the processor, the weight and the activations' dtype.
#pragma once

#include <vector>

#include "tile.h"

namespace dq::cpu {

struct InstructionSet {
  const char* name;
  Formats formats, bfloat16_formats = {};

  Kernel kernel(size_t format, const Weight& weight, FloatType activations) const {
    if (activations == FloatType::kBf16) {
      for (const Format& each : bfloat16_formats) {
        if (each.name == formats[format].name) return each.kernel(weight);
      }
    }
    return formats[format].kernel(weight);
  }
};

// Those that this processor can run, the default first.
inline std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", avx512_formats()});
    if (__builtin_cpu_supports("avx512bf16")) {
      // The dot products have been timed only on AMD processors, so only those get them by default.
      sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(),
                  {"avx512_bf16", avx512_formats(), avx512_bfloat16_formats()});
    }
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back({"avx2", avx2_formats()});
#endif
  sets.push_back({"portable", portable_formats()});
  return sets;
}

}  // namespace dq::cpu
