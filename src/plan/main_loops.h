// The table of main loops. The planner and the printers know of a main loop only what its row says.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "epifuse/options.h"
#include "ir/product.h"
#include "plan/gpu.h"

namespace epifuse {

/// The rows of one wgmma.
constexpr int kAtomRows = 64;
constexpr int kWarpgroupWarps = 4;

struct TileShape {
  /// The consumer warpgroups. Each holds `atoms` times 64 rows of the tile.
  int warpgroups = 2;
  int atoms = 1;
  int columns = 256;
  /// The warpgroups take tiles in turn, instead of sharing each.
  bool is_ping_pong = false;
  int blocks_per_sm = 1;
  /// For a main loop that swaps its operands: each warpgroup multiplies all of the tile's rows by a part of its
  /// columns, rather than its own rows by all columns.
  bool parts_columns = false;

  [[nodiscard]] int warpgroups_in_tile() const { return is_ping_pong ? 1 : warpgroups; }
  [[nodiscard]] int rows() const { return warpgroups_in_tile() * atoms * kAtomRows; }
  /// A team is the warpgroups that multiply the same rows.
  [[nodiscard]] int team_warpgroups() const { return parts_columns ? warpgroups_in_tile() : 1; }
  [[nodiscard]] int team_rows() const { return team_warpgroups() * atoms * kAtomRows; }
  [[nodiscard]] int warps() const { return warpgroups * kWarpgroupWarps; }
  /// The most that each thread of a warpgroup can have, once the producer has given up its own.
  [[nodiscard]] int most_registers() const {
    if (blocks_per_sm > 2) return blocks_per_sm > 3 ? 96 : 128;
    return warpgroups > 2 ? 160 : 240;
  }
};

/// A kernel that runs main loops: `kernels/NAME.cuh`.
struct Skeleton {
  std::string_view name;
  /// Whether operands, and the epilogue's tensors, move by TMA. Only then can blocks form clusters.
  bool has_tma = false;
  /// Whether a producer fills the ring while the consumers run epilogues. If not, the consumers fill it themselves: the
  /// epilogue then takes over the ring's memory, and the main loop has no registers to spare.
  bool is_warp_specialised = false;
};

/// A class template of the kernel, and the header in `kernels/` that defines it.
struct DeviceClass {
  std::string_view header;
  std::string_view name;
};

/// What wgmma takes for its A. Only that operand can come from registers or be sparse, so for such a B the main loop
/// swaps the two, and transposes its sums back (kernels/swapped_sums.cuh).
enum class WgmmaA : std::uint8_t {
  Rows,       ///< the product's A
  Registers,  ///< its B, from registers
  Sparse,     ///< its B, which is 2:4 sparse
};

struct MainLoop {
  Skeleton skeleton;
  /// Whether it can multiply operands of this type. The first row that can is taken.
  bool (*takes)(DType dtype, const Options& options) = nullptr;
  /// Whether its producer picks rows from a table. It then takes only products that have one.
  bool gathers_rows = false;
  /// It takes the products that have BlockScales, and only those.
  bool scales_blocks = false;
  /// Whether those rows are an operand's K, rather than A's rows.
  bool gathers_along_k = false;

  /// How a stage is filled, and how it is multiplied. Only a warp-specialised skeleton has a producer.
  DeviceClass producer;
  DeviceClass multiplier;
  /// What each of the producer's threads needs, if several warps take part; 0 if one thread does it all.
  int producer_registers = 0;

  std::span<const TileShape> tiles;
  /// The bytes of each row of A that a step covers.
  int step_bytes = 128;
  /// The most columns of one wgmma; a wider tile is multiplied in halves. 0 if it uses no wgmma.
  int widest_wgmma = 0;
  /// Whether it holds a second set of accumulators.
  bool has_fresh_sums = false;
  /// Whether it needs fp8 operands repacked as float16, which holds both kinds exactly.
  bool widens_fp8 = false;
  /// How long its multiplications take on an H100, as a multiple of plain wgmma's on as many bytes of K.
  double slowness = 1;
  WgmmaA wgmma_a = WgmmaA::Rows;

  [[nodiscard]] bool swaps() const { return wgmma_a != WgmmaA::Rows; }
};

/// Throws a DeviceError if the options ask for a back end that the GPU lacks. With `has_sparse_b`, the main loop may
/// be one that reads B as sparse weights.
const MainLoop& choose_main_loop(const Product& product, const GpuFacts& gpu, const Options& options,
                                 bool has_sparse_b);

/// The main loop that decodes narrow weights in registers, for a GPU that `choose_main_loop` gives wgmma.
const MainLoop& decoding_main_loop();

/// Which tiles a block takes. Every main loop works with each scheduler.
DeviceClass scheduler_for(Ragged ragged);

/// The type that `main_loop` multiplies an operand in.
DType multiplied_type(const MainLoop& main_loop, DType dtype);

}  // namespace epifuse
