// The choices that make a CUTLASS kernel, beside its program.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "epifuse/error.h"
#include "epifuse/options.h"

namespace epifuse::evt {

enum class Schedule : std::uint8_t { Cooperative, PingPong, StreamK };

/// A tile is 128 bytes deep along K.
struct Config {
  static constexpr int kSubtileN = 32;

  int tile_m = 128;
  int tile_n = 128;
  int cluster_m = 2;
  int cluster_n = 1;
  Schedule schedule = Schedule::PingPong;
  bool fast_accum = false;

  /// Whether both teams of consumers share one tile, as they do under stream-K too.
  [[nodiscard]] bool is_cooperative() const { return schedule != Schedule::PingPong; }
  /// The epilogue works through a tile in subtiles.
  [[nodiscard]] int subtile_m() const { return is_cooperative() ? 128 : 64; }
};

/// `choices` is like "tile=128x256,cluster=2x1,schedule=cooperative", and any may be left out. The defaults depend on
/// no size, since every new configuration costs a long build. Throws an Error for choices that CUTLASS would reject.
Config make_config(std::string_view choices, DType operands, const Options& options);

/// In the form that `make_config` reads.
std::string describe(const Config& config);

}  // namespace epifuse::evt
