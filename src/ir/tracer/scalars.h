// Records arithmetic on Python numbers as a NumberProgram, and folds what depends on the text alone.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "ir/numbers.h"
#include "ir/tracer/value.h"

namespace epifuse::tracer {

/// Steps are shared by where they come from and never by a size's value, so their numbering does not follow the sizes.
class Scalars {
 public:
  explicit Scalars(NumberProgram& program) : program_(program) {}

  Scalar argument(int input, const Number& value);
  Scalar size(const Traced& tensor, int dim);
  /// Throws an ArithmeticError where Python would raise.
  Scalar apply(Op op, const std::vector<Scalar>& operands);
  /// The value, for a use that shapes the graph: the trace then holds only for these values of its arguments.
  Number pin(const Scalar& scalar);
  /// The step of each size that was read, by node and dim.
  [[nodiscard]] const std::map<std::pair<NodeId, int>, int>& sizes() const { return sizes_; }

 private:
  int add(NumberStep step);
  int step_of(const Scalar& scalar);

  NumberProgram& program_;
  std::map<int, Number> unpinned_;
  std::map<std::pair<NodeId, int>, int> sizes_;
  std::map<std::pair<std::size_t, std::uint64_t>, int> literals_;
  std::map<std::pair<Op, std::vector<int>>, int> results_;
};

}  // namespace epifuse::tracer
