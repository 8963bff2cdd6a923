// The choices that the cost model and the tuner make.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/survey.h"

namespace epifuse {

constexpr int kSlabRows = 64;
constexpr int kTeamWarps = 4;
/// Set aside for barriers and the like.
constexpr int kBarrierBytes = 1024;

struct Config {
  /// A team is four warps, and holds `slabs` times 64 rows of the tile.
  int teams = 2;
  int slabs = 1;
  int columns = 256;
  /// The teams take tiles in turn, instead of sharing each.
  bool is_ping_pong = false;
  int blocks_per_sm = 1;
  /// The rows of A that a stage holds: the tile's, or fewer if A has no more.
  int loaded_rows = 0;
  int stages = 0;
  /// The tiles of a cluster, one or two. Those side by side load A together, and those one above the other B.
  int cluster_rows = 1;
  int cluster_columns = 1;
  /// How many ways K is split for the tiles that do not fill a wave.
  int parts = 1;

  [[nodiscard]] int teams_in_tile() const { return is_ping_pong ? 1 : teams; }
  [[nodiscard]] int rows() const { return teams_in_tile() * slabs * kSlabRows; }
  [[nodiscard]] int warps() const { return teams * kTeamWarps; }
  /// The most that each thread of a team can have, once the producer has given up its own.
  [[nodiscard]] int most_registers() const { return teams > 2 ? 160 : 240; }
  [[nodiscard]] int cluster() const { return cluster_rows * cluster_columns; }
  [[nodiscard]] int stage_bytes() const { return (loaded_rows + columns) * kStepBytes; }
};

/// "128x192-pingpong-s4-shareB". Tuning records hold these, so a label must keep its meaning.
std::string label_of(const Survey& survey, const Config& config);

/// The shared memory that the ring leaves to the epilogue.
int staging_bytes(const Survey& survey, const Config& config);

/// The columns of each of a segment's taps in a tile, or 0 if they do not fit.
int tap_width(const PassSurvey& pass, std::size_t segment, int tile_columns);

/// Every configuration that can run the problem. Never empty.
std::vector<Config> offered_configs(const Survey& survey);

}  // namespace epifuse
