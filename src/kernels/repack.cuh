// Copies an operand that the main loop cannot address into dense K-major lines.
#ifndef EPIFUSE_REPACK_CUH
#define EPIFUSE_REPACK_CUH

#include "convert.cuh"
#include "ptx.cuh"

namespace epifuse::device {

constexpr int kRepackThreads = 256;
constexpr int kRepackSide = 64;

struct RepackShape {
  i64 lines;
  i64 k;
  /// A multiple of 16 bytes; the rest of each line is filled with zeros.
  i64 padded_k;
  i64 k_stride;
  /// From one line of the destination to the next.
  i64 pitch;
};

/// Moves square `block` of the operand through shared memory, so that reads follow whichever of its dims is the denser.
/// `line_offset(line)` is where a line starts in `source`.
template <class From, class To, class LineOffset>
EPIFUSE_DEVICE void repack(const From* source, To* destination, RepackShape shape, u32 block, LineOffset line_offset) {
  constexpr int kRun = 16 / sizeof(To);
  constexpr int kPitch = kRepackSide * sizeof(To) + 4;  // an odd count of banks
  const u32 offsets = shared_base();
  const u32 square = offsets + kRepackSide * sizeof(i64);
  const u32 squares_in_k = (shape.padded_k + kRepackSide - 1) / kRepackSide;
  const i64 first_line = i64{block / squares_in_k} * kRepackSide;
  const i64 first_k = i64{block % squares_in_k} * kRepackSide;

  if (threadIdx.x < kRepackSide) {
    const i64 line = first_line + threadIdx.x;
    store_shared<i64>(offsets + threadIdx.x * sizeof(i64), line_offset(line < shape.lines ? line : first_line));
  }
  sync_block();
  const bool along_k = shape.k_stride == 1;
#pragma unroll
  for (int i = 0; i < kRepackSide * kRepackSide; i += kRepackThreads) {
    const int fast = threadIdx.x % kRepackSide;
    const int slow = (i + threadIdx.x) / kRepackSide;
    const int line = along_k ? slow : fast;
    const int k = along_k ? fast : slow;
    From value{};
    if (first_k + k < shape.k)
      value = source[load_shared<i64>(offsets + line * sizeof(i64)) + (first_k + k) * shape.k_stride];
    if constexpr (kSame<From, To>) {
      store_shared(square + line * kPitch + k * sizeof(To), value);
    } else {
      store_shared(square + line * kPitch + k * sizeof(To), convert<To>(convert<float>(value)));
    }
  }
  sync_block();
  for (int i = threadIdx.x * kRun; i < kRepackSide * kRepackSide; i += kRepackThreads * kRun) {
    const int line = i / kRepackSide;
    const int k = i % kRepackSide;
    if (first_line + line >= shape.lines || first_k + k >= shape.padded_k) continue;
    Packed<u32, 4> words;
#pragma unroll
    for (int w = 0; w < 4; ++w) words.at[w] = load_shared<u32>(square + line * kPitch + k * sizeof(To) + 4 * w);
    *reinterpret_cast<Packed<u32, 4>*>(destination + (first_line + line) * shape.pitch + first_k + k) = words;
  }
}

}  // namespace epifuse::device

#endif
