// An epilogue as a graph of CUTLASS's visitors.
#pragma once

#include <string>
#include <vector>

#include "emit/cutlass/routes.h"
#include "emit/cutlass/spelling.h"

namespace epifuse::evt {

struct Visitor {
  /// A word for its type's alias.
  std::string label;
  std::string type;
  /// The initialiser of its `Arguments`, in terms of `args` and `scratch`.
  std::string arguments = "{}";
  std::vector<int> children;
  /// The user's name for the value, made harmless.
  std::string name;
};

/// Children come first, and the last gives D. A visitor with several parents always gives a value that float holds, as
/// does every child of a visitor above it.
std::vector<Visitor> make_visitors(const Epilogue& epilogue, const Routes& routes, Functors& functors);

/// The C++ for a pointer to a reduction's vector in the workspace.
std::string scratch_vector(int number);

}  // namespace epifuse::evt
