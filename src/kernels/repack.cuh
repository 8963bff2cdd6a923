// Copies an operand that the main loop cannot address into dense K-major rows.
#ifndef EPIFUSE_REPACK_CUH
#define EPIFUSE_REPACK_CUH

#include "convert.cuh"
#include "ptx.cuh"

namespace epifuse::device {

constexpr int kRepackThreads = 256;
constexpr int kRepackSide = 64;

struct RepackShape {
  i64 rows;
  i64 k;
  i64 k_stride;
  /// From one row of the destination to the next: a multiple of 16 bytes, with zeros after `k`.
  i64 pitch;
};

/// Moves square `block` of the operand through shared memory, so that reads follow whichever of its dims is the denser.
/// `row_offset(row)` is where a row starts in `source`.
template <class From, class To, class RowOffset>
EPIFUSE_DEVICE void repack(const From* source, To* destination, RepackShape shape, u32 block, RowOffset row_offset) {
  constexpr int kWidth = 16 / sizeof(To);
  constexpr int kPitch = kRepackSide * sizeof(To) + 4;  // an odd count of banks
  const u32 offsets = shared_base();
  const u32 square = offsets + kRepackSide * sizeof(i64);
  const u32 squares_in_k = (shape.pitch + kRepackSide - 1) / kRepackSide;
  const i64 first_row = i64{block / squares_in_k} * kRepackSide;
  const i64 first_k = i64{block % squares_in_k} * kRepackSide;

  if (threadIdx.x < kRepackSide) {
    const i64 row = first_row + threadIdx.x;
    store_shared<i64>(offsets + threadIdx.x * sizeof(i64), row_offset(row < shape.rows ? row : first_row));
  }
  sync_block();
  const bool along_k = shape.k_stride == 1;
  constexpr int kOwn = kRepackSide * kRepackSide / kRepackThreads;
  const auto slow = [](int i) -> int { return (i * kRepackThreads + threadIdx.x) / kRepackSide; };
  const auto row_of = [&](int i) -> int { return along_k ? slow(i) : threadIdx.x % kRepackSide; };
  const auto k_of = [&](int i) -> int { return along_k ? threadIdx.x % kRepackSide : slow(i); };
  // All reads come first: ptxas moves no read of `offsets` above a write to `square`, so they would go one at a time.
  From values[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const i64 k = first_k + k_of(i);
    const i64 offset = load_shared<i64>(offsets + row_of(i) * sizeof(i64)) + k * shape.k_stride;
    values[i] = k < shape.k ? source[offset] : From{};
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const u32 address = square + row_of(i) * kPitch + k_of(i) * sizeof(To);
    if constexpr (kSame<From, To>) {
      store_shared(address, values[i]);
    } else {
      store_shared(address, convert<To>(convert<float>(values[i])));
    }
  }
  sync_block();
  for (int i = threadIdx.x * kWidth; i < kRepackSide * kRepackSide; i += kRepackThreads * kWidth) {
    const int row = i / kRepackSide;
    const int k = i % kRepackSide;
    if (first_row + row >= shape.rows || first_k + k >= shape.pitch) continue;
    Packed<u32, 4> words;
#pragma unroll
    for (int w = 0; w < 4; ++w) words.at[w] = load_shared<u32>(square + row * kPitch + k * sizeof(To) + 4 * w);
    *reinterpret_cast<Packed<u32, 4>*>(destination + (first_row + row) * shape.pitch + first_k + k) = words;
  }
}

}  // namespace epifuse::device

#endif
