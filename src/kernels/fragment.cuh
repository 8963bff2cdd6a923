// The unit that an epilogue works on: a warp's 16 x 16 cells, eight to a thread.
#ifndef EPIFUSE_FRAGMENT_CUH
#define EPIFUSE_FRAGMENT_CUH

#include "tiles.cuh"

namespace epifuse::device {

constexpr int kFragmentCells = 8;

template <class T>
struct Fragment {
  T at[kFragmentCells];
};

/// Which of a thread's two rows, and of its four columns, cell i is in.
EPIFUSE_DEVICE constexpr int own_row(int i) { return i / 2 % 2; }
EPIFUSE_DEVICE constexpr int own_column(int i) { return i / 4 * 2 + i % 2; }

/// Where a thread's rows and columns are among the fragment's 16.
EPIFUSE_DEVICE int fragment_row(int lane, int own) { return lane / 4 + own * 8; }
EPIFUSE_DEVICE int fragment_column(int lane, int own) { return own / 2 * 8 + (lane & 3) * 2 + own % 2; }

template <class T>
EPIFUSE_DEVICE T load_if(bool exists, const T* address) {
  T value{};
  if (exists) value = *address;
  return value;
}

/// A negative index counts from the end. One that is out of bounds stops the kernel, as PyTorch's assertion does.
EPIFUSE_DEVICE i64 checked_index(i64 index, i64 least, i64 size) {
  const bool is_outside = index < least || index >= size;
  trap_if(is_outside);
  // The compiler may start a load before the trap.
  return is_outside ? 0 : index < 0 ? index + size : index;
}

/// The 16 columns of the product from tile column `column` on.
template <class Sum, int kCount>
EPIFUSE_DEVICE Fragment<Sum> take(const Sum (&sums)[kCount], int column) {
  Fragment<Sum> fragment;
#pragma unroll
  for (int i = 0; i < kFragmentCells; ++i) fragment.at[i] = sums[column / 2 + i];
  return fragment;
}

/// Every other one of the 32 columns from `column` on, the odd ones if `odd`. The four lanes of a row trade them.
template <class Sum, int kCount>
EPIFUSE_DEVICE Fragment<Sum> take_alternate(const Sum (&sums)[kCount], int column, int odd, int lane) {
  const int source = (lane & ~3) + (lane & 1) * 2;
  const int upper = lane >> 1 & 1;
  Fragment<Sum> fragment;
#pragma unroll
  for (int i = 0; i < kFragmentCells; i += 2) {
    const int at = column / 2 + i / 4 * 8 + own_row(i) * 2 + odd;
    const Sum first = shuffle(lane & 1 ? sums[at + 4] : sums[at], source + upper);
    const Sum second = shuffle(lane & 1 ? sums[at] : sums[at + 4], source + 1 - upper);
    fragment.at[i] = upper ? second : first;
    fragment.at[i + 1] = upper ? first : second;
  }
  return fragment;
}

/// Moves the product `kColumns` to the left. Registers cannot be indexed, so this is how a rolled loop walks a tile.
template <int kColumns, class Sum, int kAtoms, int kCount>
EPIFUSE_DEVICE void shift_left(Sum (&sums)[kAtoms][kCount]) {
#pragma unroll
  for (int atom = 0; atom < kAtoms; ++atom) {
#pragma unroll
    for (int i = 0; i + kColumns / 2 < kCount; ++i) sums[atom][i] = sums[atom][i + kColumns / 2];
  }
}

/// A value for each column of a tile, in a warpgroup's shared memory, ordered so that a thread reads its four at once.
template <class Kernel, class T, int kOffset>
struct Vector {
  EPIFUSE_DEVICE static u32 address(Place<Kernel> place, int position) {
    return shared_base() + Kernel::kVectorsAt + place.warpgroup() * Kernel::kVectorBytes + kOffset +
           position * sizeof(T);
  }
  EPIFUSE_DEVICE static void write(Place<Kernel> place, int column, T value) {
    store_shared(address(place, (column & ~14) | (column & 6) << 1 | (column & 8) >> 2), value);
  }
  /// This thread's four of the 16 columns from `column` on.
  EPIFUSE_DEVICE static Packed<T, 4> read(Place<Kernel> place, int column) {
    return load_shared<Packed<T, 4>>(address(place, column + (place.lane & 3) * 4));
  }
};

}  // namespace epifuse::device

#endif
