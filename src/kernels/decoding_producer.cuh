// Fills stages with rows of A and the codes of B, by TMA. A step is longer than a swizzled row, so A takes several
// boxes.
#ifndef EPIFUSE_DECODING_PRODUCER_CUH
#define EPIFUSE_DECODING_PRODUCER_CUH

#include "tma_producer.cuh"

namespace epifuse::device {

/// The K of one box of A.
constexpr int kBoxK = kSwizzleBytes / 2;

/// For one stretch. TmaProducer explains the members.
template <class Kernel>
struct DecodingProducer {
  static constexpr int kThreads = 1;
  static constexpr int kArrivals = 1;
  static constexpr bool kNeedsProxyFence = false;

  template <class BeforeLoads>
  EPIFUSE_DEVICE static void fill(const typename Kernel::Params& p, const Tile& tile, Ring<Kernel>& ring,
                                  BeforeLoads before_loads) {
    constexpr int kBoxes = Kernel::kStepK / kBoxK;
    constexpr int kPacking = Kernel::Decoder::kPacking;
    constexpr int kCodeBytes = Kernel::kStepK / kPacking * sizeof(typename Kernel::B);
    const int rank = blockIdx.x % Kernel::kCluster;
    const OperandLoader<typename Kernel::Rows, kSwizzleBytes, true, Kernel::kClusterColumns> a(p, tile, 0, rank);
    Kernel::with_segment(p, tile, [&]<class Segment>(Segment) {
      const OperandLoader<Segment, kCodeBytes, Kernel::kBIsKMajor, Kernel::kClusterRows> b(p, tile, 0, rank);
      before_loads();
#pragma unroll 1
      for (u32 step = 0; step < tile.steps; ++step, ring.advance()) {
        const int k = tile.first_k + step * Kernel::kStepK;
        ring.await_empty();
        barrier_expect(ring.full(ring.stage), kBoxes * a.bytes + b.bytes);
        load_b(p, b, {k / kPacking, 0}, ring);
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          a.load(ring.a() + box * Kernel::kLoadedRows * kSwizzleBytes, {k + box * kBoxK, 0}, ring.full(ring.stage));
        }
      }
    });
  }
};

}  // namespace epifuse::device

#endif
