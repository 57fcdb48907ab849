// A libcuda.so.1 that runs nothing. It enforces the driver's rules about contexts, graph capture and alignment,
// and describes launches in JSON. Its devices are a small sm_90, an sm_86, an sm_75 and an sm_90 as large as an H100.
// The primary context of device d is 100 + d, a green one 200 + d, and one made by another library 300 + d.
#include <cuda.h>

#include <cstdio>
#include <cstring>
#include <sstream>
#include <vector>

namespace {

constexpr int kCapability[] = {90, 86, 75, 90}, kSms[] = {12, 12, 12, 132}, kSharedKb[] = {100, 100, 100, 228};
constexpr int kMaps = 4;

struct Function {
  CUcontext context;
  std::string symbol;
  size_t struct_bytes;
  unsigned dynamic_shared = 48 << 10;
};

thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local std::vector<std::string> launches;

CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }
bool is_green(CUcontext context) { return long(context) / 100 == 2; }
CUcontext owner_of_modules(CUcontext context) { return CUcontext(long(context) - 100 * is_green(context)); }
Function& function(CUfunction handle) { return *reinterpret_cast<Function*>(handle); }

template <class T>
std::string list(const T* values, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += (i ? "," : "") + std::to_string(values[i]);
  return "[" + text + "]";
}

template <class Out, class Value>
CUresult give(Out* out, Value value) {
  *out = (Out)value;
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

int mock_version = 12080;
int mock_init_result = CUDA_SUCCESS;
int mock_init_calls = 0;
int mock_launch_result = CUDA_SUCCESS;
int mock_capturing = 0;
int mock_static_shared = 1024;
int mock_struct_bytes = 32;  // of the first parameter of the next kernel that is loaded

int mock_launch_count() { return launches.size(); }
const char* mock_launch(int index) { return launches.at(index).c_str(); }
const char* mock_last_launch() { return launches.back().c_str(); }
long mock_current_context() { return long(current()); }
int mock_capture_mode() { return capture_mode; }

CUresult cuDriverGetVersion(int* version) { return give(version, mock_version); }
CUresult cuInit(unsigned) {
  ++mock_init_calls;
  return CUresult(mock_init_result);
}
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "CUDA_ERROR_MOCK"); }
CUresult cuGetErrorString(CUresult result, const char** text) {
  return give(text, result == CUDA_ERROR_NO_DEVICE ? "no device" : "refused");
}

CUresult cuDeviceGetCount(int* count) { return give(count, std::size(kCapability)); }
CUresult cuDeviceGet(CUdevice* device, int index) {
  return size_t(index) < std::size(kCapability) ? give(device, index) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  snprintf(name, size, "Mock %d", kCapability[device]);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, kCapability[device] / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, kCapability[device] % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, kSms[device]);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return give(value, (kSharedKb[device] - 1) << 10);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return give(value, kSharedKb[device] << 10);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return give(value, 6 << 20);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return give(context, 100L + device); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current()); }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, long(current()) % 100); }
CUresult cuStreamGetGreenCtx(CUstream, CUgreenCtx* green) {
  return current() ? give(green, is_green(current()) ? current() : nullptr) : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = contexts.at(contexts.size() - 1);
  contexts.pop_back();
  return CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (mock_capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : give(module, current());
}
CUresult cuModuleGetFunction(CUfunction* handle, CUmodule module, const char* symbol) {
  return give(handle, new Function{CUcontext(module), symbol, size_t(mock_struct_bytes)});
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? give(value, mock_static_shared) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute which, int value) {
  const int most = (kSharedKb[long(function(handle).context) - 100] - 1) << 10;
  const bool valid = which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value + mock_static_shared <= most;
  return valid ? give(&function(handle).dynamic_shared, value) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuFuncGetParamInfo(CUfunction handle, size_t, size_t* offset, size_t* size) {
  *offset = 0;
  return give(size, function(handle).struct_bytes);
}

// The "encoding" is the arguments, as JSON.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (size_t(map) % 64 || interleave || fill || promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_128B) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  snprintf(reinterpret_cast<char*>(map), sizeof *map, "%zu,%d,%s,%s,%s,%s,%d", size_t(base), type,
           list(dims, rank).c_str(), list(strides, rank - 1).c_str(), list(box, rank).c_str(),
           list(steps, rank).c_str(), swizzle);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** parameters, void**) {
  if (owner_of_modules(current()) != function(handle).context) return CUDA_ERROR_INVALID_HANDLE;
  if (config->sharedMemBytes > function(handle).dynamic_shared) return CUDA_ERROR_INVALID_VALUE;
  std::ostringstream json;
  json << "{\"symbol\":\"" << function(handle).symbol << "\",\"context\":" << long(current())
       << ",\"stream\":" << size_t(config->hStream) << ",\"grid\":" << list(&config->gridDimX, 3)
       << ",\"block\":" << list(&config->blockDimX, 3) << ",\"shared\":" << config->sharedMemBytes
       << ",\"words\":" << list(static_cast<uint64_t*>(parameters[0]), (function(handle).struct_bytes + 7) / 8);
  for (int i = 0; i < kMaps; ++i) json << ",\"map" << i << "\":[" << static_cast<char*>(parameters[1 + i]) << "]";
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const auto& [id, padding, value] = config->attrs[i];
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) json << ",\"cluster\":" << list(&value.clusterDim.x, 3);
    if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      json << ",\"overlap\":" << value.programmaticStreamSerializationAllowed;
    }
  }
  launches.push_back(json.str() + "}");
  return CUresult(mock_launch_result);
}

}  // extern "C"
