// How full-size inputs and outputs pass through shared memory.
//
// An epilogue walks its tile in chunks of 16 rows. Each warp has a ring of slots of its own, one chunk to a slot, so
// nothing here synchronises more than a warp. A slot holds a box for each tensor; an output may overwrite an input's.
#ifndef EPIFUSE_STAGING_CUH
#define EPIFUSE_STAGING_CUH

#include "convert.cuh"
#include "fragment.cuh"

namespace epifuse::device {

/// Where a chunk's inputs go: to a slot, or if there is none free yet, just to L2.
struct Delivery {
  bool to_slot;
  u32 slot;
  u32 barrier;
};

template <class T>
struct Destination {
  bool exists;
  T* address;
};
template <class T>
Destination(bool, T*) -> Destination<T>;

/// 16 rows and `kColumns` columns of cells, at `kOffset` in a slot. A cell has `kLanes` neighbouring elements.
/// Its outer dim is the rows, or if `kTransposed` the columns. The inner one is swizzled as by TMA, and cut into panels
/// at 128 bytes.
template <class Kernel, class T, int kColumns, int kLanes, bool kTransposed, int kOffset>
struct Box {
  static constexpr int kOuter = kTransposed ? kColumns : 16;
  static constexpr int kInner = kTransposed ? 16 : kColumns * kLanes;
  static constexpr int kInnerBytes = kInner * sizeof(T);
  static constexpr int kPanelWidth = kInnerBytes < 128 ? kInnerBytes : 128;
  static constexpr int kPanels = kInnerBytes / kPanelWidth;
  static constexpr bool kIsMatrix = sizeof(T) == 2 && kLanes == 1;

  EPIFUSE_DEVICE static u32 panel_address(u32 slot, int panel) { return slot + kOffset + panel * kOuter * kPanelWidth; }
  EPIFUSE_DEVICE static u32 offset(u32 outer, u32 element) {
    const u32 byte = element * sizeof(T);
    const u32 swizzle = outer * kPanelWidth / 128 % (kPanelWidth / 16) * 16;
    return (byte / kPanelWidth * kOuter + outer) * kPanelWidth + (byte % kPanelWidth ^ swizzle);
  }
  EPIFUSE_DEVICE static u32 cell_offset(int row, int column) {
    return kTransposed ? offset(column, row) : offset(row, column * kLanes);
  }
  /// The address of a sum of two positions that share no bit. The swizzle is linear over exclusive or, and all but its
  /// own bits of a constant fold into the instruction, so a thread needs just one register for all of a box.
  EPIFUSE_DEVICE static u32 address(u32 slot, u32 lane_offset, u32 constant_offset) {
    constexpr u32 kSwizzled = kPanelWidth - 16;
    return (slot + lane_offset ^ (constant_offset & kSwizzled)) + (constant_offset & ~kSwizzled) + kOffset;
  }
  /// What this lane hands to load_matrices and store_matrices for the fragment at `column`.
  EPIFUSE_DEVICE static u32 matrix_address(u32 slot, int lane, int column) {
    const u32 own =
        kTransposed ? cell_offset(lane & 8, lane / 16 * 8 + lane % 8) : cell_offset(lane % 16, lane / 16 * 8);
    return address(slot, own, cell_offset(0, column));
  }
  EPIFUSE_DEVICE static u32 own_address(u32 slot, int lane, int column, int i) {
    return address(slot, cell_offset(fragment_row(lane, 0), fragment_column(lane, 0)),
                   cell_offset(fragment_row(0, own_row(i)), column + fragment_column(0, own_column(i))));
  }

  /// The elements of two neighbouring cells.
  using Pair = Packed<T, 2 * kLanes>;

  template <class Value>
  EPIFUSE_DEVICE static void read(u32 slot, int lane, int column, Fragment<Value> (&values)[kLanes]) {
    [[maybe_unused]] u32 matrices[4];
    if constexpr (kIsMatrix) load_matrices<kTransposed>(matrices, matrix_address(slot, lane, column));
#pragma unroll
    for (int i = 0; i < kFragmentCells; i += 2) {
      Pair pair;
      if constexpr (kIsMatrix) {
        pair = bit_cast<Pair>(matrices[i / 2]);
      } else if constexpr (kTransposed) {
        pair = {{load_shared<T>(own_address(slot, lane, column, i)),
                 load_shared<T>(own_address(slot, lane, column, i + 1))}};
      } else {
        pair = load_shared<Pair>(own_address(slot, lane, column, i));
      }
#pragma unroll
      for (int e = 0; e < 2 * kLanes; e += 2) {
        const auto wide = widen_pair(Packed<T, 2>{{pair.at[e], pair.at[e + 1]}});
        values[e % kLanes].at[i + e / kLanes] = wide.at[0];
        values[(e + 1) % kLanes].at[i + (e + 1) / kLanes] = wide.at[1];
      }
    }
  }

  template <class Value>
  EPIFUSE_DEVICE static void write(u32 slot, int lane, int column, const Fragment<Value> (&values)[kLanes]) {
    constexpr bool kAsMatrices = kIsMatrix && Kernel::kHasTma;
    [[maybe_unused]] u32 matrices[4];
#pragma unroll
    for (int i = 0; i < kFragmentCells; i += 2) {
      Packed<Packed<T, 2>, kLanes> pair;
#pragma unroll
      for (int e = 0; e < 2 * kLanes; e += 2) {
        pair.at[e / 2] =
            convert_pair<T>(values[e % kLanes].at[i + e / kLanes], values[(e + 1) % kLanes].at[i + (e + 1) / kLanes]);
      }
      if constexpr (kAsMatrices) {
        matrices[i / 2] = bit_cast<u32>(pair.at[0]);
      } else if constexpr (kTransposed) {
        store_shared(own_address(slot, lane, column, i), pair.at[0].at[0]);
        store_shared(own_address(slot, lane, column, i + 1), pair.at[0].at[1]);
      } else {
        store_shared(own_address(slot, lane, column, i), pair);
      }
    }
    if constexpr (kAsMatrices) store_matrices<kTransposed>(matrix_address(slot, lane, column), matrices);
  }

  /// For elements that no other tile reads.
  EPIFUSE_DEVICE static void fetch(Delivery delivery, const TensorMap& map, BoxOrigin at, bool streams) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel, at.x += kPanelWidth / sizeof(T)) {
      if (delivery.to_slot) {
        warp_load(panel_address(delivery.slot, panel), map, at, delivery.barrier, cache_policy(streams));
      } else {
        warp_prefetch(map, at);
      }
    }
  }

  /// Other tiles keep these in L2.
  EPIFUSE_DEVICE static void fetch_broadcast(Delivery delivery, const TensorMap& map, BoxOrigin at) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel, at.x += kPanelWidth / sizeof(T)) {
      if (delivery.to_slot) warp_load(panel_address(delivery.slot, panel), map, at, delivery.barrier);
    }
  }

  EPIFUSE_DEVICE static void send(u32 slot, const TensorMap& map, BoxOrigin at, bool streams) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel, at.x += kPanelWidth / sizeof(T)) {
      warp_store(map, at, panel_address(slot, panel), cache_policy(streams));
    }
  }

  /// Stores the box by coalesced writes of `kWidth` elements. `locate(row, column)` is a cell's Destination, whose
  /// address is a sum of a part for the row and a part for the column. So each is worked out just once.
  template <int kWidth, class Locate>
  EPIFUSE_DEVICE static void copy_out(u32 slot, int lane, Locate locate) {
    constexpr int kInnerLanes = kInner / kWidth < 32 ? kInner / kWidth : 32;
    constexpr int kRounds = kInner / kWidth / kInnerLanes;
    const auto place = [&](int outer, int element) {
      return kTransposed ? locate(element, outer) : locate(outer, element / kLanes);
    };
    T* const corner = place(0, 0).address;
    Destination<T> in_first_outer[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int element = (round * kInnerLanes + lane % kInnerLanes) * kWidth;
      in_first_outer[round] = place(0, element);
      in_first_outer[round].address += element % kLanes;
    }
    const u32 own = offset(lane / kInnerLanes % kOuter, lane % kInnerLanes * kWidth);
#pragma unroll
    for (int block = 0; block < kOuter; block += 32) {
      // Each lane finds where one outer index starts, and tells the others.
      const Destination<T> own_outer = place(block + lane % kOuter, 0);
      const i64 own_distance = (own_outer.address - corner) * i64{sizeof(T)};
      const u32 existing = vote(own_outer.exists && block + lane < kOuter) >> lane / kInnerLanes;
#pragma unroll
      for (int first = 0; first < 32 && first < kOuter; first += 32 / kInnerLanes) {
        const i64 distance = shuffle(own_distance, first + lane / kInnerLanes);
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          using Elements = Packed<T, kWidth>;
          const auto elements =
              load_shared<Elements>(address(slot, own, offset(block + first, round * kInnerLanes * kWidth)));
          if ((existing >> first & 1) != 0 && in_first_outer[round].exists) {
            *reinterpret_cast<Elements*>(reinterpret_cast<char*>(in_first_outer[round].address) + distance) = elements;
          }
        }
      }
    }
  }
};

/// The inputs of one tile's `kChunks` chunks: `fetch(chunk, delivery)` asks for one chunk's `kBytes`.
template <int kChunkCount, int kByteCount, class Fetch>
struct Feed {
  static constexpr int kChunks = kChunkCount;
  static constexpr int kBytes = kByteCount;
  Fetch fetch;
};

template <int kChunks, int kBytes, class Fetch>
EPIFUSE_DEVICE Feed<kChunks, kBytes, Fetch> make_feed(Fetch fetch) {
  return {fetch};
}

struct NoFeed {
  static constexpr int kChunks = 0;
};

/// A warp's ring. It closes one commit group of stores for each chunk.
template <class Kernel>
struct Slots {
  static constexpr int kCount = Kernel::kSlots;

  Place<Kernel> place;
  u32 current = 0;
  u32 phases = 0;

  EPIFUSE_DEVICE u32 address(u32 slot) const {
    return shared_base() + Kernel::kSlotsAt + (place.warp * kCount + slot) * Kernel::kSlotBytes;
  }
  EPIFUSE_DEVICE u32 barrier(u32 slot) const {
    return shared_base() + Kernel::kSlotBarriersAt + (place.warp * kCount + slot) * 8;
  }
  EPIFUSE_DEVICE u32 ahead(u32 count) const {
    return current + count < kCount ? current + count : current + count - kCount;
  }

  EPIFUSE_DEVICE void init() const {
    if (place.lane < kCount) barrier_init(barrier(place.lane), 1);
  }

  template <class Feed>
  EPIFUSE_DEVICE void fill(const Feed& feed, int chunk, u32 slot) const {
    warp_expect(barrier(slot), Feed::kBytes);
    feed.fetch(chunk, Delivery{true, address(slot), barrier(slot)});
  }

  /// Asks for a chunk before the epilogue starts: for a slot while there is one, and then just for L2.
  template <class Feed>
  EPIFUSE_DEVICE void request(const Feed& feed, int chunk) const {
    if constexpr (Feed::kChunks > 0) {
      if (chunk < kCount) {
        tma_store_wait<0>();
        fill(feed, chunk, ahead(chunk));
      } else {
        feed.fetch(chunk, Delivery{});
      }
    }
  }

  /// Hands the slot before the current one to the chunk that follows `finished` in it. If outputs took the inputs'
  /// place, it waits for them to leave, and so is best called a little after that chunk.
  template <bool kAwaitsStore, class Feed>
  EPIFUSE_DEVICE void refill(const Feed& feed, int finished) const {
    if (finished < 0 || finished + kCount >= Feed::kChunks) return;
    if constexpr (kAwaitsStore) tma_store_wait<0>();
    fill(feed, finished + kCount, ahead(kCount - 1));
  }

  /// Until the current slot's inputs are there.
  EPIFUSE_DEVICE void await_filled() {
    barrier_wait(barrier(current), phases >> current & 1);
    phases ^= 1 << current;
  }

  /// Until the current slot's last outputs have left.
  EPIFUSE_DEVICE void await_free() const {
    if constexpr (Kernel::kSlotsUseTma) tma_store_wait<kCount - 1>();
    sync_warp();
  }

  /// Ends a chunk, and calls `send` once TMA can see what the warp wrote.
  template <class Send>
  EPIFUSE_DEVICE void finish(Send send) {
    if constexpr (Kernel::kSlotsUseTma) fence_async_shared();
    sync_warp();
    if constexpr (Kernel::kSlotsUseTma) {
      send();
      tma_store_commit();
    }
    current = ahead(1);
  }

  /// Shared memory must outlive the stores that read it.
  EPIFUSE_DEVICE void drain() const { tma_store_wait<0>(); }
};

/// Spreads a tile's requests over the end of its main loop. In one burst they hold up the loads of A and B, and any
/// earlier they may leave L2 again.
template <class Kernel, class Feed>
struct Pacer {
  static constexpr u32 kLeadSteps = 6;
  static constexpr u32 kLongestInterval = 4;
  /// A main loop with fewer steps than this for each chunk has no bandwidth to spare for bringing them into L2.
  static constexpr u32 kStepsToPrefetch = 2;

  const Slots<Kernel>& slots;
  const Feed& feed;
  int chunk = 0;
  int chunks;
  u32 interval = 1;
  u32 cue;

  /// With `steps` of 0, all waits for `finish`.
  EPIFUSE_DEVICE Pacer(const Slots<Kernel>& slots, const Feed& feed, u32 steps) : slots(slots), feed(feed) {
    const u32 room = steps - smaller(steps, kLeadSteps);
    chunks = room >= kStepsToPrefetch * Feed::kChunks ? Feed::kChunks : smaller(Feed::kChunks, Kernel::kSlots);
    if constexpr (Feed::kChunks > 0) interval = smaller(room / (Feed::kChunks + 1) + 1, kLongestInterval);
    cue = steps == 0 ? ~0U : room - smaller(room, (chunks - 1) * interval);
  }

  EPIFUSE_DEVICE void after_step(u32 step) {
    if (Feed::kChunks == 0 || step != cue) return;
    slots.request(feed, chunk);
    if (++chunk < chunks) cue += interval;
  }

  EPIFUSE_DEVICE void finish() {
#pragma unroll 1
    for (; chunk < smaller(Feed::kChunks, Kernel::kSlots); ++chunk) slots.request(feed, chunk);
  }
};

}  // namespace epifuse::device

#endif
