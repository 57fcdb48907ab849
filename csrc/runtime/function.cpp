#include "function.h"

namespace dq {
namespace {

// Loading allocates device memory, which a graph capture forbids by default, though the graph does not depend on it.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { check(driver().cuThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode"); }
  ~RelaxedCaptureScope() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace

Function::Function(const std::string& cubin, const std::string& symbol, int device_index)
    : symbol(symbol), device(device_index) {
  const Driver& api = driver();
  const std::string action = "load " + symbol + " on " + device.name;
  check(api.cuDevicePrimaryCtxRetain(&context, device.handle), action.c_str());
  const ContextScope on_device(context);
  const RelaxedCaptureScope relaxed;

  CUmodule module;
  check(api.cuModuleLoadData(&module, cubin.data()), action.c_str());
  check(api.cuModuleGetFunction(&handle, module, symbol.c_str()), action.c_str());

  int static_bytes;
  check(api.cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle), action.c_str());
  max_shared_bytes = device.shared_per_block - static_bytes;
  check(api.cuFuncSetAttribute(handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, max_shared_bytes),
        action.c_str());

  size_t offset;
  check(api.cuFuncGetParamInfo(handle, 0, &offset, &struct_bytes), "find the kernel's first parameter");
}

}  // namespace dq
