// The main loop for a B that is 2:4 sparse. Its kept values are wgmma's A, and the product's rows are wgmma's B.
//
// After A, a stage holds 64 bytes of values for each column, and then their metadata.
#ifndef EPIFUSE_SPARSE_LOOP_CUH
#define EPIFUSE_SPARSE_LOOP_CUH

#include "sparse_metadata.cuh"
#include "swapped_sums.cuh"
#include "tma_producer.cuh"

namespace epifuse::device {

constexpr int kValueBytes = 64;

template <class Kernel>
EPIFUSE_DEVICE u32 metadata_address(const Ring<Kernel>& ring) {
  return ring.b() + Kernel::kTileColumns * kValueBytes;
}

template <class Kernel>
struct SparseProducer : TmaProducer<Kernel> {
  template <class BeforeLoads>
  EPIFUSE_DEVICE static void fill(const typename Kernel::Params& p, const Tile& tile, Ring<Kernel>& ring,
                                  BeforeLoads before_loads) {
    using Staged = StagedMetadata<Kernel>;
    const int rank = blockIdx.x % Kernel::kCluster;
    const OperandLoader<typename Kernel::Rows, kSwizzleBytes, Kernel::kAIsKMajor, Kernel::kClusterColumns> a(p, tile, 0,
                                                                                                             rank);
    Kernel::with_segment(p, tile, [&]<class Segment>(Segment) {
      const OperandLoader<Segment, kValueBytes, true, Kernel::kClusterRows> values(p, tile, 0, rank);
      const OperandLoader<typename Segment::Metadata, Staged::kColumnBytes, false, Kernel::kClusterRows> metadata(
          p, tile, 0, rank);
      before_loads();
#pragma unroll 1
      for (u32 step = 0; step < tile.steps; ++step, ring.advance()) {
        const u32 k = tile.first_k + step * Kernel::kStepK;
        const u32 full = ring.full(ring.stage);
        ring.await_empty();
        barrier_expect(full, a.bytes + values.bytes + metadata.bytes);
        values.load(ring.b(), {static_cast<int>(k / 2)}, full);
        metadata.load(metadata_address(ring), {static_cast<int>(k / Staged::kUnitK)}, full);
        a.load(ring.a(), {static_cast<int>(k)}, full);
      }
    });
  }
};

/// One step's metadata in registers, and the two wgmmas of each part that it steers.
template <class Kernel>
struct SparseStep {
  using Swapped = SwappedSums<Kernel>;
  static constexpr bool kIsWide = kMetadataRegisters<Kernel> == 1;
  /// From one of this warpgroup's parts to the next.
  static constexpr int kPartColumns = Swapped::kTeam * kAtomRows;

  u32 metadata[Swapped::kParts][kMetadataRegisters<Kernel>];

  /// `k` is the step's first.
  EPIFUSE_DEVICE void read_metadata(const Ring<Kernel>& ring, Place<Kernel> place, u32 k) {
#pragma unroll
    for (int part = 0; part < Swapped::kParts; ++part) {
      StagedMetadata<Kernel>::read(metadata[part],
                                   metadata_address(ring) + part * kPartColumns * StagedMetadata<Kernel>::kColumnBytes,
                                   Swapped::first_column(place, 0) + place.warp % 4 * 16, place.lane, k);
      pin_registers(metadata[part]);
    }
  }

  template <int kHalf, class Sum, int kCount>
  EPIFUSE_DEVICE void multiply(Sum (&sums)[kCount], const Ring<Kernel>& ring, Place<Kernel> place, int part,
                               bool accumulate) const {
    const u64 values = values_descriptor(ring.b() + Swapped::first_column(place, 0) * kValueBytes) +
                       ((part * kPartColumns * kValueBytes + kHalf * 32) >> 4);
    const u64 rows = Swapped::rows_descriptor(ring, place) + (kHalf * (Kernel::kAIsKMajor ? 64 : 4096) >> 4);
    wgmma_sparse<typename Kernel::B, typename Kernel::A, Kernel::kAIsKMajor, kIsWide ? kHalf : 0>(
        sums, values, rows, metadata[part][kIsWide ? 0 : kHalf], accumulate);
  }

  /// A K-major matrix in the 64-byte swizzle: 512 bytes to the next 8 rows.
  EPIFUSE_DEVICE static u64 values_descriptor(u32 address) {
    return (address & 0x3FFFF) >> 4 | u64{1} << 16 | u64{512 >> 4} << 32 | u64{2} << 62;
  }
};

/// Sums in the tensor cores, and keeps one step in flight.
template <class Kernel>
struct SparseMultiplier {
  template <class Subtotals, class Pacer, class Meanwhile>
  EPIFUSE_DEVICE static void run(Sums<Kernel>& sums, u32 steps, Ring<Kernel>& ring, Place<Kernel> place,
                                 const Subtotals& subtotals, Pacer& pacer, Meanwhile meanwhile) {
    constexpr int kParts = SwappedSums<Kernel>::kParts;
    SwappedSums<Kernel> swapped;
    if constexpr (kNeedsDefinedSums) clear(swapped.at);
    u32 previous = 0;
    u32 step = 0;
    // Says whether a step is left.
    const auto issue = [&](SparseStep<Kernel>& own) {
      ring.await_full();
      own.read_metadata(ring, place, subtotals.tile.first_k + step * Kernel::kStepK);
      wgmma_fence();
#pragma unroll
      for (int part = 0; part < kParts; ++part) own.template multiply<0>(swapped.at[part], ring, place, part, step > 0);
#pragma unroll
      for (int part = 0; part < kParts; ++part) own.template multiply<1>(swapped.at[part], ring, place, part, true);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) ring.release(previous, place.lane);
      pacer.after_step(step);
      previous = ring.stage;
      ring.advance();
      return ++step < steps;
    };

    take_turn(place);
    // The step in flight still needs its metadata, so two sets of registers take turns.
    SparseStep<Kernel> even;
    SparseStep<Kernel> odd;
#pragma unroll 1
    while (issue(even) && issue(odd)) {
    }
    pass_turn(place);
    meanwhile();
    wgmma_wait<0>();
#pragma unroll
    for (int part = 0; part < kParts; ++part) pin_registers(swapped.at[part]);
    ring.release(previous, place.lane);
    swapped.transpose(sums, place);
  }
};

/// Adds each step's sums in float32, as PromotingMultiplier does.
template <class Kernel>
struct PromotingSparseMultiplier {
  template <class Subtotals, class Pacer, class Meanwhile>
  EPIFUSE_DEVICE static void run(Sums<Kernel>& sums, u32 steps, Ring<Kernel>& ring, Place<Kernel> place,
                                 const Subtotals&, Pacer& pacer, Meanwhile meanwhile) {
    using Swapped = SwappedSums<Kernel>;
    Swapped swapped;
    clear(swapped.at);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
      SparseStep<Kernel> own;
      ring.await_full();
      own.read_metadata(ring, place, 0);
#pragma unroll
      for (int part = 0; part < Swapped::kParts; ++part) {
        float fresh[Swapped::kRows / 2];
        wgmma_fence();
        own.template multiply<0>(fresh, ring, place, part, false);
        own.template multiply<1>(fresh, ring, place, part, true);
        wgmma_commit();
        wgmma_wait<0>();
        pin_registers(fresh);
        if (part == Swapped::kParts - 1) ring.release(ring.stage, place.lane);
#pragma unroll
        for (int i = 0; i < Swapped::kRows / 2; ++i) swapped.at[part][i] += fresh[i];
        pin_registers(swapped.at[part]);
      }
      pacer.after_step(step);
    }
    meanwhile();
    swapped.transpose(sums, place);
  }
};

}  // namespace epifuse::device

#endif
