// K is made of stretches, each with an A and Bs of its own, and each starting a step of its own. A subtotal is some
// neighbouring stretches whose sums are scaled together. All subtotals are scaled, but perhaps the last.
#ifndef EPIFUSE_STRETCHES_CUH
#define EPIFUSE_STRETCHES_CUH

#include "math.cuh"
#include "tiles.cuh"

namespace epifuse::device {

/// `count` steps, from element `first_k` of some stretch on.
struct Steps {
  u32 first_k;
  u32 count;
};

/// Those of a tile's steps that lie in the stretches from `first` up to `end`. With split K there may be none.
template <class Kernel>
EPIFUSE_DEVICE Steps steps_in(const typename Kernel::Params& p, const Tile& tile, int first, int end) {
  using Stretches = typename Kernel::Stretches;
  if constexpr (Stretches::kCount == 1) {
    return {tile.first_k, tile.steps};
  } else {
    const u32 start = Stretches::first_step(p, first);
    const u32 stop = Stretches::first_step(p, end);
    if (!Kernel::kSplitsK) return {0, stop - start};
    const u32 own_start = tile.first_k / Kernel::kStepK;
    const u32 from = maximum(start, own_start);
    return {(from - start) * Kernel::kStepK, maximum(from, smaller(stop, own_start + tile.steps)) - from};
  }
}

template <class Kernel, class Segment>
struct Subtotals {
  using Stretches = typename Kernel::Stretches;

  const typename Kernel::Params& p;
  const Tile& tile;
  Place<Kernel> place;

  /// Leaves the sum of the first `kCount` subtotals in `sums`. `multiply(first, end, steps)` adds to `sums`, which are
  /// zero, the product of the tile's `steps` steps in the stretches from `first` up to `end`.
  template <int kCount, class Multiply>
  EPIFUSE_DEVICE void sum(Sums<Kernel>& sums, Multiply multiply) const {
    constexpr int kPerAtom = Kernel::kTileColumns / 2;
    // A single subtotal, as LoRA has, needs no second set of sums.
    Sums<Kernel> total;
    clear(total);
#pragma unroll 1
    for (int subtotal = 0; subtotal < kCount; ++subtotal) {
      const int first = Stretches::first_of(subtotal);
      const int end = Stretches::first_of(subtotal + 1);
      clear(sums);
      if (const u32 steps = steps_in<Kernel>(p, tile, first, end).count; steps > 0) {
        multiply(first, end, steps);
        Segment::scale(p, tile, place, subtotal, sums);
      }
#pragma unroll
      for (int i = 0; kCount > 1 && i < Kernel::kAtoms * kPerAtom; ++i) {
        auto& own = sums[i / kPerAtom][i % kPerAtom];
        own = total[i / kPerAtom][i % kPerAtom] = add(total[i / kPerAtom][i % kPerAtom], own);
      }
    }
  }
};

}  // namespace epifuse::device

#endif
