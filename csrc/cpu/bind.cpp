// dqgemm/gemm/cpu.py and dqgemm/decoder are the only callers. Tensors arrive as plain tuples, which are the cheapest to
// build.
#include "bind.h"

#include <pybind11/stl.h>

#include <string>
#include <tuple>
#include <vector>

#include "decoder.h"
#include "instruction_sets.h"
#include "linear.h"
#include "parallel.h"

namespace py = pybind11;

namespace dq::cpu {
namespace {

using MatrixFields = std::tuple<uintptr_t, int, int64_t, int64_t>;
using WeightFields =
    std::tuple<uintptr_t, uintptr_t, uintptr_t, int64_t, int64_t, int64_t, int64_t, int, int, int, int, bool>;

Matrix to_matrix(const MatrixFields& fields) {
  const auto [data, dtype, row_stride, column_stride] = fields;
  return {reinterpret_cast<char*>(data), FloatType(dtype), row_stride, column_stride};
}

Weight to_weight(const WeightFields& fields) {
  const auto [words, records, columns, n, k, stored, records_per_panel, record_bytes, bits, span, scale_dtype,
              has_zeros] = fields;
  return {reinterpret_cast<const uint32_t*>(words),
          reinterpret_cast<const char*>(records),
          reinterpret_cast<const int32_t*>(columns),
          n,
          k,
          stored,
          records_per_panel,
          record_bytes,
          bits,
          span,
          FloatType(scale_dtype),
          has_zeros};
}

}  // namespace
}  // namespace dq::cpu

void dq::bind_cpu(py::module_& module) {
  using namespace cpu;
  static const std::vector<InstructionSet> kernels = usable_instruction_sets();

  py::enum_<FloatType>(module, "FloatType")
      .value("float16", FloatType::kF16)
      .value("bfloat16", FloatType::kBf16)
      .value("float32", FloatType::kF32);
  py::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu2", Activation::kRelu2);

  module.def("cpu_kernels", [] {
    std::vector<std::string> names;
    for (const auto& kernel : kernels) names.push_back(kernel.name);
    return names;
  });
  module.def("cpu_formats", [] {
    std::vector<std::string> names;
    for (const Format& format : portable_formats()) names.emplace_back(format.name);
    return names;
  });
  module.def("cpu_is_threaded", [] { return openmp() != nullptr; });
  module.def(
      "cpu_linear",
      [](size_t kernel, size_t format, int threads, int64_t tokens, MatrixFields x, WeightFields weight,
         MatrixFields bias, MatrixFields residual, MatrixFields out, int function, bool gated) {
        const Problem problem{tokens,
                              to_matrix(x),
                              to_weight(weight),
                              to_matrix(bias),
                              to_matrix(residual),
                              to_matrix(out),
                              Activation(function),
                              gated};
        linear(problem, kernels.at(kernel).kernel(format, problem.weight, problem.x.dtype), threads);
      },
      py::call_guard<py::gil_scoped_release>());
  module.def(
      "cpu_rms_norm",
      [](int threads, int64_t tokens, int groups, int width, float epsilon, MatrixFields x, MatrixFields addend,
         MatrixFields gain, MatrixFields out) {
        rms_norm({tokens, groups, width, epsilon, to_matrix(x), to_matrix(addend), to_matrix(gain), to_matrix(out)},
                 threads);
      },
      py::call_guard<py::gil_scoped_release>());
  module.def(
      "cpu_attention_step",
      [](int threads, int64_t requests, int heads, int kv_heads, int features, int angles, int page_size,
         int64_t window, float scale, MatrixFields qkv, MatrixFields out, MatrixFields keys, MatrixFields values,
         MatrixFields cos, MatrixFields sin, uintptr_t lengths, uintptr_t pages, int64_t pages_stride,
         uintptr_t sinks) {
        attention_step({requests, heads, kv_heads, features, angles, page_size, window, scale, to_matrix(qkv),
                        to_matrix(out), to_matrix(keys), to_matrix(values), to_matrix(cos), to_matrix(sin),
                        reinterpret_cast<const int32_t*>(lengths), reinterpret_cast<const int32_t*>(pages),
                        pages_stride, reinterpret_cast<const float*>(sinks)},
                       threads);
      },
      py::call_guard<py::gil_scoped_release>());
}
