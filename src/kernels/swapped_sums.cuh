// The sums of a main loop that swaps its operands.
//
// Only wgmma's A can be sparse, or come from registers. So such weights become A, the product's rows go along wgmma's
// N, and the sums come out transposed. They are transposed back here, and so no epilogue knows of the swap.
#ifndef EPIFUSE_SWAPPED_SUMS_CUH
#define EPIFUSE_SWAPPED_SUMS_CUH

#include "wgmma_multipliers.cuh"

namespace epifuse::device {

/// A team is the warpgroups that multiply the same rows. They take the tile's columns in turn, 64 at a time.
template <class Kernel>
struct SwappedSums {
  using Sum = typename Kernel::Sum;
  static constexpr int kTeam = Kernel::kTeamWarpgroups;
  /// The team's rows that are multiplied: wgmma's N.
  static constexpr int kRows = Kernel::kWgmmaColumns;
  static constexpr int kParts = Kernel::kTileColumns / kAtomRows / kTeam;

  /// The accumulators of one wgmma for each of this warpgroup's parts.
  Sum at[kParts][kRows / 2];

  /// The first of a part's 64 columns of the tile.
  EPIFUSE_DEVICE static int first_column(Place<Kernel> place, int part) {
    return (part * kTeam + (kTeam > 1 ? place.warpgroup() : 0)) * kAtomRows;
  }

  /// The team's rows in the ring's current stage.
  EPIFUSE_DEVICE static u64 rows_descriptor(const Ring<Kernel>& ring, Place<Kernel> place) {
    return kTeam > 1 ? matrix_descriptor(ring.a()) : a_descriptor(ring, place);
  }

  /// The whole team calls this. Rows that were not multiplied become zero.
  ///
  /// In a layer, each warp hands each other an 8 x 8 block through shared memory. In a full tile a thread takes as many
  /// sums as it gives, and into the same registers.
  EPIFUSE_DEVICE void transpose(Sums<Kernel>& sums, Place<Kernel> place) {
    transpose(sums, place, [](Sum sum) { return sum; });
  }

  /// The same, with `finish` applied to each sum on its way, where that takes no second set of registers.
  template <class Finish>
  EPIFUSE_DEVICE void transpose(Sums<Kernel>& sums, Place<Kernel> place, Finish finish) {
    constexpr int kRoom = Kernel::kTransposingBytes / (Kernel::kWarpgroups / kTeam);
    constexpr int kFitting = kRoom / kLayerBytes;
    // With two buffers, one barrier a round is enough.
    constexpr int kInARound = kFitting >= kLayers ? kLayers : kFitting > 1 ? kFitting / 2 : 1;
    const int warp = place.warp % kWarps;
    const u32 room = shared_base() + Kernel::kTransposingAt + place.warp / kWarps * kRoom;
    const u32 given = room + warp * kBlockBytes + line_offset(place.lane / 4) + place.lane % 4 * 8;
    const u32 taken = room + warp * kWarps * kBlockBytes + place.lane / 4 * 4;
    const u32 taken_lines[2] = {taken + line_offset(place.lane % 4 * 2), taken + line_offset(place.lane % 4 * 2 + 1)};
    const auto offset = [](int layer) { return layer % (kFitting > 1 ? 2 * kInARound : 1) * kLayerBytes; };

    if constexpr (kIsShort) clear(sums);
#pragma unroll
    for (int first = 0; first < kLayers; first += kInARound) {
      if (first == 0 || kFitting == 1) sync_team(place);
#pragma unroll
      for (int layer = first; layer < first + kInARound && layer < kLayers; ++layer) {
        give(Layer(layer), given + offset(layer), finish);
      }
      sync_team(place);
      // ptxas reuses none of a wgmma's registers until all are dead, but a write that it thinks may not happen has to
      // go in place. Grids have one dim.
      if (kIsShort ? warp >= kTakers : blockIdx.y > 0) continue;
#pragma unroll
      for (int layer = first; layer < first + kInARound && layer < kLayers; ++layer) {
        take(sums, Layer(layer), taken_lines[0] + offset(layer), taken_lines[1] + offset(layer));
      }
    }
#pragma unroll
    for (int i = 0; !kIsShort && i < kLayers * kWarps * 2; ++i) {
      const Layer layer(i / 2 / kWarps);
      taken_pair(sums, layer, i / 2 % kWarps)[i % 2] = given_pair(layer, i / 2 % kWarps)[i % 2];
    }
  }

 private:
  static constexpr int kWarps = 4 * kTeam;
  /// A short tile multiplies only rows of its first atom.
  static constexpr bool kIsShort = kRows < kTeam * Kernel::kAtoms * kAtomRows;
  static constexpr int kTakers = kIsShort ? (kRows + 8) / 16 : kWarps;
  static constexpr int kLayers = (kRows > 8 ? 4 : 2) * kParts * (kIsShort ? 1 : Kernel::kAtoms);
  static constexpr int kBlockBytes = 8 * 8 * sizeof(Sum);
  static constexpr int kLayerBytes = kWarps * kTakers * kBlockBytes;

  /// Which 8 of each giver's columns, and which 8 of each taker's rows.
  struct Layer {
    int column_half, part, row_half, atom;

    EPIFUSE_DEVICE explicit Layer(int number)
        : column_half(number % 2),
          part(number / 2 % kParts),
          row_half(number / 2 / kParts % 2),
          atom(number / 4 / kParts) {}
  };

  /// Where a block has the 8 sums of one column. In this order neither writes nor reads meet in a bank.
  EPIFUSE_DEVICE static u32 line_offset(int column) { return (column % 2 * 6 ^ column / 2) * 32; }

  EPIFUSE_DEVICE static void sync_team(Place<Kernel> place) {
    if constexpr (kTeam > 1) {
      sync_named(1, kTeam * kWarpgroupThreads);
    } else {
      place.sync_warpgroup();
    }
  }

  EPIFUSE_DEVICE Sum* given_pair(Layer layer, int taker) {
    const int row = (taker / 4 * Kernel::kAtoms + layer.atom) * kAtomRows + taker % 4 * 16 + layer.row_half * 8;
    return &at[layer.part][row / 2 + layer.column_half * 2];
  }

  EPIFUSE_DEVICE static Sum* taken_pair(Sums<Kernel>& sums, Layer layer, int giver) {
    const int column = (layer.part * kWarps + giver) * 16 + layer.column_half * 8;
    return &sums[layer.atom][column / 2 + layer.row_half * 2];
  }

  template <class Finish>
  EPIFUSE_DEVICE void give(Layer layer, u32 address, Finish finish) {
#pragma unroll
    for (int taker = 0; taker < kTakers; ++taker) {
      const Sum* const pair = given_pair(layer, taker);
      store_shared(address + taker * kWarps * kBlockBytes, Packed<Sum, 2>{{finish(pair[0]), finish(pair[1])}});
    }
  }

  EPIFUSE_DEVICE void take(Sums<Kernel>& sums, Layer layer, u32 even, u32 odd) {
#pragma unroll
    for (int giver = 0; giver < kWarps; ++giver) {
      Sum* const pair = kIsShort ? taken_pair(sums, layer, giver) : given_pair(layer, giver);
      pair[0] = load_shared<Sum>(even + giver * kBlockBytes);
      pair[1] = load_shared<Sum>(odd + giver * kBlockBytes);
    }
  }
};

}  // namespace epifuse::device

#endif
