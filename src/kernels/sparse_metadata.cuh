// How a step's metadata lies in its stage, and gets into the registers that ptx.cuh's `wgmma_sparse` describes.
#ifndef EPIFUSE_SPARSE_METADATA_CUH
#define EPIFUSE_SPARSE_METADATA_CUH

#include "math.cuh"
#include "tiles.cuh"

namespace epifuse::device {

/// With 16-bit types each wgmma asks only half of the lanes, so one register serves both of a step's.
template <class Kernel>
inline constexpr int kMetadataRegisters = sizeof(typename Kernel::B) == 2 ? 1 : 2;

/// A panel for each column. It covers 128 of K, so with 16-bit types two steps load the same one, and each uses half.
template <class Kernel>
struct Panels {
  static constexpr int kColumnBytes = 16;
  /// The K of one coordinate of the tensor map.
  static constexpr int kUnitK = 128;

  /// For the warp's 16 columns from `column` on, in the step at `k`.
  EPIFUSE_DEVICE static void read(u32 (&registers)[kMetadataRegisters<Kernel>], u32 address, int column, int lane,
                                  u32 k) {
    const u32 panel = address + (column + lane / 4) * kColumnBytes;
    if constexpr (kMetadataRegisters<Kernel> == 1) {
      const u32 at = panel + k % kUnitK / 8 + lane % 4 * 2;
      registers[0] = load_shared<u16>(at) | u32{load_shared<u16>(at + 8 * kColumnBytes)} << 16;
    } else {
      // Columns that are 8 apart share their banks, so the upper ones read their two words in the other order.
      const int upper = lane % 2;
      const u32 at = panel + upper * 8 * kColumnBytes + lane / 2 % 2 * 4;
      const u32 first = load_shared<u32>(at + upper * 8);
      const u32 second = load_shared<u32>(at + 8 - upper * 8);
      registers[0] = upper ? second : first;
      registers[1] = upper ? first : second;
    }
  }
};

/// Boxes of `kSteppedRows` columns, each with its part of the first wgmma's tile and then of the second's. Within 16
/// columns, the kernel's steps say where each nibble is. plan/sparse.cpp has checked that they suit this.
template <class Kernel>
struct SteppedTiles {
  static constexpr int kColumnBytes = Kernel::kStepK / 8;
  static constexpr int kUnitK = Kernel::kStepK / 2;

  EPIFUSE_DEVICE static void read(u32 (&registers)[kMetadataRegisters<Kernel>], u32 address, int column, int lane,
                                  u32) {
    constexpr int kRow0 = Kernel::kRowSteps[0], kRow1 = Kernel::kRowSteps[1], kRow2 = Kernel::kRowSteps[2];
    constexpr int kOddLane = kIsWide ? Kernel::kFourSteps[2] : Kernel::kRowSteps[3];
    constexpr int kHalfBytes = Kernel::kSteppedRows * kColumnBytes / 2;
    constexpr int kUpperLanes = kIsWide ? 2 * kHalfBytes : Kernel::kFourSteps[3];
    const u32 byte = ((lane & 1) * kOddLane + (lane >> 1 & 1) * kUpperLanes + (lane >> 2 & 1) * kRow0 +
                      (lane >> 3 & 1) * kRow1 + (lane >> 4) * kRow2) /
                     2;
    const u32 within = static_cast<u32>(column) % Kernel::kSteppedRows;
    address += (column - within) * kColumnBytes + within * kColumnBytes / 2 + (byte & ~3U);
#pragma unroll
    for (int i = 0; i < kMetadataRegisters<Kernel>; ++i) registers[i] = gather(address + i * kHalfBytes, byte & 3);
  }

 private:
  static constexpr bool kIsWide = kMetadataRegisters<Kernel> == 1;

  /// Picks a register's four bytes from the words at `address`, and then sorts their nibbles.
  EPIFUSE_DEVICE static u32 gather(u32 address, u32 first_byte) {
    // The steps of the three bits of a nibble's place in the register. One of them is 1.
    constexpr int kLow = Kernel::kFourSteps[0], kMiddle = Kernel::kFourSteps[1];
    constexpr int kHigh = kIsWide ? Kernel::kRowSteps[3] : Kernel::kFourSteps[2];
    constexpr int kSecond = (kMiddle == 1 ? kLow : kMiddle) / 2, kThird = (kHigh == 1 ? kLow : kHigh) / 2;
    constexpr int kWords = (kSecond + kThird) / 4 + 1;
    const auto words = load_shared<Packed<u32, kWords>>(address);
    u32 bits = 0;
    if constexpr (kWords < 4) {
      constexpr u32 kBytes = kSecond << 4 | kThird << 8 | (kSecond + kThird) << 12;
      bits = permute_bytes(words.at[0], words.at[kWords - 1], kBytes + first_byte * 0x1111);
    } else {
      const u32 pair = 0x40 + first_byte * 0x11;
      bits = permute_bytes(permute_bytes(words.at[0], words.at[1], pair), permute_bytes(words.at[2], words.at[3], pair),
                           kSecond == 4 ? 0x5410 : 0x5140);
    }
    if constexpr (kLow == 1) return bits;
    constexpr int kDistance = kMiddle == 1 ? 4 : 12;
    const u32 differing = (bits ^ bits >> kDistance) & (kMiddle == 1 ? 0x00F000F0 : 0x0000F0F0);
    return bits ^ differing ^ differing << kDistance;
  }
};

/// The box of stepped metadata that starts at a weight's `row`. Tiles have 64 rows, and the map's elements 8 bytes.
template <class Kernel>
EPIFUSE_DEVICE MappedBox stepped_box(const TensorMap& map, u32 row) {
  return {&map, static_cast<int>(row % kAtomRows * SteppedTiles<Kernel>::kColumnBytes / 16),
          static_cast<int>(row / kAtomRows)};
}

template <class Kernel, bool kIsStepped = (Kernel::kSteppedRows > 0)>
struct StagedMetadata : Panels<Kernel> {};
template <class Kernel>
struct StagedMetadata<Kernel, true> : SteppedTiles<Kernel> {};

}  // namespace epifuse::device

#endif
