// A program planned at every M of a range.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "emit/executable.h"
#include "export/export.h"
#include "export/sketch.h"
#include "ir/problem.h"

namespace epifuse::aot {

struct PlannedRows {
  /// The position of M in the range.
  std::int64_t row = 0;
  /// An index into `Survey::variants`, and the integers for its holes.
  std::size_t variant = 0;
  std::vector<std::int64_t> integers;
  /// For each slot: its bytes, and a bit for each slot that it may replace in place.
  std::vector<std::int64_t> bytes;
  std::vector<std::int64_t> may_be;
};

struct Variant {
  std::string label;
  /// A Sketch's.
  std::string text;
};

struct Survey {
  RowRange range;
  /// The problem at the example's M, and at another that the export serves, if there is one.
  std::shared_ptr<const Problem> example;
  std::shared_ptr<const Problem> other;
  /// In order, and only for the Ms at which the operands fit the program. Never empty.
  std::vector<PlannedRows> rows;
  std::vector<Variant> variants;
  /// By `kernel_symbol`.
  std::map<std::string, KernelLaunch> kernels;
};

Survey survey(const Function& function, const ExportRequest& request);

}  // namespace epifuse::aot
