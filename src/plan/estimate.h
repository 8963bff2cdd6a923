// What a whole call is predicted to cost, for those who must decide whether to make it.
#pragma once

#include <cstdint>

namespace epifuse {

struct Plan;

/// Times are an H100's at its power cap, in a stream of such calls, with operands that are not in L2.
struct Estimate {
  /// All kernels, launches included.
  double microseconds = 0;
  /// What the same products would take with a bare store, and with aligned operands that are read in place.
  double product_microseconds = 0;
  /// Shares of `microseconds`.
  double repack_microseconds = 0;
  double sweep_microseconds = 0;
  int kernels = 0;
  /// What the tiles store to the workspace because they cannot express what follows. Partials do not count.
  std::int64_t temporary_bytes = 0;
  /// Full-size outputs that each thread stores for itself, uncoalesced.
  std::int64_t scattered_bytes = 0;
  /// The tiles of all GEMM kernels, a split one counting once, and the SMs that they may take.
  std::int64_t tiles = 0;
  int sms = 0;
};

Estimate estimate_plan(const Plan& plan);

}  // namespace epifuse
