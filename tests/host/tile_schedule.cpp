// Runs the persistent kernel's schedule on the host.

// clang-format off: the kernels' headers need its declarations
#include "device.h"
// clang-format on

#include "gemm/tile_schedule.cuh"

using namespace dq;

template <int TileUnits>
int list_pieces(const PersistentProblem& problem, int worker, Piece* pieces) {
  int count = 0;
  for (TileSchedule<TileUnits> schedule(problem, worker); !schedule.done();) pieces[count++] = schedule.next();
  return count;
}

// Returns how many pieces the worker computes.
extern "C" int pieces_of(const Waves* waves, int channel_tiles, int tile_units, int worker, Piece* pieces) {
  const PersistentProblem problem = {.gemm = {.channel_tiles = channel_tiles}, .waves = *waves};
  constexpr std::array kByUnits = {list_pieces<1>, list_pieces<2>, list_pieces<3>, list_pieces<4>};
  return kByUnits[tile_units - 1](problem, worker, pieces);
}
