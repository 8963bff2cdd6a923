// The choices that the cost model and the tuner make.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/analysis.h"

namespace epifuse {

/// The rows of one wgmma.
constexpr int kAtomRows = 64;
constexpr int kWarpgroupWarps = 4;
/// Set aside for barriers and the like.
constexpr int kBarrierBytes = 1024;

struct Config {
  /// The consumer warpgroups. Each holds `atoms` times 64 rows of the tile.
  int warpgroups = 2;
  int atoms = 1;
  int columns = 256;
  /// The warpgroups take tiles in turn, instead of sharing each.
  bool is_ping_pong = false;
  int blocks_per_sm = 1;
  /// The rows of A that a stage holds: the tile's, or fewer if A has no more.
  int loaded_rows = 0;
  int stages = 0;
  /// The tiles of a cluster, one or two. Those side by side load A together, and those one above the other B.
  int cluster_rows = 1;
  int cluster_columns = 1;
  /// How many ways K is split for the tiles that do not fill a wave.
  int splits = 1;

  [[nodiscard]] int warpgroups_in_tile() const { return is_ping_pong ? 1 : warpgroups; }
  [[nodiscard]] int rows() const { return warpgroups_in_tile() * atoms * kAtomRows; }
  [[nodiscard]] int warps() const { return warpgroups * kWarpgroupWarps; }
  /// The most that each thread of a warpgroup can have, once the producer has given up its own.
  [[nodiscard]] int most_registers() const { return warpgroups > 2 ? 160 : 240; }
  [[nodiscard]] int cluster() const { return cluster_rows * cluster_columns; }
  [[nodiscard]] int stage_bytes() const { return (loaded_rows + columns) * kStepBytes; }
};

/// "128x192-pingpong-s4-shareB". Tuning records hold these, so a label must keep its meaning.
std::string label_of(const Analysis& analysis, const Config& config);

/// The shared memory that the ring leaves to the epilogue.
int staging_bytes(const Analysis& analysis, const Config& config);

/// The columns of each of a segment's taps in a tile, or 0 if they do not fit.
int tap_width(const GemmLayout& layout, std::size_t segment, int tile_columns);

/// Every configuration that can run the problem. Never empty.
std::vector<Config> offered_configs(const Analysis& analysis);

}  // namespace epifuse
