#include "cpu/compute.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <type_traits>

#include "cpu/parallel.h"
#include "cpu/views.h"
#include "ir/types.h"

namespace epifuse::cpu {
namespace {

constexpr int kMostOperands = Walk::kMostTensors - 1;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class Wide>
constexpr DType kTypeOf = std::is_same_v<Wide, double> ? DType::Float64 : DType::Int64;

/// Cuts to one element each dim along which no operand changes, so that work on a broadcast value is done once.
void drop_repeats(std::span<Array> operands) {
  for (std::size_t dim = 0; dim < operands[0].shape.size(); ++dim) {
    if (std::ranges::any_of(operands, [&](const Array& operand) { return operand.strides[dim] != 0; })) continue;
    for (Array& operand : operands) operand.shape[dim] = std::min<std::int64_t>(operand.shape[dim], 1);
  }
}

template <class Wide>
void apply(Wide (*function)(const Wide*), const std::vector<Array>& operands, const Array& result) {
  std::vector<const Tensor*> tensors{&result};
  for (const Array& operand : operands) tensors.push_back(&operand);
  const Walk walk(tensors);
  parallel_for(walk.size(), kGrain, [&](std::int64_t begin, std::int64_t end) {
    // An element's operands lie side by side, and its result takes the first one's place.
    std::array<Wide, Walk::kLongestRun * kMostOperands> run;
    walk.for_each_run(begin, end, [&](const Walk::Offsets& offsets, std::int64_t count) {
      for (std::size_t operand = 0; operand < operands.size(); ++operand) {
        convert(walk.source(operand + 1, offsets), {&run[operand], kTypeOf<Wide>, kMostOperands}, count);
      }
      for (Wide* at = run.data(); at != run.data() + count * kMostOperands; at += kMostOperands) *at = function(at);
      convert({run.data(), kTypeOf<Wide>, kMostOperands}, walk.target(0, offsets), count);
    });
  });
}

/// The elements that make one result of a reduction.
struct Group {
  const Walk& walk;
  std::int64_t begin;
  std::int64_t end;

  template <class Wide, class Combine>
  [[nodiscard]] Wide fold(Wide total, const Combine& combine) const {
    std::array<Wide, Walk::kLongestRun> run;
    walk.for_each_run(begin, end, [&](const Walk::Offsets& offsets, std::int64_t count) {
      convert(walk.source(0, offsets), {run.data(), kTypeOf<Wide>}, count);
      total = std::accumulate(run.begin(), run.begin() + count, total, combine);
    });
    return total;
  }

  template <class Wide>
  [[nodiscard]] Wide fold(Wide start, Op op) const {
    const OpInfo& row = info(op);
    return fold(start, [&](Wide total, Wide next) {
      const std::array operands{total, next};
      if constexpr (std::is_same_v<Wide, double>) {
        return row.on_floats(operands.data());
      } else {
        return row.on_integers(operands.data());
      }
    });
  }
};

double sum_exp(const Group& group, double largest) {
  return group.fold(0.0, [&](double total, double next) { return total + std::exp(next - largest); });
}

double log_sum_exp(const Group& group) {
  const double largest = group.fold(-kInfinity, Op::Maximum);
  return std::isfinite(largest) ? largest + std::log(sum_exp(group, largest)) : largest;
}

template <class Wide>
Number reduce_group(Reduction reduction, const Group& group) {
  using Limits = std::numeric_limits<Wide>;
  switch (reduction) {
    case Reduction::Sum:
      return group.fold(Wide{0}, Op::Add);
    case Reduction::Max:
      return group.fold(Limits::has_infinity ? -Limits::infinity() : Limits::min(), Op::Maximum);
    case Reduction::Min:
      return group.fold(Limits::has_infinity ? Limits::infinity() : Limits::max(), Op::Minimum);
    case Reduction::SumExp:
      return sum_exp(group, group.fold(-kInfinity, Op::Maximum));
    case Reduction::LogSumExp:
      break;
  }
  return log_sum_exp(group);
}

}  // namespace

Array pointwise(const Node& node, std::vector<Array> operands) {
  drop_repeats(operands);
  const Array result = allocate(node.dtype, operands[0].shape);
  const DType dtype = operands.back().dtype;
  if (is_floating(dtype)) {
    apply(info(node.op).on_floats, operands, result);
  } else {
    apply(on_integers(node.op, dtype), operands, result);
  }
  return expand(result, node.shape);
}

Array cast(const Node& node, Array operand) {
  const DType dtype = node.target;
  if (operand.dtype == dtype && bytes_of(dtype) > 1) return operand;  // A cast to fp8 makes infinities finite.
  drop_repeats({&operand, 1});
  return expand(copy_as(operand, dtype), node.shape);
}

Array reduce(const Node& node, const Array& operand) {
  std::vector<int> order(node.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [&](int dim) { return !std::ranges::binary_search(node.dims, dim); });
  const Array grouped = permute(operand, order);
  const Walk walk({&grouped});

  Array result = allocate(node.dtype, node.shape);
  const std::int64_t groups = element_count(node.shape);
  const std::int64_t length = groups == 0 ? 0 : walk.size() / groups;
  const auto reduce_one = is_floating(node.dtype) ? reduce_group<double> : reduce_group<std::int64_t>;
  parallel_for(groups, ceil_div(kGrain, length + 1), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t group = begin; group < end; ++group) {
      const Number total = reduce_one(node.reduction, {walk, group * length, (group + 1) * length});
      store_number(element_at(result, group), result.dtype, total);
    }
  });
  return result;
}

}  // namespace epifuse::cpu
