// dqgemm._C. Its types are in dqgemm/_C.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/bind.h"
#include "launch.h"
#include "require.h"

namespace py = pybind11;
using namespace py::literals;

namespace dq {
namespace {

// launch(stream, *pointers). It fills the type's call slot because pybind11's dispatcher allocates on every call.
PyObject* call_launch(PyObject* self, PyObject* arguments, PyObject* keywords) {
  try {
    const size_t count = PyTuple_GET_SIZE(arguments);
    require(count >= 1 && count <= 1 + Launch::kMaxPointers && !(keywords && PyDict_GET_SIZE(keywords)),
            "a launch takes a stream and at most ", Launch::kMaxPointers, " pointers, by position");
    void* addresses[1 + Launch::kMaxPointers];
    for (size_t i = 0; i < count; ++i) {
      addresses[i] = PyLong_AsVoidPtr(PyTuple_GET_ITEM(arguments, i));
      if (!addresses[i] && PyErr_Occurred()) return nullptr;
    }
    const Launch& launch = py::handle(self).cast<const Launch&>();
    const py::gil_scoped_release released;  // a full queue blocks, and another thread may be needed to drain it
    launch(static_cast<CUstream>(addresses[0]), {addresses + 1, count - 1});
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  Py_RETURN_NONE;
}

void bind_cuda(py::module_& module) {
  module.def("driver_version", [] { return driver().version; });
  module.def("device_count", &device_count);
  module.def("is_green", [](uintptr_t stream) { return is_green(reinterpret_cast<CUstream>(stream)); }, "stream"_a);

  py::class_<Device>(module, "Device")
      .def(py::init<int>(), "index"_a)
      .def_readonly("name", &Device::name)
      .def_readonly("major", &Device::major)
      .def_readonly("minor", &Device::minor)
      .def_readonly("sm_count", &Device::sm_count)
      .def_readonly("shared_per_block", &Device::shared_per_block)
      .def_readonly("shared_per_sm", &Device::shared_per_sm)
      .def_readonly("l2_bytes", &Device::l2_bytes);

  py::class_<Function>(module, "Function")
      .def(py::init([](const std::string& cubin, const std::string& symbol, int index) {
             const py::gil_scoped_release released;  // loading may wait for running kernels
             return Function(cubin, symbol, index);
           }),
           "cubin"_a, "symbol"_a, "index"_a);

  using Sizes = std::vector<uint64_t>;
  py::class_<TensorMap>(module, "TensorMap")
      .def(py::init<size_t, int, Sizes, Sizes, std::vector<uint32_t>, int>(), "pointer"_a, "element_bytes"_a, "dims"_a,
           "strides_bytes"_a, "box"_a, "swizzle_bytes"_a);

  const py::custom_type_setup callable([](PyHeapTypeObject* type) { type->ht_type.tp_call = call_launch; });
  py::class_<Launch>(module, "Launch", callable)
      .def(py::init<const Function&, std::array<unsigned, 3>, unsigned, unsigned, unsigned, bool, std::string,
                    std::vector<TensorMap>>(),
           "function"_a, "grid"_a, "threads"_a, "shared_bytes"_a, "cluster"_a, "overlap"_a, "tail"_a, "maps"_a);
}

}  // namespace
}  // namespace dq

PYBIND11_MODULE(_C, module) {
  dq::bind_cuda(module);
  dq::bind_cpu(module);
}
