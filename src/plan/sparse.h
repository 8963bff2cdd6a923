// How the main loop reads 2:4 sparse weights where they lie, in place of their unpacked copies.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "plan/operands.h"

namespace epifuse {

/// The bytes that a step holds of each column: its kept values, and then the panel of metadata that covers them.
constexpr int kSparseValueBytes = 64;
constexpr int kSparseStepBytes = kSparseValueBytes + kPanelBytes;

constexpr int kMetadataTileRows = 64;

/// Stepped metadata as the main loop reads it: in contiguous tiles of 64 rows by `k`, which is one wgmma's.
struct MetadataTiles {
  /// Within a warp's 16 rows of a tile.
  Shape row_steps;
  Shape four_steps;
  std::int64_t k = 0;
  /// Along K, and then along N.
  std::array<std::int64_t, 2> counts{};
  std::array<std::int64_t, 2> byte_strides{};
};

/// Nothing if the weight's metadata does not lie in such tiles.
std::optional<MetadataTiles> metadata_tiles(const SparseWeight& weight);

/// Whether every B is whole rows of a sparse weight, and each tile's columns are runs of neighbouring rows.
bool can_multiply_sparse(const Problem& problem, const Cells& cells);

/// The cells, less the sweeps that unpack those weights.
Cells without_unpacking_sweeps(const Product& product, Cells cells);

OperandPlan plan_sparse_b(const Product& product, const Cells& cells, const Gemm& lowered);

}  // namespace epifuse
