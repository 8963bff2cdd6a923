// A graph of visitors as one C++ type, and the initialiser that matches it.
#pragma once

#include <span>
#include <string>

#include "emit/cutlass/visitors.h"

namespace epifuse::evt {

struct Nesting {
  /// Aliases, of which the last is `Root`.
  std::string types;
  /// For a `Root::Arguments`, indented to follow a `return`.
  std::string arguments;
};

/// Whatever is a tree becomes an Sm90EVT. If that is not everything, one Sm90TopologicalVisitor joins the rest.
Nesting nest(std::span<const Visitor> visitors);

}  // namespace epifuse::evt
