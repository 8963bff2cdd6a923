// The pass that makes a program's products one block matrix.
#pragma once

#include <span>

#include "ir/graph.h"
#include "ir/product.h"

namespace epifuse {

struct Joined {
  /// Has a Block for each block of `product` that it uses, and no MatMul.
  Graph graph;
  Product product;
};

/// Products with one A become blocks side by side, and a sum of products becomes stretches of K. Only the order of
/// float32 sums changes. Throws a ProgramError for products that differ in their rows or types.
Joined join_products(const Graph& written, std::span<const Input> inputs);

}  // namespace epifuse
