// Which tiles a worker of the persistent kernel computes.
//
// Whole waves of full tiles come first, in bands: a few token tiles sweep all the channels together, so that their
// activations stay in L2. What remains (less than a wave, and the ragged last tokens) is cut into units of tokens and
// dealt out. No sum is shared between workers, so the last wave needs no reduction and no lock.
#pragma once

#include "gemm/problem.cuh"

namespace dq {

constexpr int kUsualUnitTokens = 64;  // a tile that is no multiple of this is a single unit
constexpr int kBand = 4;              // token tiles

// dqgemm/gemm/cuda/waves.py chooses the shares.
struct Waves {
  int workers, token_tiles;                     // only token tiles of full width count
  int whole_tiles;                              // the tiles of the waves in which every worker has one
  int left_over_units;                          // of the other full tiles; the tail starts with these
  int ragged_units;                             // of each tile of the last tokens
  int early_workers, early_share, early_units;  // the tail's first units, and how they are shared
  int late_share;                               // of the rest, for each other worker
};

struct PersistentProblem {
  Problem gemm;
  Waves waves;
};

struct Piece {
  int channel_tile, first_unit, units, expert;
};

template <int TileUnits>
class TileSchedule {
 public:
  __device__ TileSchedule(const PersistentProblem& p, int worker) : p_(p.gemm), w_(p.waves), tile_(worker) {
    const bool early = worker < w_.early_workers;
    unit_ = early ? worker * w_.early_share : w_.early_units + (worker - w_.early_workers) * w_.late_share;
    end_ = early ? min(unit_ + w_.early_share, w_.early_units)
                 : min(unit_ + w_.late_share, w_.left_over_units + p_.channel_tiles * w_.ragged_units);
  }

  __device__ bool done() const { return tile_ >= w_.whole_tiles && unit_ >= end_; }

  __device__ Piece next() {
    const bool whole = tile_ < w_.whole_tiles, ragged = !whole && unit_ >= w_.left_over_units;
    const int index = unit_ - w_.left_over_units;
    const Piece tile = ragged ? Piece{index / w_.ragged_units, w_.token_tiles * TileUnits, w_.ragged_units}
                              : full_tile(whole ? tile_ : w_.whole_tiles + unit_ / TileUnits);
    if (whole) {
      tile_ += w_.workers;
      return tile;
    }
    const int skipped = ragged ? index % w_.ragged_units : unit_ % TileUnits;
    const int units = min(tile.units - skipped, end_ - unit_);
    unit_ += units;
    return {tile.channel_tile, tile.first_unit + skipped, units};
  }

 private:
  __device__ Piece full_tile(int index) const {
    const int first = index / (kBand * p_.channel_tiles) * kBand;
    const int within = index - first * p_.channel_tiles, height = min(kBand, w_.token_tiles - first);
    return {within / height, (first + within % height) * TileUnits, TileUnits};
  }

  const Problem& p_;
  const Waves& w_;
  int tile_, unit_, end_;
};

// With experts a piece is one route's tokens, which start on a whole unit. The workers take the routes' tiles in turn.
// `token_tiles` is the length of the list of routes, which may be read only after the wait for the previous kernel.
class RoutedSchedule {
 public:
  __device__ RoutedSchedule(const PersistentProblem& p, int worker) : p_(p.gemm), w_(p.waves), tile_(worker) {}

  __device__ bool done() const { return tile_ >= w_.token_tiles * p_.channel_tiles || route().tokens == 0; }

  __device__ Piece next() {
    const Route own = route();
    const int channel_tile = tile_ % p_.channel_tiles;
    tile_ += w_.workers;
    return {channel_tile, own.first_token / kUsualUnitTokens, ceil_div(own.tokens, kUsualUnitTokens), own.expert};
  }

 private:
  __device__ const Route& route() const { return static_cast<const Route*>(p_.routes)[tile_ / p_.channel_tiles]; }

  const Problem& p_;
  const Waves& w_;
  unsigned tile_;
};

}  // namespace dq
