// How the main loop reads 2:4 sparse weights where they lie, in place of their unpacked copies.
#pragma once

#include "plan/operands.h"

namespace epifuse {

/// The bytes that a step holds of each column: its kept values, and then the panel of metadata that covers them.
constexpr int kSparseValueBytes = 64;
constexpr int kSparseStepBytes = kSparseValueBytes + kPanelBytes;

/// Whether every B is whole rows of a sparse weight, and each tile's columns are runs of neighbouring rows.
bool can_multiply_sparse(const Problem& problem, const Cells& cells);

/// The cells, less the sweeps that unpack those weights.
Cells without_unpacking_sweeps(const Product& product, Cells cells);

OperandPlan plan_sparse_b(const Product& product, const Gemm& lowered);

}  // namespace epifuse
