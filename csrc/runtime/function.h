// A kernel loaded into a device's primary context, the one PyTorch uses.
#pragma once

#include <string>

#include "device.h"

namespace dq {

// Never unloaded: a CUDA graph may outlive every object that refers to the kernel.
struct Function {
  Function(const std::string& cubin, const std::string& symbol, int device_index);

  std::string symbol;
  Device device;
  CUcontext context;
  CUfunction handle;
  size_t struct_bytes;   // of the kernel's first parameter
  int max_shared_bytes;  // dynamic: what its static shared memory leaves
};

}  // namespace dq
