// For groups of K: fills stages with an operand whose K is rows picked from a table, by cp.async from a whole
// warpgroup. The other operand still comes by TMA.
#ifndef EPIFUSE_GATHER_K_PRODUCER_CUH
#define EPIFUSE_GATHER_K_PRODUCER_CUH

#include "fragment.cuh"
#include "tma_producer.cuh"

namespace epifuse::device {

/// The table's rows for a warp's share of several steps, so that the warp seldom waits for indices.
struct StepSources {
  static constexpr int kSteps = 8;
  static constexpr int kWarpRows = 16;
  /// Stands for a row of zeros.
  static constexpr u32 kNone = ~0U;

  /// Each holds two steps, one in each half of the warp.
  u32 pairs[kSteps / 2];

  /// For the steps from `first_step` on.
  template <class Kernel>
  EPIFUSE_DEVICE void load(const typename Kernel::Params& p, const Tile& tile, u32 first_step) {
    const u32 lane = threadIdx.x % 32;
    const int row = threadIdx.x % kWarpgroupThreads / 32 * kWarpRows + lane % kWarpRows;
    // All loads go before the first check, which would wait for its own.
    decltype(+*p.indices) indices[kSteps / 2];
    bool exists[kSteps / 2];
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const u32 step = first_step + 2 * i + lane / kWarpRows;
      const auto [shift, k] = Kernel::Scheduler::step_origin(tile, step * Kernel::kStepK);
      exists[i] = step < tile.steps && shift + row >= 0;
      indices[i] = load_if(exists[i], p.indices + (tile.start + k + shift + row) * p.indices_stride);
    }
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      const u32 source = checked_index(indices[i], p.least_index, p.table_rows);
      pairs[i] = exists[i] ? source : kNone;
    }
  }

  /// For one of the warp's rows, in the oldest step that is left.
  EPIFUSE_DEVICE u32 at(u32 step, u32 row) const { return shuffle(pairs[0], step % 2 * kWarpRows + row); }

  EPIFUSE_DEVICE void finish(u32 step) {
#pragma unroll
    for (int i = 0; i + 1 < kSteps / 2; ++i) pairs[i] = step % 2 == 0 ? pairs[i] : pairs[i + 1];
  }
};

/// TmaProducer explains the members.
template <class Kernel>
struct GatherKProducer {
  static constexpr int kThreads = kWarpgroupThreads;
  static constexpr int kArrivals = kThreads + 1;
  static constexpr bool kNeedsProxyFence = true;

  template <class BeforeLoads>
  EPIFUSE_DEVICE static void fill(const typename Kernel::Params& p, const Tile& tile, Ring<Kernel>& ring,
                                  BeforeLoads before_loads) {
    before_loads();
    Kernel::with_segment(p, tile, [&]<class Segment>(Segment) {
      if constexpr (Kernel::Rows::kGathersB) {
        fill_steps<Segment, typename Kernel::Rows, Kernel::kClusterColumns>(p, tile, ring, Kernel::kABytes, 0);
      } else {
        fill_steps<typename Kernel::Rows, Segment, Kernel::kClusterRows>(p, tile, ring, 0, Kernel::kABytes);
      }
    });
  }

  /// The two operands lie at those offsets in a stage. A box of `Gathered` gives just its first column of the table.
  template <class Gathered, class Mapped, int kSharers>
  EPIFUSE_DEVICE static void fill_steps(const typename Kernel::Params& p, const Tile& tile, Ring<Kernel>& ring,
                                        u32 gathered_at, u32 mapped_at) {
    // In a round each thread copies 16 bytes of each box, and eight threads a box's row.
    constexpr int kRounds = StepSources::kWarpRows / 4;
    constexpr int kBoxBytes = Kernel::kStepK * kSwizzleBytes;
    static_assert(Kernel::kStepK == 4 * StepSources::kWarpRows && 2 * Gathered::kBoxMn == kSwizzleBytes);
    const u32 thread = threadIdx.x % kThreads;
    u32 bytes[Gathered::kBoxes];
#pragma unroll
    for (int box = 0; box < Gathered::kBoxes; ++box)
      bytes[box] = 2 * Gathered::box(p, tile, 0, box).first + thread % 8 * 16;
    const OperandLoader<Mapped, kSwizzleBytes, false, kSharers> mapped(p, tile, 0, blockIdx.x % Kernel::kCluster);

    StepSources sources;
#pragma unroll 1
    for (u32 step = 0; step < tile.steps; ++step, ring.advance()) {
      if (step % StepSources::kSteps == 0) sources.load<Kernel>(p, tile, step);
      ring.await_empty();
      if (thread == 0) {
        barrier_expect(ring.full(ring.stage), mapped.bytes);
        mapped.load(ring.a() + mapped_at, Kernel::Scheduler::step_origin(tile, step * Kernel::kStepK),
                    ring.full(ring.stage));
      }
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const u32 row = round * 4 + thread % 32 / 8;
        const u32 source = sources.at(step, row);
        const bool exists = source != StepSources::kNone;
        const char* const from = p.table + u64{exists ? source : 0} * p.table_pitch;
        const u32 destination = ring.a() + gathered_at + (thread / 32 * StepSources::kWarpRows + row) * kSwizzleBytes +
                                (thread % 8 ^ row % 8) * 16;
#pragma unroll
        for (int box = 0; box < Gathered::kBoxes; ++box) {
          copy_async(destination + box * kBoxBytes, from + bytes[box],
                     exists && bytes[box] < p.table_row_bytes ? 16 : 0);
        }
      }
      copy_async_arrive(ring.full(ring.stage));
      sources.finish(step);
    }
  }
};

}  // namespace epifuse::device

#endif
