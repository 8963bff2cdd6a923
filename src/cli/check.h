// An output against the CPU reference.
#pragma once

#include <string>

#include "cli/tolerance.h"

namespace epifuse::cli {

struct Verdict {
  bool passed = false;
  /// The largest difference, or how many elements are wrong and where the first is.
  std::string account;
};

/// `got` is contiguous. An element passes if some value within its slack is stored as that element.
Verdict check(const Tensor& got, const Expected& expected);

}  // namespace epifuse::cli
