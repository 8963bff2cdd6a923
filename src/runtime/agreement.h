// Whether configurations computed the same thing, although each sums in its own order.
#pragma once

#include <vector>

#include "epifuse/tensor.h"

namespace epifuse {

/// Some elements of one output.
struct Sample {
  DType dtype = DType::Float32;
  std::vector<double> values;
};

/// One for each output.
using Samples = std::vector<Sample>;

/// Allows rounding everywhere, and anything in a few places, since a comparison or a `floor` magnifies a last bit.
bool agree(const Samples& first, const Samples& second);

/// For each candidate, whether it is of the largest party that agrees. Of equal parties the earliest counts.
std::vector<bool> find_majority(const std::vector<Samples>& candidates);

}  // namespace epifuse
