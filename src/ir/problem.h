// A graph together with the memory that it runs on.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "epifuse/tensor.h"
#include "ir/graph.h"

namespace epifuse {

/// The operands of `a @ b` in one form: [batch..., M, K] and [batch..., K, N], with stride 0 where a batch broadcasts.
struct Product {
  Tensor a;
  Tensor b;
  /// The shape that `a @ b` has in PyTorch, which lacks M or N when an operand is 1-D.
  Shape shape;

  [[nodiscard]] std::int64_t m() const { return a.shape[a.shape.size() - 2]; }
  [[nodiscard]] std::int64_t n() const { return b.shape.back(); }
  [[nodiscard]] std::int64_t k() const { return a.shape.back(); }
};

/// Throws an OperandError unless the two can be multiplied.
Product make_product(const Tensor& a, const Tensor& b);

/// Compilation reads a tensor's `data` only for its remainder by this, so its results serve any call with these
/// layouts.
constexpr int kAlignment = 16;

struct Problem {
  Graph graph;
  Product product;
  /// With defaults filled in.
  std::vector<Input> inputs;
  /// One for each of `graph.outputs`: the caller's tensor, or the layout of a fresh one.
  std::vector<Tensor> outputs;
  /// Which of them are the caller's. Only these can share memory with an input.
  std::set<int> given_outputs;
};

}  // namespace epifuse
