// Rows of any width in shared memory, as swizzled atoms side by side. Plain constexpr C++, for the host tests.
#pragma once

#include "common/swizzle.cuh"

namespace dq {

// An atom is 128 bytes wide where that divides the row, else 64. Two 64-byte rows then fill the banks once, so the
// swizzle moves on every second row.
template <int Rows, int RowBytes>
struct AtomTile {
  static constexpr int kAtomBytes = RowBytes % kRowBytes ? kRowBytes / 2 : kRowBytes, kAtomVectors = kAtomBytes / 16;
  static constexpr int kAtoms = (RowBytes + kAtomBytes - 1) / kAtomBytes, kBytes = kAtoms * Rows * kAtomBytes;

  static constexpr int offset(unsigned row, unsigned vector) {
    const unsigned swizzle = row / (kRowBytes / kAtomBytes) % kAtomVectors;
    return (vector / kAtomVectors * Rows + row) * kAtomBytes + (vector % kAtomVectors ^ swizzle) * 16;
  }

  // The bytes to the same vector `rows` further down. `rows` is a multiple of 8, after which the swizzle repeats.
  static constexpr int rows_down(int rows) { return rows * kAtomBytes; }
};

}  // namespace dq
