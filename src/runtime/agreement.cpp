#include "runtime/agreement.h"

#include <algorithm>
#include <cmath>

#include "ir/types.h"

namespace epifuse {
namespace {

/// Any output may have been rounded to bfloat16 on its way, or summed with fp8's fast accumulation.
constexpr double kTolerance = 1.0 / 32;
constexpr double kFp8Tolerance = 1.0 / 4;
constexpr std::size_t kElementsPerOutlier = 1000;

/// Sums that cancel are only as exact as their terms, for which the other elements stand in.
double typical_magnitude(const std::vector<double>& values) {
  double total = 0;
  double count = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    total += std::abs(value);
    ++count;
  }
  return count > 0 ? total / count : 0;
}

bool samples_agree(const Sample& first, const Sample& second) {
  const bool floating = is_floating(first.dtype);
  const double relative = floating && bytes_of(first.dtype) == 1 ? kFp8Tolerance : kTolerance;
  const double last_digit = floating || first.dtype == DType::Bool ? 0 : 1;
  const double absolute =
      last_digit + kTolerance * std::min(typical_magnitude(first.values), typical_magnitude(second.values));
  std::size_t outliers = 0;
  for (std::size_t i = 0; i < first.values.size(); ++i) {
    const double a = first.values[i];
    const double b = second.values[i];
    const bool same = a == b || (std::isnan(a) && std::isnan(b));
    if (!same && !(std::abs(a - b) <= absolute + relative * std::min(std::abs(a), std::abs(b)))) ++outliers;
  }
  return outliers <= first.values.size() / kElementsPerOutlier;
}

}  // namespace

bool agree(const Samples& first, const Samples& second) {
  return std::equal(first.begin(), first.end(), second.begin(), second.end(), samples_agree);
}

std::vector<bool> find_majority(const std::vector<Samples>& candidates) {
  const auto size_of = [](const std::vector<bool>& party) { return std::count(party.begin(), party.end(), true); };
  std::vector<bool> largest;
  for (const Samples& leader : candidates) {
    std::vector<bool> party;
    party.reserve(candidates.size());
    for (const Samples& other : candidates) party.push_back(agree(leader, other));
    if (size_of(party) > size_of(largest)) largest = party;
    if (2 * size_of(largest) > std::ssize(candidates)) break;
  }
  return largest;
}

}  // namespace epifuse
