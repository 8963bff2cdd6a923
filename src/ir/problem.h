// A graph together with the memory that it runs on.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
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
  /// A's later columns, if `a` has only the first ones.
  std::optional<Tensor> a_tail;

  [[nodiscard]] std::int64_t m() const { return a.shape[a.shape.size() - 2]; }
  [[nodiscard]] std::int64_t n() const { return b.shape.back(); }
  [[nodiscard]] std::int64_t k() const { return b.shape[b.shape.size() - 2]; }
};

/// One step of a main loop covers this much of K. A's tail starts between two.
constexpr int kStepBytes = 128;

/// Throws an OperandError unless they can be multiplied.
Product make_product(const Tensor& a, const Tensor& b, const std::optional<Tensor>& a_tail = std::nullopt);

/// "bfloat16[64, 32] @ bfloat16[32, 128]".
std::string describe(const Product& product);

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
  /// One for each of `inputs`.
  std::vector<std::string> input_names;
};

}  // namespace epifuse
