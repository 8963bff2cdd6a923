// The names that the types of visitors use. CUTLASS's headers come before it.
#ifndef EPIFUSE_CUTLASS_NAMES_CUH
#define EPIFUSE_CUTLASS_NAMES_CUH

namespace epifuse::device {

namespace fusion = cutlass::epilogue::fusion;

inline constexpr auto kRound = cutlass::FloatRoundStyle::round_to_nearest;

using i32 = int;
using i64 = long long;

// Strides along M, N and the batch.
using RowMajor = cute::Stride<int64_t, cute::_1, int64_t>;
using ColumnMajor = cute::Stride<cute::_1, int64_t, int64_t>;
using RowVector = cute::Stride<cute::_0, cute::_1, int64_t>;
using ColumnVector = cute::Stride<cute::_1, cute::_0, int64_t>;
using Scalar = cute::Stride<cute::_0, cute::_0, int64_t>;
using AnyStrides = cute::Stride<int64_t, int64_t, int64_t>;

template <class T>
struct LogAddExp;

}  // namespace epifuse::device

#endif
