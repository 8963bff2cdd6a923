// The graph's numbers as C. What depends on a run-time argument is computed, and the rest is looked up by M.
#pragma once

#include <string>
#include <vector>

#include "emit/executable.h"
#include "emit/host_numbers.h"
#include "export/sketch.h"
#include "ir/problem.h"

namespace epifuse::aot {

/// Whether the input is a number that the caller passes. One that shaped the graph is fixed by the export.
bool is_run_time_number(const Problem& problem, int input);

class NumberPrinter {
 public:
  explicit NumberPrinter(const Problem& problem);

  /// Adds the statements that compute the number, and that return an error where Python would raise one.
  void compute(const NumberSpec& spec, Sketch& sketch);
  /// Adds the statement that stores a computed number at `offset` of the parameters.
  void put(int offset, const NumberSpec& spec, Sketch& sketch) const;

 private:
  const Problem& problem_;
  /// At the example's arguments, which show each step's type.
  std::vector<Number> values_;
  /// Whether each step depends on a run-time argument.
  std::vector<bool> varies_;
  HostNumberPrinter printer_;
};

}  // namespace epifuse::aot
