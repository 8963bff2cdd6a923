// Decodes narrow weights into registers, and multiplies them there as wgmma's A.
//
// emit/decoder_printer.cpp prints the kernel's `Decoder`. Its parameters are the values, such as a scale, that serve a
// group: `kGroupK` of one feature's K.
#ifndef EPIFUSE_DECODING_MULTIPLIER_CUH
#define EPIFUSE_DECODING_MULTIPLIER_CUH

#include "codes.cuh"
#include "decoding_producer.cuh"
#include "split_k.cuh"
#include "swapped_sums.cuh"

namespace epifuse::device {

/// A column of B: which block's, in which of its matrices, and which column there.
struct Feature {
  u32 block;
  u32 matrix;
  u32 column;
};

/// The parameters of one feature's groups in a span of whole steps. Their rows need not suit TMA, so they come by plain
/// reads, a span early. The four lanes that share a feature take its groups in turn.
template <class Kernel>
struct SpanParameters {
  using Decoder = typename Kernel::Decoder;
  using Parameters = typename Decoder::Parameters;
  static constexpr int kGroupsInAStep = Kernel::kStepK / Decoder::kGroupK;
  static constexpr int kSteps = kGroupsInAStep < 4 ? 4 / kGroupsInAStep : 1;
  static constexpr int kRounds = kSteps * kGroupsInAStep / 4;

  typename Decoder::Fetched fetched[kRounds];
  Parameters prepared[kRounds];

  EPIFUSE_DEVICE static u32 own_k(const typename Kernel::Params& p, u32 first_k, int round, int lane) {
    return smaller(first_k + (round * 4 + lane % 4) * Decoder::kGroupK, p.k - 1);
  }

  EPIFUSE_DEVICE void fetch(const typename Kernel::Params& p, Feature feature, u32 first_k, int lane) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) fetched[i] = Decoder::fetch(p, feature, own_k(p, first_k, i, lane));
  }

  EPIFUSE_DEVICE void prepare(const typename Kernel::Params& p, Feature feature, u32 first_k, int lane) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      prepared[i] = Decoder::prepare(p, feature, own_k(p, first_k, i, lane), fetched[i]);
  }

  /// For a group of the tile's step `step`. The whole warp calls this.
  EPIFUSE_DEVICE Parameters of_group(u32 step, int group, int lane) const {
    if constexpr (!Decoder::kFollowsK) return prepared[0];
    struct Words {
      u32 at[sizeof(Parameters) / 4];
    };
    Words words = bit_cast<Words>(prepared[group / 4]);
#pragma unroll
    for (u32& word : words.at) word = shuffle(word, (lane & ~3) + step % kSteps * kGroupsInAStep + group % 4);
    return bit_cast<Parameters>(words);
  }
};

/// One thread's work on one tile. In each of its warpgroup's parts it has two features, 8 apart.
template <class Kernel, class Segment>
struct TileDecoder {
  using Decoder = typename Kernel::Decoder;
  using Swapped = SwappedSums<Kernel>;
  using Reader = CodeReader<Kernel, Segment::kBoxMn>;
  static constexpr int kFeatures = 2 * Swapped::kParts;
  static constexpr int kSpanSteps = SpanParameters<Kernel>::kSteps;
  /// With so few rows the loop is bound by its instructions, and mma.sync takes fewer than wgmma.
  static constexpr bool kIsSynchronous = Swapped::kRows <= 16;
  /// A warp saves a multiplication for each pair if it decodes codes at 1/64, and scales by 64 times as much. It does
  /// so in each span for which that is exact. The warps of a wgmma could not choose on their own.
  static constexpr bool kMayShorten = kIsSynchronous && Decoder::kHasShortcut;

  const typename Kernel::Params& p;
  Place<Kernel> place;
  int first_column;
  Reader reader;
  Feature features[kFeatures];
  typename Decoder::Table tables[Swapped::kParts];
  SpanParameters<Kernel> parameters[kFeatures];
  bool is_short = false;

  /// From the thread's first feature to its feature `i`, in the tile's columns.
  EPIFUSE_DEVICE static constexpr int distance(int i) { return i / 2 * Swapped::kTeam * kAtomRows + i % 2 * 8; }

  EPIFUSE_DEVICE TileDecoder(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place)
      : p(p),
        place(place),
        first_column(Swapped::first_column(place, 0) + place.warp % 4 * 16),
        reader(first_column, place.lane) {
#pragma unroll
    for (int i = 0; i < kFeatures; ++i)
      features[i] = Segment::locate_feature(p, tile, first_column + distance(i) + place.lane / 4);
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) parameters[i].fetch(p, features[i], tile.first_k, place.lane);
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) {
      if (i % 2 == 0) tables[i / 2] = Decoder::tabulate(p, features[i], place.lane % 16);
      if constexpr (!Decoder::kFollowsK) parameters[i].prepare(p, features[i], 0, place.lane);
    }
    if constexpr (!Decoder::kFollowsK) try_to_shorten();
  }

  EPIFUSE_DEVICE void begin_step(u32 step, u32 first_k) {
    if (!Decoder::kFollowsK || step % kSpanSteps != 0) return;
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) {
      parameters[i].prepare(p, features[i], first_k, place.lane);
      parameters[i].fetch(p, features[i], first_k + kSpanSteps * Kernel::kStepK, place.lane);
    }
    try_to_shorten();
  }

  /// Adds the product of the ring's current stage. A run is decoded while the one before multiplies, and the last is
  /// left in flight. Calls `after_first_run` once the steps before are done.
  /// In a tail, the weights past the end of K are made zero: A's zeros would not cancel a NaN.
  template <bool kIsTail, bool kIsShort, class After>
  EPIFUSE_DEVICE void multiply_step(Swapped& sums, const Ring<Kernel>& ring, u32 step, u32 first_k,
                                    After after_first_run) const {
    typename Reader::Run runs[kFeatures];
    typename Decoder::Parameters current[kFeatures];
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) runs[i] = reader.read(ring.b(), distance(i), 0);
#pragma unroll
    for (int k = 0; k < Kernel::kStepK; k += kRunK) {
      u32 weights[Swapped::kParts][2][4];
#pragma unroll
      for (int i = 0; i < kFeatures; ++i) {
        const typename Reader::Run run = runs[i];
        if (k + kRunK < Kernel::kStepK) runs[i] = reader.read(ring.b(), distance(i), k + kRunK);
#pragma unroll
        for (int eight = 0; eight < 4; ++eight) {
          const int at = k + 8 * eight;
          if (at % Decoder::kGroupK == 0) current[i] = parameters[i].of_group(step, at / Decoder::kGroupK, place.lane);
          const bool exists = !kIsTail || first_k + at / 16 * 16 < p.k;
          const u32 pair = decode<kIsShort>(i, current[i], exists ? first_k + at : 0, read_pair(i, run, eight));
          weights[i / 2][eight / 2][eight % 2 * 2 + i % 2] = exists ? pair : 0;
        }
      }
      multiply_run(sums, weights, ring, k);
      if (k == 0) after_first_run();
    }
  }

 private:
  /// The codes of a pair, or from a PairTable its values. Shuffles and byte permutes take different pipes, so each
  /// looks up half of them.
  EPIFUSE_DEVICE auto read_pair(int i, const typename Reader::Run& run, int eight) const {
    if constexpr (Decoder::kHasPairTable) {
      const auto& table = tables[i / 2];
      return i % 2 == 0 ? table.permuted(reader.two_bytes(run, eight / 2), eight % 2)
                        : table.shuffled(reader.pair(run, eight));
    } else {
      return reader.pair(run, eight);
    }
  }

  EPIFUSE_DEVICE void try_to_shorten() {
    if constexpr (kMayShorten) {
      bool is_exact = true;
#pragma unroll
      for (const SpanParameters<Kernel>& own : parameters) {
#pragma unroll
        for (typename Decoder::Parameters group : own.prepared) is_exact &= Decoder::shorten(group);
      }
      is_short = vote(!is_exact) == 0;
      if (!is_short) return;
#pragma unroll
      for (SpanParameters<Kernel>& own : parameters) {
#pragma unroll
        for (typename Decoder::Parameters& group : own.prepared) Decoder::shorten(group);
      }
    }
  }

  template <bool kIsShort, class Pair>
  EPIFUSE_DEVICE u32 decode(int i, const typename Decoder::Parameters& group, u32 k, Pair codes) const {
    // Columns that no box fills hold any bytes at all, which must not be taken for indices.
    constexpr int kFilled = Segment::kBoxes * Segment::kBoxMn;
    if (kFilled < Kernel::kTileColumns && first_column + distance(i) >= kFilled) codes = {};
    return Decoder::template decode<kIsShort>(p, features[i], group, tables[i / 2], (k & ~7) | place.lane % 4 * 2,
                                              codes);
  }

  EPIFUSE_DEVICE void multiply_run(Swapped& sums, u32 (&weights)[Swapped::kParts][2][4], const Ring<Kernel>& ring,
                                   int k) const {
    using A = typename Kernel::A;
    const u32 box = k / kBoxK * Kernel::kLoadedRows * kSwizzleBytes;
    if constexpr (kIsSynchronous) {
      const u32 own = ring.a() + place.lane % 8 * kSwizzleBytes + (place.lane / 8 ^ place.lane % 8) * 16;
#pragma unroll
      for (int row = 0; row < Swapped::kRows; row += 8) {
        u32 rows[4];
        load_matrices<false>(rows, (own ^ k % kBoxK * 2) + box + row * kSwizzleBytes);
#pragma unroll
        for (int i = 0; i < kFeatures; ++i)
          mma<A>(&sums.at[i / 2][row / 2], weights[i / 2][i % 2], rows[i % 2 * 2], rows[i % 2 * 2 + 1]);
      }
    } else {
      const u64 rows = Swapped::rows_descriptor(ring, place) + ((box + k % kBoxK * 2) >> 4);
#pragma unroll
      for (int i = 0; i < kFeatures; ++i) pin_registers(weights[i / 2][i % 2]);
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
#pragma unroll
        for (int part = 0; part < Swapped::kParts; ++part)
          wgmma_from_registers<A, A>(sums.at[part], weights[part][slice], rows + 2 * slice, true);
      }
      wgmma_commit();
      wgmma_wait<1>();
    }
  }
};

/// wgmma_multipliers.cuh explains `run`. There are no scaled subtotals, and a tile's warpgroups are one team.
template <class Kernel>
struct DecodingMultiplier {
  static constexpr bool kGathersSplits = true;

  /// Adds up the splits before it transposes, and says whether this block runs the epilogue.
  template <class Segment, class Pacer, class Meanwhile>
  EPIFUSE_DEVICE static bool run(Sums<Kernel>& sums, u32 steps, Ring<Kernel>& ring, Place<Kernel> place,
                                 const Subtotals<Kernel, Segment>& subtotals, Pacer& pacer, Meanwhile meanwhile) {
    using Decoder = typename Kernel::Decoder;
    constexpr bool kIsSynchronous = TileDecoder<Kernel, Segment>::kIsSynchronous;
    constexpr bool kMayShorten = TileDecoder<Kernel, Segment>::kMayShorten;
    const typename Kernel::Params& p = subtotals.p;
    const Tile& tile = subtotals.tile;
    TileDecoder<Kernel, Segment> decoder(p, tile, place);
    SwappedSums<Kernel> swapped;
    clear(swapped.at);
    u32 previous = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
      const u32 first_k = tile.first_k + step * Kernel::kStepK;
      const auto release_previous = [&] {
        if (!kIsSynchronous && step > 0) ring.release(previous, place.lane);
      };
      decoder.begin_step(step, first_k);
      ring.await_full();
      if (kMayShorten && !decoder.is_short) {
        decoder.template multiply_step<Decoder::kHasTail, false>(swapped, ring, step, first_k, release_previous);
      } else if (Decoder::kHasTail && first_k + Kernel::kStepK > p.k) {
        decoder.template multiply_step<Decoder::kHasTail, kMayShorten>(swapped, ring, step, first_k, release_previous);
      } else {
        decoder.template multiply_step<false, kMayShorten>(swapped, ring, step, first_k, release_previous);
      }
      if constexpr (kIsSynchronous) ring.release(ring.stage, place.lane);
      previous = ring.stage;
      pacer.after_step(step);
    }
    meanwhile();
    if constexpr (!kIsSynchronous) {
      wgmma_wait<0>();
#pragma unroll
      for (auto& part : swapped.at) pin_registers(part);
      ring.release(previous, place.lane);
    }
    if (!tile.exists) return false;
    if constexpr (Kernel::kSplitsK) {
      if (tile.split_tile >= 0 && !gather_splits_together(p, tile, place, swapped.at)) return false;
    }
    const bool has_weights = Decoder::has_weights(p, tile);
    swapped.transpose(sums, place, [&](float sum) { return has_weights ? sum : 0; });
    return true;
  }
};

}  // namespace epifuse::device

#endif
