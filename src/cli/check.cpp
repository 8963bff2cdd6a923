#include "cli/check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/convert.h"
#include "ir/types.h"

namespace epifuse::cli {
namespace {

/// Slacks add up to first order only.
constexpr double kMargin = 2;

double real(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

Number element(const Tensor& tensor, std::int64_t at) { return load_number(cpu::element_at(tensor, at), tensor.dtype); }

Shape position(std::int64_t at, Shape shape) {
  for (auto size = shape.rbegin(); size != shape.rend(); ++size) at /= std::exchange(*size, at % *size);
  return shape;
}

bool is_within(double got, double value, double slack, DType dtype) {
  if (std::isinf(slack)) return true;
  if (!is_floating(dtype)) return slack > 0 && std::abs(got - value) <= slack;
  if (std::isnan(value)) return std::isnan(got);
  return real(cast(value - kMargin * slack, dtype)) <= got && got <= real(cast(value + kMargin * slack, dtype));
}

}  // namespace

Verdict check(const Tensor& got, const Expected& expected) {
  const std::int64_t count = element_count(got.shape);
  std::int64_t wrong = 0;
  std::int64_t undecided = 0;
  double largest = 0;
  std::string first;
  for (std::int64_t at = 0; at < count; ++at) {
    const Number ours = element(got, at);
    const Number value = element(expected.value, at);
    const Number stored = cast(value, got.dtype);
    const double slack = real(element(expected.slack, at));
    undecided += std::isinf(slack) ? 1 : 0;
    if (ours == stored) continue;
    if (const double gap = std::abs(real(ours) - real(stored)); std::isfinite(gap)) largest = std::max(largest, gap);
    if (!is_within(real(ours), real(value), slack, got.dtype) && wrong++ == 0) {
      first = fmt::format("[{}] is {:.9g}, not {:.9g} within {:.3g}", fmt::join(position(at, got.shape), ", "),
                          real(ours), real(value), kMargin * slack);
    }
  }
  if (wrong > 0) return {false, fmt::format("{} of {} elements are wrong; {}", wrong, count, first)};
  std::string account = fmt::format("largest difference {:.3g}", largest);
  if (undecided > 0) account += fmt::format("; {} of {} elements are too sensitive to check", undecided, count);
  return {true, account};
}

}  // namespace epifuse::cli
