// The Hopper GEMM: persistent and warp-specialised.
//
// One thread feeds a ring of stages by TMA. The consumer warpgroups either share each tile, or take tiles in turn, so
// that one's epilogue runs beside the other's main loop. The two blocks of a cluster each load half of what they share.
#ifndef EPIFUSE_HOPPER_CUH
#define EPIFUSE_HOPPER_CUH

#include "split_k.cuh"
#include "staging.cuh"

namespace epifuse::device {

/// One party's position in the ring. A stage holds a step of A, and then of B.
template <class Kernel>
struct Ring {
  u32 stage = 0;
  u32 phase = 0;

  EPIFUSE_DEVICE static u32 full(u32 stage) { return shared_base() + Kernel::kRingBarriersAt + 16 * stage; }
  EPIFUSE_DEVICE static u32 empty(u32 stage) { return full(stage) + 8; }
  EPIFUSE_DEVICE u32 a() const { return shared_base() + stage * Kernel::kStageBytes; }
  EPIFUSE_DEVICE u32 b() const { return a() + Kernel::kABytes; }

  EPIFUSE_DEVICE void advance() {
    if (++stage == Kernel::kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
  EPIFUSE_DEVICE void skip(u32 steps) {
    phase ^= (stage + steps) / Kernel::kStages % 2;
    stage = (stage + steps) % Kernel::kStages;
  }

  /// Each warp that read the stage tells every block that writes to it.
  EPIFUSE_DEVICE static void release(u32 stage, int lane) {
    if constexpr (Kernel::kCluster == 1) {
      if (lane == 0) barrier_arrive(empty(stage));
    } else {
      if (lane < Kernel::kCluster) barrier_arrive_on(empty(stage), lane);
    }
  }
};

/// Loads an operand's share of each step of one tile. `Operand` gives kBoxes, kBoxMn and `box(p, tile, index)`.
/// The `kSharers` blocks that need the same boxes take them in turn.
template <class Operand, bool kKMajor, int kSharers>
struct OperandLoader {
  static constexpr int kBoxBytes = Operand::kBoxMn * kStepBytes;
  static constexpr int kBytes = Operand::kBoxes * kBoxBytes;
  static constexpr int kOwnBoxes = (Operand::kBoxes + kSharers - 1) / kSharers;

  MappedBox boxes[kOwnBoxes];
  int first;
  /// Where in K the boxes' tensor starts.
  int first_k = 0;

  template <class Params>
  EPIFUSE_DEVICE OperandLoader(const Params& p, const Tile& tile, int rank) : first(rank % kSharers) {
#pragma unroll
    for (int i = 0; i < kOwnBoxes; ++i) boxes[i] = Operand::box(p, tile, first + i * kSharers);
  }

  /// The operand goes on in `map`, whose rows are numbered alike.
  EPIFUSE_DEVICE void continue_in(const TensorMap& map, int k) {
    first_k = k;
#pragma unroll
    for (MappedBox& box : boxes) box.map = &map;
  }

  EPIFUSE_DEVICE void load(u32 destination, int k, u32 barrier) const {
    k -= first_k;
#pragma unroll
    for (int i = 0; i < kOwnBoxes; ++i) {
      const int index = first + i * kSharers;
      if (Operand::kBoxes % kSharers != 0 && index == Operand::kBoxes) break;
      const auto [map, mn, outer] = boxes[i];
      const BoxOrigin at = kKMajor ? BoxOrigin{k, mn, outer} : BoxOrigin{mn, k, outer};
      if constexpr (kSharers > 1) {
        tma_load_multicast(destination + index * kBoxBytes, *map, at, barrier, 0b11);
      } else {
        tma_load(destination + index * kBoxBytes, *map, at, barrier);
      }
    }
  }
};

template <class Kernel>
EPIFUSE_DEVICE void produce(const typename Kernel::Params& p) {
  const int rank = blockIdx.x % Kernel::kCluster;
  Ring<Kernel> ring;
  for (u32 item = blockIdx.x / Kernel::kCluster; item < p.items; item += gridDim.x / Kernel::kCluster) {
    const Tile tile = locate_tile<Kernel>(p, item, rank);
    OperandLoader<typename Kernel::Rows, Kernel::kAIsKMajor, Kernel::kClusterColumns> a(p, tile, rank);
    Kernel::with_segment(p, tile, [&]<class Segment>(Segment) {
      const OperandLoader<Segment, Kernel::kBIsKMajor, Kernel::kClusterRows> b(p, tile, rank);
      if (item < gridDim.x / Kernel::kCluster) wait_for_previous_kernel();
#pragma unroll 1
      for (u32 step = tile.first_step; step < tile.first_step + tile.steps; ++step, ring.advance()) {
        const int k = step * (kStepBytes / sizeof(typename Kernel::A));
        if constexpr (Kernel::kAHasTail) {
          if (k >= p.tail_start) a.continue_in(Kernel::Rows::tail(p), p.tail_start);
        }
        barrier_wait(ring.empty(ring.stage), ring.phase ^ 1);
        barrier_expect(ring.full(ring.stage), a.kBytes + b.kBytes);
        a.load(ring.a(), k, ring.full(ring.stage));
        b.load(ring.b(), k, ring.full(ring.stage));
      }
    });
  }
  // The other block still arrives on this one's barriers: outlive its last arrival.
  for (int i = 0; Kernel::kCluster > 1 && i < Kernel::kStages; ++i, ring.advance()) {
    barrier_wait(ring.empty(ring.stage), ring.phase ^ 1);
  }
}

/// A matrix in the 128-byte swizzle: 1024 bytes to the next 8 of the dim that is not contiguous, and if it is not
/// K-major, 8192 bytes to the next 64 of M or N.
EPIFUSE_DEVICE u64 matrix_descriptor(u32 address) {
  return (address & 0x3FFFF) >> 4 | u64{8192 >> 4} << 16 | u64{1024 >> 4} << 32 | u64{1} << 62;
}

/// Issues quarter `quarter` of a step, for atom `atom` of those at descriptor `a`.
template <class Kernel, class Sum, int kCount>
EPIFUSE_DEVICE void multiply_quarter(Sum (&sums)[kCount], u64 a, u64 b, int atom, int quarter, bool accumulate) {
  a += (atom * kAtomRows * kStepBytes + quarter * (Kernel::kAIsKMajor ? 32 : 2048)) >> 4;
  b += (quarter * (Kernel::kBIsKMajor ? 32 : 2048)) >> 4;
  wgmma<typename Kernel::A, typename Kernel::B, Kernel::kAIsKMajor, Kernel::kBIsKMajor>(sums, a, b, accumulate);
}

template <class Sum, int kCount>
EPIFUSE_DEVICE void pin_registers(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin_register(sums[i]);
}

/// One warpgroup's main loop.
template <class Kernel>
struct MainLoop {
  Ring<Kernel> ring;
  Place<Kernel> place;

  /// In ping-pong, named barrier 1 + t is warpgroup t's turn on the tensor cores.
  EPIFUSE_DEVICE void take_turn() const {
    if constexpr (Kernel::kPingPong) sync_named(1 + place.warpgroup(), 2 * kWarpgroupThreads);
  }
  EPIFUSE_DEVICE void pass_turn() const {
    if constexpr (Kernel::kPingPong) arrive_named(2 - place.warpgroup(), 2 * kWarpgroupThreads);
  }

  EPIFUSE_DEVICE u64 a() const {
    return matrix_descriptor(ring.a() + place.warpgroup_in_tile() * Kernel::kAtoms * kAtomRows * kStepBytes);
  }

  /// Calls `meanwhile` while the last step is still being multiplied.
  template <class Pacer, class Meanwhile>
  EPIFUSE_DEVICE void run(Sums<Kernel>& sums, u32 steps, Pacer& pacer, Meanwhile meanwhile) {
    u32 previous = 0;
    take_turn();
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      const u64 a = this->a();
      const u64 b = matrix_descriptor(ring.b());
      barrier_wait(ring.full(ring.stage), ring.phase);
      wgmma_fence();
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
        for (int atom = 0; atom < Kernel::kAtoms; ++atom) {
          multiply_quarter<Kernel>(sums[atom], a, b, atom, quarter, quarter > 0 || step > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) ring.release(previous, place.lane);
      pacer.after_step(step);
      previous = ring.stage;
      ring.advance();
    }
    pass_turn();
    meanwhile();
    wgmma_wait<0>();
#pragma unroll
    for (int atom = 0; atom < Kernel::kAtoms; ++atom) pin_registers(sums[atom]);
    ring.release(previous, place.lane);
  }

  /// The tensor cores keep too few bits of an fp8 sum, so each step's is added in float32. While one warpgroup adds,
  /// the other multiplies.
  template <class Pacer>
  EPIFUSE_DEVICE void run_promoted(Sums<Kernel>& sums, u32 steps, Pacer& pacer) {
    constexpr int kCount = Kernel::kWgmmaColumns / 2;
    constexpr int kPieces = Kernel::kTileColumns / Kernel::kWgmmaColumns;
#pragma unroll
    for (int i = 0; i < Kernel::kAtoms * kPieces * kCount; ++i)
      sums[i / (kPieces * kCount)][i % (kPieces * kCount)] = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
      const u64 a = this->a();
      barrier_wait(ring.full(ring.stage), ring.phase);
#pragma unroll
      for (int piece = 0; piece < Kernel::kAtoms * kPieces; ++piece) {
        const int atom = piece / kPieces;
        const u64 b = matrix_descriptor(ring.b() + piece % kPieces * Kernel::kWgmmaColumns * kStepBytes);
        float fresh[kCount];
        wgmma_fence();
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) multiply_quarter<Kernel>(fresh, a, b, atom, quarter, quarter > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin_registers(fresh);
        if (piece == Kernel::kAtoms * kPieces - 1) ring.release(ring.stage, place.lane);
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums[atom][piece % kPieces * kCount + i] += fresh[i];
        pin_registers(sums[atom]);
      }
      pacer.after_step(step);
    }
  }
};

template <class Kernel>
EPIFUSE_DEVICE void consume(const typename Kernel::Params& p, Place<Kernel> place) {
  MainLoop<Kernel> loop{.place = place};
  Slots<Kernel> slots{.place = place};
  const u32 workers = gridDim.x / Kernel::kCluster;
  u32 item = blockIdx.x / Kernel::kCluster;
  Tile next{};
  const auto move_on = [&](bool passes_one) {
    if (passes_one) {
      loop.ring.skip(share_of_k<Kernel>(p, item).steps);
      item += workers;
    }
    if (item < p.items) next = locate_tile<Kernel>(p, item, blockIdx.x % Kernel::kCluster);
  };
  move_on(Kernel::kPingPong && place.warpgroup() == 1);
  wait_for_previous_kernel();
  if (place.warpgroup() == 1) loop.pass_turn();
  while (item < p.items) {
    const Tile tile = next;
    item += workers;
    const auto multiply = [&]<class Feed>(Sums<Kernel>& sums, const Feed& feed, auto prepare) {
      // A split of a tile does not know yet whether it will run the epilogue.
      Pacer<Kernel, Feed> pacer(slots, feed, tile.exists && tile.split_tile < 0 ? tile.steps : 0);
      const auto meanwhile = [&] {
        prepare();
        move_on(Kernel::kPingPong);
      };
      if constexpr (Kernel::kPromotes) {
        loop.run_promoted(sums, tile.steps, pacer);
        meanwhile();
      } else {
        loop.run(sums, tile.steps, pacer, meanwhile);
      }
      if (!finishes_tile(p, tile, place, sums)) return false;
      pacer.finish();
      return true;
    };
    Kernel::with_segment(p, tile, [&]<class Segment>(Segment) { Segment::run(p, tile, place, slots, multiply); });
  }
  slots.drain();
}

template <class Kernel>
EPIFUSE_DEVICE void run_gemm(const typename Kernel::Params& p) {
  constexpr int kConsumerWarps = 4 * Kernel::kWarpgroups;
  // The shuffle tells the compiler that a warp never diverges on this.
  const Place<Kernel> place{.lane = static_cast<int>(threadIdx.x % 32),
                            .warp = shuffle(static_cast<int>(threadIdx.x / 32), 0)};
  if (place.warp == 0 && place.lane < Kernel::kStages) {
    barrier_init(Ring<Kernel>::full(place.lane), 1);
    barrier_init(Ring<Kernel>::empty(place.lane), (Kernel::kPingPong ? 4 : kConsumerWarps) * Kernel::kCluster);
  }
  if (place.warp < kConsumerWarps) Slots<Kernel>{.place = place}.init();
  fence_barrier_init();
  if constexpr (Kernel::kCluster > 1) {
    sync_cluster();
  } else {
    sync_block();
  }

  if (place.warp >= kConsumerWarps) {
    if constexpr (Kernel::kWarpgroups > 1) shrink_registers<Kernel::kProducerRegisters>();
    if (place.warp == kConsumerWarps && place.lane == 0) produce<Kernel>(p);
  } else {
    if constexpr (Kernel::kWarpgroups > 1) grow_registers<Kernel::kConsumerRegisters>();
    consume(p, place);
  }
}

}  // namespace epifuse::device

#endif
