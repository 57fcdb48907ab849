// A kernel launch with everything fixed but its stream and pointers. Immutable, so any thread may use it.
//
//   __global__ void kernel(Arguments arguments, const __grid_constant__ CUtensorMap map0, ...)
//   Arguments = [ pointers, 8 bytes each | tail, which holds the constants ]
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "function.h"
#include "tensor_map.h"

namespace dq {

class Launch {
 public:
  static constexpr size_t kMaxPointers = 32;

  // Clusters lie along x. With `overlap` the kernel may start before the previous one ends (sm_90 and later).
  Launch(const Function& function, std::array<unsigned, 3> grid, unsigned threads, unsigned shared_bytes,
         unsigned cluster, bool overlap, std::string tail, std::vector<TensorMap> maps);

  // Allocates nothing. A null stream is the default stream of the function's device.
  void operator()(CUstream stream, std::span<void* const> pointers) const;

 private:
  static constexpr size_t kMaxStructBytes = 1024;
  static constexpr size_t kMaxMaps = 8;
  static constexpr unsigned kMaxCluster = 8;  // larger ones are not portable

  Function function_;
  CUlaunchConfig config_;
  std::array<CUlaunchAttribute, 2> attributes_{};
  std::string tail_;
  std::vector<TensorMap> maps_;
};

}  // namespace dq
