// A tile, and which of its cells a warp holds.
//
// A kernel is a generated class. These headers read its constants, which plan/plan.h explains, and its `Params`.
#ifndef EPIFUSE_TILES_CUH
#define EPIFUSE_TILES_CUH

#include "ptx.cuh"

namespace epifuse::device {

/// The width of the swizzled rows that stages are made of.
constexpr int kSwizzleBytes = 128;
constexpr int kWarpgroupThreads = 128;
/// An atom is the rows of one wgmma. Each of a warpgroup's four warps holds 16 rows of each of its atoms.
constexpr int kAtomRows = 64;

EPIFUSE_DEVICE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }

struct Tile {
  u32 batch;
  u32 row;     // in tiles, within the batch
  u32 column;  // in tiles, over all segments
  /// False for a tile past the edge that only keeps its cluster whole.
  bool exists;
  /// The tile sums `steps` steps of `Kernel::kStepK` elements of K each, from element `first_k` on, counting the
  /// zeros that fill each stretch's last step.
  u32 first_k;
  u32 steps;
  /// If K is split: this tile's place among the split ones, and which split of K this is. Otherwise `split_tile` is -1.
  int split_tile;
  u32 split;
  /// In a grouped product: the tile's group, where the tile starts along the ragged axis, and where the group ends.
  u32 group;
  u32 start;
  u32 end;
};

/// A thread's place among those that multiply.
template <class Kernel>
struct Place {
  int lane;
  int warp;  // over all warpgroups

  EPIFUSE_DEVICE int warpgroup() const { return warp / 4; }
  EPIFUSE_DEVICE int warpgroup_thread() const { return warp % 4 * 32 + lane; }
  /// The same, counting only the warpgroups that share this tile.
  EPIFUSE_DEVICE int warpgroup_in_tile() const { return Kernel::kPingPong ? 0 : warpgroup(); }
  EPIFUSE_DEVICE int warp_in_tile() const { return warpgroup_in_tile() * 4 + warp % 4; }
  /// The first of this warp's 16 rows in an atom, counted from the top of the tile.
  EPIFUSE_DEVICE int first_row(int atom) const {
    return (warpgroup_in_tile() * Kernel::kAtoms + atom) * kAtomRows + warp % 4 * 16;
  }
  EPIFUSE_DEVICE void sync_warpgroup() const { sync_named(3 + warpgroup(), kWarpgroupThreads); }
};

/// A thread's share of a tile of the product. Register i of an atom is in row `lane / 4 + 8 * (i / 2 % 2)` of the
/// warp's 16, and in column `8 * (i / 4) + 2 * (lane % 4) + i % 2`.
template <class Kernel>
using Sums = typename Kernel::Sum[Kernel::kAtoms][Kernel::kTileColumns / 2];

template <class Sum, int kAtoms, int kCount>
EPIFUSE_DEVICE void clear(Sum (&sums)[kAtoms][kCount]) {
#pragma unroll
  for (int i = 0; i < kAtoms * kCount; ++i) sums[i / kCount][i % kCount] = 0;
}

/// A box of A's rows or B's columns, as TMA finds it.
struct MappedBox {
  const TensorMap* map;
  int first;
  int outer;
};

/// A step's coordinate along K, and what it adds to each MappedBox's `outer`.
struct StepOrigin {
  int k;
  u32 outer;
};

/// A box for plain accesses. `stride` counts the bytes from one m or n to the next if the operand is K-major, and
/// else from one k to the next; it and `first` are multiples of 16. Only `count` of M or N may be read.
struct PlainBox {
  const char* first;
  i64 stride;
  u32 count;
};

}  // namespace epifuse::device

#endif
