// The numbers that visitors read: those that the caller passes, and those that the entry computes from them and from
// the sizes.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "emit/cutlass/epilogue.h"
#include "emit/host_numbers.h"

namespace epifuse::evt {

class NumberFields {
 public:
  /// Gives a name like `wish` that no other field has.
  using Namer = std::function<std::string(std::string_view wish)>;

  /// Fills in `epilogue.numbers` and `epilogue.computation`. The epilogue's sizes must be set before the first `add`.
  NumberFields(const Problem& problem, std::span<const std::string> parameters, Epilogue& epilogue, Namer namer);

  /// The position in `epilogue.numbers` of a Number node's value.
  int add(const Node& node);

 private:
  int argument_field(int step, bool is_read_as_float);
  std::string supply(int step);
  std::string size_expression(std::int64_t size, unsigned extents);

  std::span<const NumberStep> steps_;
  std::vector<Number> values_;
  std::span<const std::string> parameters_;
  Epilogue& epilogue_;
  Namer namer_;
  HostNumberPrinter printer_;
  std::map<int, int> arguments_;
  std::map<std::pair<int, DType>, int> computed_;
  /// The Extents that the entry holds to the example's.
  unsigned fixed_ = 0;
};

}  // namespace epifuse::evt
