// How the portable GEMM fills its ring of stages: every thread copies its share with cp.async.
//
// A stage is made of rows of 128 bytes, whose eight chunks are swizzled by the row's number so that eight rows' worth
// of one chunk lie in different banks. A row is one m or n of a K-major operand. Otherwise it is one k of 64 of
// those, and each 64 have a panel of their own.
#ifndef EPIFUSE_PORTABLE_COPY_CUH
#define EPIFUSE_PORTABLE_COPY_CUH

#include "stretches.cuh"

namespace epifuse::device {

constexpr int kChunkBytes = 16;
constexpr int kRowChunks = kSwizzleBytes / kChunkBytes;
constexpr int kPanelMn = 64;

EPIFUSE_DEVICE u32 chunk_offset(u32 row, u32 chunk) { return row * kSwizzleBytes + (chunk ^ row % 8) * kChunkBytes; }

/// Copies one operand's share of each step of a tile. Whatever lies past its edges becomes zeros.
template <class Kernel, class Operand, bool kKMajor>
struct OperandCopier {
  static constexpr int kElementBytes = sizeof(typename Kernel::A);
  static constexpr int kChunkElements = kChunkBytes / kElementBytes;
  static constexpr int kPanels = kKMajor ? 1 : Operand::kBoxMn / kPanelMn;
  static constexpr int kPanelRows = Operand::kBoxMn / kPanels;
  /// In a round, each thread copies one chunk.
  static constexpr int kRoundRows = Kernel::kWarpgroups * kWarpgroupThreads / kRowChunks;
  static constexpr int kPanelRounds = (kPanelRows + kRoundRows - 1) / kRoundRows;
  static constexpr int kRounds = Operand::kBoxes * kPanels * kPanelRounds;
  static_assert(kKMajor || (kElementBytes == 2 && Operand::kBoxMn % kPanelMn == 0));

  /// `first` is this thread's first chunk of the next step.
  PlainBox boxes[Operand::kBoxes];
  int row = threadIdx.x / kRowChunks;
  int chunk = threadIdx.x % kRowChunks;

  EPIFUSE_DEVICE OperandCopier(const typename Kernel::Params& p, const Tile& tile, int stretch, u32 first_k) {
#pragma unroll
    for (int i = 0; i < Operand::kBoxes; ++i) {
      boxes[i] = Operand::box(p, tile, stretch, i);
      boxes[i].first += row * boxes[i].stride + chunk * kChunkBytes;
      boxes[i].count = smaller(boxes[i].count, Operand::kBoxMn);
    }
    advance(first_k / Kernel::kStepK);
  }

  EPIFUSE_DEVICE void advance(i64 steps) {
#pragma unroll
    for (PlainBox& box : boxes) box.first += steps * (kKMajor ? kSwizzleBytes : kPanelRows * box.stride);
  }

  /// Issues every `shares`th round, from round `share` on. `k_left` counts from the start of this step.
  EPIFUSE_DEVICE void copy(u32 destination, int k_left, int share, int shares) const {
#pragma unroll
    for (int round = share; round < kRounds; round += shares) {
      const int panel = round / kPanelRounds;
      const PlainBox& box = boxes[panel / kPanels];
      const int rows_down = round % kPanelRounds * kRoundRows;
      const int mn_across = panel % kPanels * kPanelMn;
      const int rows_left = kKMajor ? static_cast<int>(box.count) : k_left;
      const int elements_left = (kKMajor ? k_left : static_cast<int>(box.count) - mn_across) - chunk * kChunkElements;
      const int bytes = smaller(elements_left < 0 ? 0 : elements_left, kChunkElements) * kElementBytes;
      if (kPanelRows % kRoundRows != 0 && row + rows_down >= kPanelRows) continue;
      copy_async(destination + chunk_offset(row, chunk) + (panel * kPanelRows + rows_down) * kSwizzleBytes,
                 box.first + rows_down * box.stride + mn_across * kElementBytes,
                 row + rows_down < rows_left ? bytes : 0);
    }
  }
};

/// The way of one stretch of a tile through the ring. Steps past the last are filled with zeros, which keeps branches
/// out of the loop.
template <class Kernel, class Segment>
struct CopyRing {
  static_assert(Kernel::kStepK * sizeof(typename Kernel::A) == kSwizzleBytes);
  /// A step's copies are spread over the step, unless the ring is so short that they are needed at its end.
  static constexpr int kShares = Kernel::kStages > 2 ? 4 : 1;

  OperandCopier<Kernel, typename Kernel::Rows, Kernel::kAIsKMajor> a;
  OperandCopier<Kernel, Segment, Kernel::kBIsKMajor> b;
  int k_left;
  /// Offsets of stages.
  u32 filling = 0;
  u32 reading = 0;

  EPIFUSE_DEVICE static u32 after(u32 stage) {
    return stage == (Kernel::kStages - 1) * Kernel::kStageBytes ? 0 : stage + Kernel::kStageBytes;
  }

  /// Returns once the first step is there, with share 0 of the last stage issued.
  EPIFUSE_DEVICE CopyRing(const typename Kernel::Params& p, const Tile& tile, int stretch, Steps steps)
      : a(p, tile, stretch, steps.first_k),
        b(p, tile, stretch, steps.first_k),
        k_left(smaller(Kernel::Stretches::k(p, tile, stretch) - steps.first_k, steps.count * Kernel::kStepK)) {
#pragma unroll 1
    for (int stage = 1; stage < Kernel::kStages; ++stage) {
#pragma unroll
      for (int share = 0; share < kShares; ++share) fill(share);
    }
    fill(0);
    copy_async_wait<Kernel::kStages - (kShares == 1 ? 1 : 2)>();
    sync_block();
  }

  /// Issues share 0, 1, 2 or 3 of the stage being filled.
  EPIFUSE_DEVICE void fill(int share) {
    if (share >= kShares) return;
    a.copy(shared_base() + filling, k_left, share, kShares);
    b.copy(shared_base() + filling + Kernel::kABytes, k_left, share, kShares);
    if (share < kShares - 1) return;
    copy_async_commit();
    a.advance(1);
    b.advance(1);
    k_left -= Kernel::kStepK;
    filling = after(filling);
  }

  /// Moves on to the next step, and so frees a stage to fill. The last one's four shares must have been issued.
  EPIFUSE_DEVICE void await_next() {
    copy_async_wait<Kernel::kStages - 2>();
    sync_block();
    reading = after(reading);
  }

  EPIFUSE_DEVICE u32 a_stage() const { return shared_base() + reading; }
  EPIFUSE_DEVICE u32 b_stage() const { return a_stage() + Kernel::kABytes; }

  /// Frees the ring's memory for other uses.
  EPIFUSE_DEVICE static void drain() {
    copy_async_commit();
    copy_async_wait<0>();
    sync_block();
  }
};

}  // namespace epifuse::device

#endif
