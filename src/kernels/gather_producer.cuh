// Fills stages with rows of A that it picks from a table, by cp.async from a whole warpgroup. B still comes by TMA.
#ifndef EPIFUSE_GATHER_PRODUCER_CUH
#define EPIFUSE_GATHER_PRODUCER_CUH

#include "fragment.cuh"
#include "tma_producer.cuh"

namespace epifuse::device {

/// The rows of the table that `p.indices` name for every `kRoundRows`th of `rows` rows from `first` on.
template <int kRoundRows, class Params, int kRounds>
EPIFUSE_DEVICE void find_sources(const Params& p, u32 first, int rows, u32 (&sources)[kRounds]) {
  // All loads go before the first check, which would wait for its own.
  decltype(+*p.indices) indices[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    indices[round] = load_if(round * kRoundRows < rows, p.indices + (first + round * kRoundRows) * p.indices_stride);
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    sources[round] = checked_index(indices[round], p.least_index, p.table_rows);
}

/// For ragged rows with one stretch. TmaProducer explains the members.
template <class Kernel>
struct GatherProducer {
  static constexpr int kThreads = kWarpgroupThreads;
  static constexpr int kArrivals = kThreads + 1;
  static constexpr bool kNeedsProxyFence = true;

  template <class BeforeLoads>
  EPIFUSE_DEVICE static void fill(const typename Kernel::Params& p, const Tile& tile, Ring<Kernel>& ring,
                                  BeforeLoads before_loads) {
    // In a round each thread copies 16 bytes, and eight threads a row's step.
    constexpr int kRoundRows = kThreads / 8;
    constexpr int kRounds = Kernel::kABytes / kSwizzleBytes / kRoundRows;
    const u32 thread = threadIdx.x % kThreads;
    const u32 row = thread / 8;
    const u32 destination = row * kSwizzleBytes + (thread % 8 ^ row % 8) * 16;
    const int rows_left = tile.end - tile.start - row;

    before_loads();
    u32 sources[kRounds];
    find_sources<kRoundRows>(p, tile.start + row, rows_left, sources);
    const int rows_to_read = tile.group == p.groups ? 0 : rows_left;
    Kernel::with_segment(p, tile, [&]<class Segment>(Segment) {
      const OperandLoader<Segment, kSwizzleBytes, Kernel::kBIsKMajor, 1> b(p, tile, 0, 0);
#pragma unroll 1
      for (u32 step = 0; step < tile.steps; ++step, ring.advance()) {
        ring.await_empty();
        if (thread == 0) {
          barrier_expect(ring.full(ring.stage), b.bytes);
          b.load(ring.b(), {static_cast<int>(step * Kernel::kStepK), 0}, ring.full(ring.stage));
        }
        const u32 byte = step * kSwizzleBytes + thread % 8 * 16;
        const int rows = byte < p.table_row_bytes ? rows_to_read : 0;
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          copy_async(ring.a() + destination + round * kRoundRows * kSwizzleBytes,
                     p.table + byte + u64{sources[round]} * p.table_pitch, round * kRoundRows < rows ? 16 : 0);
        }
        copy_async_arrive(ring.full(ring.stage));
      }
    });
  }
};

}  // namespace epifuse::device

#endif
