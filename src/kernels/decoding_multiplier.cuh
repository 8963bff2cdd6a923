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

/// The parameters of one feature's groups in a step. Their rows need not suit TMA, so they come by plain reads, a step
/// early. The four lanes that share a feature take its groups in turn.
template <class Kernel>
struct StepParameters {
  using Decoder = typename Kernel::Decoder;
  using Parameters = typename Decoder::Parameters;
  static constexpr int kGroups = Kernel::kStepK / Decoder::kGroupK;
  static constexpr int kRounds = (kGroups + 3) / 4;

  typename Decoder::Fetched fetched[kRounds];
  Parameters prepared[kRounds];

  EPIFUSE_DEVICE static u32 own_k(const typename Kernel::Params& p, u32 first_k, int round, int lane) {
    return smaller(first_k + (round * 4 + lane % 4) % kGroups * Decoder::kGroupK, p.k - 1);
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

  /// The whole warp calls this.
  EPIFUSE_DEVICE Parameters of_group(int group, int lane) const {
    if constexpr (kGroups == 1) return prepared[0];
    struct Words {
      u32 at[sizeof(Parameters) / 4];
    };
    Words words = bit_cast<Words>(prepared[group / 4]);
#pragma unroll
    for (u32& word : words.at) word = shuffle(word, (lane & ~3) + group % 4);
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

  const typename Kernel::Params& p;
  Place<Kernel> place;
  int first_column;
  Reader reader;
  Feature features[kFeatures];
  typename Decoder::Table tables[Swapped::kParts];
  StepParameters<Kernel> parameters[kFeatures];

  /// From the thread's first feature to its feature `i`, in the tile's columns.
  EPIFUSE_DEVICE static constexpr int distance(int i) { return i / 2 * Swapped::kTeam * kAtomRows + i % 2 * 8; }

  EPIFUSE_DEVICE TileDecoder(const typename Kernel::Params& p, const Tile& tile, Place<Kernel> place)
      : p(p),
        place(place),
        first_column(Swapped::first_column(place, 0) + place.warp % 4 * 16),
        reader(first_column, place.lane) {
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) {
      features[i] = Segment::locate_feature(p, tile, first_column + distance(i) + place.lane / 4);
      parameters[i].fetch(p, features[i], tile.first_k, place.lane);
    }
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) {
      if (i % 2 == 0) tables[i / 2] = Decoder::tabulate(p, features[i], place.lane % 16);
      if constexpr (!Decoder::kFollowsK) parameters[i].prepare(p, features[i], 0, place.lane);
    }
  }

  EPIFUSE_DEVICE void begin_step(u32 first_k) {
#pragma unroll
    for (int i = 0; Decoder::kFollowsK && i < kFeatures; ++i) {
      parameters[i].prepare(p, features[i], first_k, place.lane);
      parameters[i].fetch(p, features[i], first_k + Kernel::kStepK, place.lane);
    }
  }

  /// Adds the product of the ring's current stage, and waits for it. A run is decoded while the one before multiplies.
  /// In a tail, the weights past the end of K are made zero: A's zeros would not cancel a NaN.
  template <bool kIsTail>
  EPIFUSE_DEVICE void multiply_step(Swapped& sums, const Ring<Kernel>& ring, u32 first_k) const {
    const u64 rows = Swapped::rows_descriptor(ring, place);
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
          if (at % Decoder::kGroupK == 0) current[i] = parameters[i].of_group(at / Decoder::kGroupK, place.lane);
          const bool exists = !kIsTail || first_k + at / 16 * 16 < p.k;
          const u32 pair = decode(i, current[i], exists ? first_k + at : 0, reader.pair(run, eight));
          weights[i / 2][eight / 2][eight % 2 * 2 + i % 2] = exists ? pair : 0;
        }
      }
      multiply_run(sums, weights,
                   rows + ((k / kBoxK * (Kernel::kABytes / (Kernel::kStepK / kBoxK)) + k % kBoxK * 2) >> 4));
    }
    wgmma_wait<0>();
#pragma unroll
    for (int part = 0; part < Swapped::kParts; ++part) pin_registers(sums.at[part]);
  }

 private:
  template <class Pair>
  EPIFUSE_DEVICE u32 decode(int i, const typename Decoder::Parameters& group, u32 k, Pair codes) const {
    // Columns that no box fills hold any bytes at all, which must not be taken for indices.
    constexpr int kFilled = Segment::kBoxes * Segment::kBoxMn;
    if (kFilled < Kernel::kTileColumns && first_column + distance(i) >= kFilled) codes = {};
    return Decoder::decode(p, features[i], group, tables[i / 2], (k & ~7) | place.lane % 4 * 2, codes);
  }

  EPIFUSE_DEVICE static void multiply_run(Swapped& sums, u32 (&weights)[Swapped::kParts][2][4], u64 rows) {
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) pin_registers(weights[i / 2][i % 2]);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
#pragma unroll
      for (int part = 0; part < Swapped::kParts; ++part) {
        using A = typename Kernel::A;
        wgmma_from_registers<A, A>(sums.at[part], weights[part][slice], rows + 2 * slice, true);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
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
    const typename Kernel::Params& p = subtotals.p;
    const Tile& tile = subtotals.tile;
    TileDecoder<Kernel, Segment> decoder(p, tile, place);
    SwappedSums<Kernel> swapped;
    clear(swapped.at);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
      const u32 first_k = tile.first_k + step * Kernel::kStepK;
      decoder.begin_step(first_k);
      ring.await_full();
      if (Decoder::kHasTail && first_k + Kernel::kStepK > p.k) {
        decoder.template multiply_step<Decoder::kHasTail>(swapped, ring, first_k);
      } else {
        decoder.template multiply_step<false>(swapped, ring, first_k);
      }
      sync_warp();
      ring.release(ring.stage, place.lane);
      pacer.after_step(step);
    }
    meanwhile();
    if (!tile.exists) return false;
    if constexpr (Kernel::kSplitsK) {
      if (tile.split_tile >= 0 && !gather_splits_together(p, tile, place, swapped.at)) return false;
    }
    const bool has_weights = Decoder::has_weights(p, tile);
#pragma unroll
    for (auto& part : swapped.at) {
#pragma unroll
      for (float& sum : part) sum = has_weights ? sum * Decoder::kGain : 0;
    }
    swapped.transpose(sums, place);
    return true;
  }
};

}  // namespace epifuse::device

#endif
