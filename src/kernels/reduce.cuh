// Reductions in a fixed order. A reducer starts as the identity, takes values with `add`, and others with `merge`.
#ifndef EPIFUSE_REDUCE_CUH
#define EPIFUSE_REDUCE_CUH

#include "fragment.cuh"
#include "math.cuh"

namespace epifuse::device {

/// What SumOf, MaxOf and MinOf share. T has 4 or 8 bytes, so that it can be shuffled.
template <class Self, class T>
struct Fold {
  T value = Self::identity();

  template <class... Values>
  EPIFUSE_DEVICE void add(Values... values) {
    ((value = Self::combine(value, values)), ...);
  }
  EPIFUSE_DEVICE void merge(Self other) { add(other.value); }
  EPIFUSE_DEVICE Self from_lane_xor(int mask) const { return {{shuffle_xor(value, mask)}}; }
  EPIFUSE_DEVICE T result() const { return value; }
};

template <class T>
EPIFUSE_DEVICE T highest() {
  if constexpr (kSame<T, float>) {
    return kInfinity;
  } else {
    return static_cast<T>(~u64{0} >> (65 - 8 * sizeof(T)));
  }
}

template <class T>
struct SumOf : Fold<SumOf<T>, T> {
  /// Minus zero, because the compiler may drop an addition of that. As in PyTorch, it is never the result.
  EPIFUSE_DEVICE static T identity() { return -T{}; }
  EPIFUSE_DEVICE T result() const { return this->value + T{}; }
  EPIFUSE_DEVICE static T combine(T a, T b) { return device::add(a, b); }
};

template <class T>
struct MaxOf : Fold<MaxOf<T>, T> {
  EPIFUSE_DEVICE static T identity() { return -highest<T>() - 1; }
  EPIFUSE_DEVICE static T combine(T a, T b) { return maximum(a, b); }
};

template <class T>
struct MinOf : Fold<MinOf<T>, T> {
  EPIFUSE_DEVICE static T identity() { return highest<T>(); }
  EPIFUSE_DEVICE static T combine(T a, T b) { return minimum(a, b); }
};

/// Keeps the sum of exp(x - shift), where the shift is the greatest value so far unless that is infinite.
template <class Self>
struct ShiftedSum {
  // Not a constant expression: CUDA 13.0 gives a constant default to just the first row of a 2-D array of these.
  float greatest = identity();
  float sum = 0;

  EPIFUSE_DEVICE static float identity() { return -kInfinity; }
  EPIFUSE_DEVICE static float shift(float x) { return x == kInfinity || x == -kInfinity ? 0.0F : x; }
  EPIFUSE_DEVICE static float weight(float x, float shift) { return ex2((x - shift) * 1.44269504F); }

  template <class... Values>
  EPIFUSE_DEVICE void add(Values... values) {
    const float before = greatest;
    ((greatest = maximum(greatest, values)), ...);
    const float by = shift(greatest);
    sum = sum * weight(before, by) + (weight(values, by) + ...);
  }
  EPIFUSE_DEVICE void merge(Self other) {
    const float before = greatest;
    greatest = maximum(greatest, other.greatest);
    const float by = shift(greatest);
    sum = sum * weight(before, by) + other.sum * weight(other.greatest, by);
  }
  EPIFUSE_DEVICE Self from_lane_xor(int mask) const { return {{shuffle_xor(greatest, mask), shuffle_xor(sum, mask)}}; }
};

struct LogSumExp : ShiftedSum<LogSumExp> {
  EPIFUSE_DEVICE float result() const { return log(sum) + shift(greatest); }
};

/// A warp's share of a SumExp. As one logarithm it would lose the digits that are below its maximum's last.
struct PartialSumExp : ShiftedSum<PartialSumExp> {
  EPIFUSE_DEVICE i64 result() const { return bit_cast<i64>(*this); }
};

/// The sum of exp(x - max(x)), from elements or from partials.
struct SumExp : ShiftedSum<SumExp> {
  using ShiftedSum::add;
  template <class... Partials>
  EPIFUSE_DEVICE void add(i64 first, Partials... rest) {
    merge(bit_cast<SumExp>(first));
    (merge(bit_cast<SumExp>(rest)), ...);
  }
  /// An infinite maximum, less itself, is NaN.
  EPIFUSE_DEVICE float result() const { return shift(greatest) == greatest ? sum : kNaN; }
};

template <class Reducer, class... Values>
EPIFUSE_DEVICE auto reduce_all(Values... values) {
  Reducer reducer;
  reducer.add(values...);
  return reducer.result();
}

/// Adds a fragment to the reducers of a thread's two rows.
template <class Reducer, class T>
EPIFUSE_DEVICE void add_along_rows(Reducer (&rows)[2], const Fragment<T>& cells) {
  rows[0].add(cells.at[0], cells.at[1], cells.at[4], cells.at[5]);
  rows[1].add(cells.at[2], cells.at[3], cells.at[6], cells.at[7]);
}

/// Adds a fragment to the reducers of a thread's four columns.
template <class Reducer, class T>
EPIFUSE_DEVICE void add_down_columns(Reducer (&columns)[4], const Fragment<T>& cells) {
#pragma unroll
  for (int own = 0; own < 4; ++own)
    columns[own].add(cells.at[own / 2 * 4 + own % 2], cells.at[own / 2 * 4 + own % 2 + 2]);
}

/// Merges over the lanes that differ in the bits from `kFirst` to `kLast`.
template <int kFirst, int kLast, class Reducer>
EPIFUSE_DEVICE Reducer merge_lanes(Reducer reducer) {
#pragma unroll
  for (int mask = kFirst; mask <= kLast; mask *= 2) reducer.merge(reducer.from_lane_xor(mask));
  return reducer;
}

/// A row's result, in the four lanes that hold the row.
template <class Reducer>
EPIFUSE_DEVICE auto row_result(Reducer row) {
  return merge_lanes<1, 2>(row).result();
}

/// The result for all that a warp added along its rows.
template <class Reducer, int kAtoms>
EPIFUSE_DEVICE auto warp_result(const Reducer (&rows)[kAtoms][2]) {
  Reducer all = rows[0][0];
#pragma unroll
  for (int i = 1; i < 2 * kAtoms; ++i) all.merge(rows[i / 2][i % 2]);
  return merge_lanes<1, 16>(all).result();
}

/// Merges one of two reducers with the lane that `mask` away keeps the same one, and gives that lane the other.
template <class Reducer>
EPIFUSE_DEVICE Reducer keep_one(Reducer low, Reducer high, int lane, int mask) {
  Reducer kept = lane & mask ? high : low;
  kept.merge((lane & mask ? low : high).from_lane_xor(mask));
  return kept;
}

/// The result for own column `lane / 8`. Halving the columns at each exchange takes 4 shuffles instead of 12.
template <class Reducer>
EPIFUSE_DEVICE auto column_result(const Reducer (&columns)[4], int lane) {
  const Reducer even = keep_one(columns[0], columns[2], lane, 16);
  const Reducer odd = keep_one(columns[1], columns[3], lane, 16);
  return merge_lanes<4, 4>(keep_one(even, odd, lane, 8)).result();
}

}  // namespace epifuse::device

#endif
