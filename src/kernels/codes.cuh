// Reads a stage's codes, the narrow weights as they are stored, in the order in which wgmma wants its A.
//
// Of each 8 of K, lane t of a quad multiplies the pair 2t and 2t + 1. Kernels that prepack their weights put a lane's
// pairs together. Here the quad reads the same bytes, and each lane picks its own.
#ifndef EPIFUSE_CODES_CUH
#define EPIFUSE_CODES_CUH

#include "math.cuh"
#include "tiles.cuh"

namespace epifuse::device {

/// A run is two wgmmas' worth of K.
constexpr int kRunK = 32;

/// A pair's two bytes, one at the bottom of each half of a word.
template <class Code>
EPIFUSE_DEVICE u32 spread(Packed<Code, 2> pair) {
  return permute_bytes(bit_cast<u16>(pair), 0, 0x4140);
}

/// Multiplies a pair of bf16 by 2^kExponent, and says whether that lost nothing.
template <int kExponent>
EPIFUSE_DEVICE bool scale_exactly(u32& pair) {
  const auto times = [](u32 x, int exponent) { return fma_pair<bf16>(x, (127 + exponent) * 0x800080, 0x80008000); };
  const u32 before = pair;
  pair = times(pair, kExponent);
  return times(pair, -kExponent) == before;
}

/// A pair from the table whose entry i is the `table` of lanes i and 16 + i. `bytes` has its byte in each half.
template <bool kHighFirst, class T>
EPIFUSE_DEVICE Packed<T, 2> look_up(T table, u32 bytes) {
  const T low = shuffle(table, bytes);
  const T high = shuffle(table, bytes >> 4);
  return {{kHighFirst ? high : low, kHighFirst ? low : high}};
}

/// A table of sixteen 16-bit values, which gives them in pairs.
template <bool kHighFirst>
struct PairTable {
  /// As `look_up` takes it.
  u32 own = 0;
  /// The low bytes of all entries, and then the high ones.
  u32 planes[2][4] = {};

  PairTable() = default;
  EPIFUSE_DEVICE explicit PairTable(u32 entry) : own(entry) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const u32 value = shuffle(entry, i);
      planes[0][i / 4] |= (value & 0xFF) << i % 4 * 8;
      planes[1][i / 4] |= value >> 8 << i % 4 * 8;
    }
  }

  /// `bytes` has the pair's byte in each half.
  EPIFUSE_DEVICE u32 shuffled(u32 bytes) const {
    const Packed<u32, 2> values = look_up<kHighFirst>(own, bytes);
    return permute_bytes(values.at[0], values.at[1], 0x5410);
  }

  /// The pair in byte `which` of `bytes`. The compiler shares all but the last permute between the two.
  EPIFUSE_DEVICE u32 permuted(u32 bytes, int which) const {
    const u32 in_eight = bytes & 0x7777;
    const u32 which_eight = mask_and_flip(bytes >> 1, 0x4444, 0x3210);
    const auto pick = [&](const u32(&plane)[4]) {
      return permute_bytes(permute_bytes(plane[0], plane[1], in_eight), permute_bytes(plane[2], plane[3], in_eight),
                           which_eight);
    };
    return permute_bytes(pick(planes[0]), pick(planes[1]), (kHighFirst ? 0x4051 : 0x5140) + which * 0x2222);
  }
};

/// A feature is a column of B. If B is not K-major, its boxes are `kBoxFeatures` wide.
template <class Kernel, int kBoxFeatures>
struct CodeReader {
  using Decoder = typename Kernel::Decoder;
  using Code = typename Kernel::B;
  static constexpr int kPacking = Decoder::kPacking;
  static constexpr int kLineBytes = (Kernel::kBIsKMajor ? Kernel::kStepK / kPacking : kBoxFeatures) * sizeof(Code);

  /// What a lane has read of one feature's run.
  struct Run {
    Packed<u32, 4> words;
    Packed<Code, 2> pairs[4];
  };

  /// Where this lane's first feature has its first pair.
  u32 own;
  /// For nibbles: what picks the lane's byte from a word.
  u32 selector = 0x4040;

  EPIFUSE_DEVICE CodeReader(int first_feature, int lane) : own(offset(first_feature + lane / 4, lane % 4 * 2)) {
    if constexpr (Decoder::kReadsNibbles) {
      const u32 byte = Decoder::kByteOfPair >> lane % 4 * 4 & 3;
      own = Kernel::kBIsKMajor ? offset(first_feature + lane / 4, 0) : own + byte % sizeof(Code);
      if constexpr (Kernel::kBIsKMajor) selector += byte * 0x101;
    }
  }

  /// The run from `k` on of the feature that is `feature` past the lane's first. Both are constants.
  EPIFUSE_DEVICE Run read(u32 stage, int feature, int k) const {
    Run run;
    if constexpr (Decoder::kReadsNibbles && Kernel::kBIsKMajor) {
      run.words = load_shared<Packed<u32, 4>>(address(stage, feature, k));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 first = address(stage, feature, k + 8 * i);
        if constexpr (Decoder::kReadsNibbles) {
          run.words.at[i] = load_shared<u8>(first);
        } else if constexpr (Kernel::kBIsKMajor && kPacking == 1) {
          run.pairs[i] = load_shared<Packed<Code, 2>>(first);
        } else {
          const Code code = load_shared<Code>(first);
          run.pairs[i] = {{code, kPacking > 1 ? code : load_shared<Code>(address(stage, feature, k + 8 * i + 1))}};
        }
      }
    }
    return run;
  }

  /// The lane's pair in the run's `i`th 8 of K: for nibbles their byte in each half of a word, else both elements.
  EPIFUSE_DEVICE auto pair(const Run& run, int i) const {
    if constexpr (Decoder::kReadsNibbles) {
      return permute_bytes(run.words.at[i], 0, selector);
    } else {
      return run.pairs[i];
    }
  }

  /// For nibbles: the bytes of the lane's two pairs in a slice of 16.
  EPIFUSE_DEVICE u32 two_bytes(const Run& run, int slice) const {
    return permute_bytes(run.words.at[2 * slice], run.words.at[2 * slice + 1], (selector & 3) * 0x11 + 0x40);
  }

 private:
  EPIFUSE_DEVICE static u32 offset(u32 feature, u32 k) {
    const u32 line = Kernel::kBIsKMajor ? feature : feature / kBoxFeatures * (Kernel::kStepK / kPacking) + k / kPacking;
    const u32 byte = line * kLineBytes + (Kernel::kBIsKMajor ? k / kPacking : feature % kBoxFeatures) * sizeof(Code);
    return byte ^ (byte >> 3 & (kLineBytes - 16));
  }

  /// The swizzle is linear over exclusive or, so all but its own bits of a constant fold into the instruction.
  EPIFUSE_DEVICE u32 address(u32 stage, int feature, int k) const {
    constexpr u32 kSwizzled = kLineBytes - 16;
    return ((stage + own) ^ (offset(feature, k) & kSwizzled)) + (offset(feature, k) & ~kSwizzled);
  }
};

}  // namespace epifuse::device

#endif
