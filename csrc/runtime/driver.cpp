#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>

namespace dq {
namespace {

constexpr int kOldestVersion = 12080;

template <class Call>
void resolve(void* library, const char* name, Call& call) {
  call = reinterpret_cast<Call>(dlsym(library, name));
  if (!call) throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name);
}

std::runtime_error describe(const Driver& api, CUresult result, const std::string& action) {
  const char *name = nullptr, *text = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &text);
  const std::string cause = name && text ? std::string(text) + " (" + name + ")" : "error " + std::to_string(result);
  return std::runtime_error("CUDA could not " + action + ": " + cause);
}

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("no NVIDIA driver: ") + dlerror());

  // The version comes first, because an old driver also lacks some of the calls.
  Driver api{};
  decltype(&cuDriverGetVersion) get_version;
  resolve(library, "cuDriverGetVersion", get_version);
  if (get_version(&api.version) == CUDA_SUCCESS && api.version < kOldestVersion) {
    throw std::runtime_error("the NVIDIA driver supports CUDA " + std::to_string(api.version / 1000) + "." +
                             std::to_string(api.version % 1000 / 10) +
                             ", but dqgemm needs CUDA 12.8: install driver 570 or later");
  }

  // Two macros deep, so that cuda.h's renames (cuCtxPushCurrent to cuCtxPushCurrent_v2) reach the string.
#define DQ_QUOTE(name) #name
#define DQ_RESOLVE(call) resolve(library, DQ_QUOTE(call), api.call);
  DQ_DRIVER_CALLS(DQ_RESOLVE)

  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) throw describe(api, result, "start");
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver api = open_driver();
  return api;
}

void fail(CUresult result, const std::string& action) { throw describe(driver(), result, action); }

bool is_green(CUstream stream) {
  CUgreenCtx green = nullptr;
  return driver().cuStreamGetGreenCtx(stream, &green) == CUDA_SUCCESS && green;
}

}  // namespace dq
