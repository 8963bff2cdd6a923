// The last step of `join_products`: where in memory each operand is.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/graph.h"
#include "ir/product.h"

namespace epifuse {

/// The operands on one side of the products, all As or all Bs, in order. A view of an input is read in place, and any
/// other value is added to `computed`. `k_from_end` is 1 for As and 2 for Bs. With `is_k_ragged`, factors of 16 bits
/// are made contiguous along M or N.
std::vector<Factor> find_factors(const Graph& graph, std::span<const Input> inputs, const std::vector<NodeId>& operands,
                                 DType dtype, int k_from_end, bool is_k_ragged, std::vector<ComputedFactor>& computed);

/// The same for a vector of integers, or for block scales, which may have any strides.
Factor find_vector(const Graph& graph, std::span<const Input> inputs, NodeId vector,
                   std::vector<ComputedFactor>& computed);

/// Fills `product.sparse`. Values or metadata that TMA cannot read in place are added to `product.computed`.
void find_sparse_weights(const Graph& graph, std::span<const Input> inputs, Product& product);

/// What the matrix `a` picks its rows from, if that is an input whose rows can be copied 16 bytes at a time.
std::optional<GatheredRows> find_gathered_rows(const Graph& graph, std::span<const Input> inputs, NodeId a, DType dtype,
                                               std::vector<ComputedFactor>& computed);

}  // namespace epifuse
