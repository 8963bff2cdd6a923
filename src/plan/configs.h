// The choices that the cost model and the tuner make.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/analysis.h"

namespace epifuse {

/// Set aside for barriers and the like.
constexpr int kBarrierBytes = 1024;

struct Config : TileShape {
  /// The rows of A that a stage holds: the tile's, or fewer if A has no more. Groups of rows are cut into so many.
  int loaded_rows = 0;
  /// A stage holds a step of A, and then of B.
  int a_bytes = 0;
  int stage_bytes = 0;
  int stages = 0;
  /// The shared memory through which swapped sums are transposed.
  int transposing_bytes = 0;
  /// The tiles of a cluster, one or two. Those side by side load A together, and those one above the other B.
  int cluster_rows = 1;
  int cluster_columns = 1;
  /// How many ways K is split for the tiles that do not fill a wave.
  int splits = 1;
  /// Whether each SM gets only half of the blocks that fit on it. The next kernel then starts up beside this one.
  bool is_halved = false;

  [[nodiscard]] int own_blocks_per_sm() const { return is_halved ? blocks_per_sm / 2 : blocks_per_sm; }
  [[nodiscard]] int cluster() const { return cluster_rows * cluster_columns; }
};

/// Whether the main loop decodes, and is bound by memory even on half of each SM. That of 4-bit weights is bound by its
/// instructions: after a kernel that fills the GPU, its few blocks would crowd onto the first free SMs.
bool can_spare_half(const Analysis& analysis);

/// "128x192-pingpong-s4-shareB". Tuning records hold these, so a label must keep its meaning.
std::string label_of(const Analysis& analysis, const Config& config);

/// The shared memory that the ring leaves to the epilogue.
int staging_bytes(const Analysis& analysis, const Config& config);

/// The columns of each of a segment's taps in a tile, or 0 if they do not fit.
int tap_width(const GemmLayout& layout, std::size_t segment, int tile_columns);

/// Every configuration that can run the problem. Never empty.
std::vector<Config> offered_configs(const Analysis& analysis);

}  // namespace epifuse
