#include "launch.h"

#include <algorithm>
#include <cstring>

#include "require.h"

namespace dq {

static_assert(alignof(CUtensorMap) >= 64, "the driver encodes only into aligned maps");

Launch::Launch(const Function& function, std::array<unsigned, 3> grid, unsigned threads, unsigned shared_bytes,
               unsigned cluster, bool overlap, std::string tail, std::vector<TensorMap> maps)
    : function_(function),
      config_{grid[0], grid[1], grid[2], threads, 1, 1, shared_bytes, nullptr, nullptr, 0},
      tail_(std::move(tail)),
      maps_(std::move(maps)) {
  require(std::ranges::min(grid) >= 1 && grid[0] < 1u << 31 && grid[1] < 1u << 16 && grid[2] < 1u << 16, "the grid (",
          grid[0], ", ", grid[1], ", ", grid[2], ") is empty or too large");
  require(threads >= 1 && threads <= 1024, "a block has 1 to 1024 threads, not ", threads);
  require(shared_bytes <= unsigned(function.max_shared_bytes), "the launch needs ", shared_bytes,
          " bytes of shared memory, but ", function.device.name, " offers ", function.max_shared_bytes);
  require(cluster >= 1 && cluster <= kMaxCluster && grid[0] % cluster == 0, "a cluster has 1 to ", kMaxCluster,
          " blocks and divides the grid's x; got ", cluster, " and ", grid[0]);
  require(function.struct_bytes <= kMaxStructBytes, "a kernel's first parameter has at most ", kMaxStructBytes,
          " bytes, not ", function.struct_bytes);
  require(maps_.size() <= kMaxMaps, "a launch has at most ", kMaxMaps, " tensor maps");

  const bool hopper_or_later = function.device.major >= 9;
  require(cluster == 1 || hopper_or_later, function.device.name, " has no clusters");
  if (cluster > 1) {
    CUlaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {cluster, 1, 1};
  }
  if (overlap && hopper_or_later) {
    CUlaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
}

void Launch::operator()(CUstream stream, std::span<void* const> pointers) const {
  require(pointers.size_bytes() + tail_.size() == function_.struct_bytes, pointers.size(), " pointers and a tail of ",
          tail_.size(), " bytes are not the ", function_.struct_bytes, "-byte parameter of ", function_.symbol);
  alignas(16) char arguments[kMaxStructBytes];
  std::memcpy(arguments, pointers.data(), pointers.size_bytes());
  std::memcpy(arguments + pointers.size_bytes(), tail_.data(), tail_.size());

  const auto on_device = ContextScope::unless_green(function_.context, function_.device.handle);

  // The driver reads as many parameters as the kernel declares, however many maps we were given.
  static CUtensorMap absent{};
  std::array<void*, 1 + kMaxMaps> parameters;
  parameters.fill(&absent);
  parameters[0] = arguments;
  CUtensorMap encoded[kMaxMaps];
  for (size_t i = 0; i < maps_.size(); ++i) {
    const size_t base = maps_[i].pointer();
    require(base < pointers.size(), "a tensor map needs pointer ", base, ", but the launch has ", pointers.size());
    maps_[i].encode(encoded[i], pointers[base]);
    parameters[1 + i] = &encoded[i];
  }

  auto attributes = attributes_;  // the driver takes them as mutable
  CUlaunchConfig config = config_;
  config.hStream = stream;
  config.attrs = config.numAttrs ? attributes.data() : nullptr;
  const CUresult result = driver().cuLaunchKernelEx(&config, function_.handle, parameters.data(), nullptr);
  if (result != CUDA_SUCCESS) fail(result, "launch " + function_.symbol);
}

}  // namespace dq
