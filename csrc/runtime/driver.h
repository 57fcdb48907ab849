// The CUDA driver, opened on first use so that the extension imports without one.
#pragma once

#include <cuda.h>

#include <string>

namespace dq {

#define DQ_DRIVER_CALLS(X)    \
  X(cuCtxGetCurrent)          \
  X(cuCtxGetDevice)           \
  X(cuCtxPopCurrent)          \
  X(cuCtxPushCurrent)         \
  X(cuDeviceGet)              \
  X(cuDeviceGetAttribute)     \
  X(cuDeviceGetCount)         \
  X(cuDeviceGetName)          \
  X(cuDevicePrimaryCtxRetain) \
  X(cuFuncGetAttribute)       \
  X(cuFuncGetParamInfo)       \
  X(cuFuncSetAttribute)       \
  X(cuGetErrorName)           \
  X(cuGetErrorString)         \
  X(cuInit)                   \
  X(cuLaunchKernelEx)         \
  X(cuModuleGetFunction)      \
  X(cuModuleLoadData)         \
  X(cuStreamGetGreenCtx)      \
  X(cuTensorMapEncodeTiled)   \
  X(cuThreadExchangeStreamCaptureMode)

struct Driver {
  int version;  // 1000 * major + 10 * minor, of the newest CUDA that it supports
#define DQ_DECLARE(call) decltype(&::call) call;
  DQ_DRIVER_CALLS(DQ_DECLARE)
#undef DQ_DECLARE
};

// Throws if the driver is missing, too old or cannot start.
const Driver& driver();

[[noreturn]] void fail(CUresult result, const std::string& action);

inline void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) fail(result, action);
}

// Whether work on the stream is confined to a part of the GPU's SMs. The null stream is the current context's.
bool is_green(CUstream stream);

// Makes a context current, then restores the thread's own, which may be another device's or none.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) : ContextScope(context, current()) {}

  // A green context of the device stays current. The driver counts it as the primary context with fewer SMs, so the
  // primary one's kernels run in it. Leaving it would take all the SMs, and a default stream that is not the caller's.
  static ContextScope unless_green(CUcontext primary, CUdevice device) {
    const CUcontext own = current();
    CUdevice its_device;
    const bool stays = own && own != primary && driver().cuCtxGetDevice(&its_device) == CUDA_SUCCESS &&
                       its_device == device && is_green(nullptr);
    return ContextScope(stays ? own : primary, own);
  }

  ~ContextScope() {
    CUcontext popped;
    if (pushed_) driver().cuCtxPopCurrent(&popped);
  }
  ContextScope(const ContextScope&) = delete;

 private:
  ContextScope(CUcontext context, CUcontext own) : pushed_(context != own) {
    if (pushed_) check(driver().cuCtxPushCurrent(context), "switch devices");
  }

  static CUcontext current() {
    CUcontext context;
    check(driver().cuCtxGetCurrent(&context), "find the current context");
    return context;
  }

  bool pushed_;
};

}  // namespace dq
