// How each tensor of an epilogue moves between memory and the visitors.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "emit/cutlass/config.h"
#include "emit/cutlass/epilogue.h"

namespace epifuse::evt {

enum class Route : std::uint8_t {
  Collective,  ///< by TMA, as the collective's own C or D
  Staged,      ///< by TMA, through shared memory of its own
  Direct,      ///< an element at a time, at any strides and alignment
  Row,         ///< a vector along N, broadcast or reduced
  Column,      ///< a vector along M, broadcast or reduced
  Scalar,      ///< one value for each batch
};

struct Path {
  Route route = Route::Direct;
  /// One of the stride types of cutlass_support.cuh.
  std::string_view stride_type = "AnyStrides";

  [[nodiscard]] bool is_tma() const { return route == Route::Collective || route == Route::Staged; }
};

struct Routes {
  Path a;
  Path b;
  /// One for each of `Epilogue::accesses`.
  std::vector<Path> paths;
  /// The accesses that are C and D.
  std::optional<int> c;
  std::optional<int> d;
  /// Reductions that leave a vector in the workspace, with its number. The others write their outputs.
  std::map<NodeId, int> scratch;
  /// Outputs that a second kernel makes of those vectors.
  std::vector<Store> finished;
};

/// Throws an OperandError if CUTLASS's main loops cannot read A and B.
Routes plan_routes(const Epilogue& epilogue, const Config& config);

/// Whether a reduction's visitor leaves a vector along N. For a scalar it leaves one along M, to be folded.
bool leaves_row(const std::vector<int>& reduced);
bool reduces(const std::vector<int>& reduced, Axis axis);

}  // namespace epifuse::evt
