// The graph's numbers as C. What depends on a run-time argument is computed, and the rest is looked up by M.
#pragma once

#include <string>
#include <vector>

#include "emit/executable.h"
#include "export/sketch.h"
#include "ir/problem.h"

namespace epifuse::aot {

/// Whether the input is a number that the caller passes. One that shaped the graph is fixed by the export.
bool is_run_time_number(const Problem& problem, int input);

class NumberPrinter {
 public:
  explicit NumberPrinter(const Problem& problem);

  /// Adds the statements that store the number at `offset` of the parameters. Throws an Error if C cannot compute it.
  void put(int offset, const NumberSpec& spec, Sketch& sketch);

 private:
  void declare(int step, Sketch& sketch);
  [[nodiscard]] std::string expression(int step) const;

  const Problem& problem_;
  const std::vector<NumberStep>& steps_;
  /// At the example's arguments, which show each step's type.
  std::vector<Number> values_;
  std::vector<bool> varies_;
  std::vector<bool> is_double_;
  std::vector<bool> declared_;
};

}  // namespace epifuse::aot
