// Fits one segment's epilogue into the shared memory that the ring leaves.
#pragma once

#include <vector>

#include "plan/configs.h"

namespace epifuse {

struct PlacedBox {
  const Transfer* transfer = nullptr;
  /// In its slot.
  int offset = 0;
};

struct PlacedVector {
  CellId cell = 0;
  /// Among its warpgroup's vectors.
  int offset = 0;
};

struct Staging {
  int tap_width = 0;
  /// The columns that pass through a slot together, and those that one round of the epilogue covers: a window or a
  /// chunk.
  int chunk_columns = 0;
  int span_columns = 0;
  std::vector<PlacedBox> boxes;
  int slot_bytes = 0;
  /// What TMA delivers to a slot for one chunk.
  int fetched_bytes = 0;
  /// Whether an output takes an input's place in the slot.
  bool overwrites = false;
  /// How many columns before their use a chunk's inputs and vectors are read into registers.
  int read_ahead = 0;
  std::vector<PlacedVector> vectors;
  int vector_bytes = 0;
  /// Whether the loops over spans, and over a fragment's cells, stay loops, to keep the code small.
  bool rolls_spans = false;
  bool rolls_cells = false;
};

struct StagingPlan {
  std::vector<Staging> segments;
  /// Each warp has `slots` of the largest segment's size, and each warpgroup room for the largest segment's vectors.
  int slots = 1;
  int slot_bytes = 0;
  int vector_bytes = 0;
  bool uses_tma = false;
};

/// The registers of a thread that neither the accumulators nor the skeleton hold.
int spare_registers(const Config& config);

StagingPlan plan_staging(const Analysis& analysis, const GemmLayout& layout, const Config& config);

}  // namespace epifuse
