// A lowered program: what one thread computes, and where each value is loaded and stored. No view is left in it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/buffer.h"
#include "ir/graph.h"
#include "ir/product.h"
#include "lower/affine.h"

namespace epifuse {

/// Each tap, and each window, takes a multiple of this many of a tile's columns.
constexpr int kFragmentSide = 16;
/// The most taps times stretches in one kernel. Each may cost a tensor map among its parameters.
constexpr std::size_t kMostBSources = 128;
/// Rows within a batch are counted in 32 bits.
constexpr std::int64_t kMostTiledRows = (std::int64_t{1} << 31) - 1;

/// Batches count as rows.
enum class Axis : std::uint8_t { Row, Column };

/// A position in the product is a mixed-radix number.
struct Digit {
  Axis axis = Axis::Row;
  std::int64_t size = 1;

  bool operator==(const Digit&) const = default;
};

using CellId = int;

enum class CellKind : std::uint8_t {
  // The variables of an Affine, each from 0 to `size` - 1.
  Digit,      ///< given by the thread's position, or by a Loop
  Quotient,   ///< `address` / `divisor`
  Remainder,  ///< `address` % `divisor`
  Clamp,      ///< `address`, moved into range
  Index,      ///< the operand, which counts from the end if negative; outside `least` to `size` - 1 it stops the kernel
  // Values.
  Position,   ///< `address` as an int64
  Sum,        ///< the product at tap `index`
  Load,       ///< `buffer` at `address`, where it has type `stored`
  Constant,   ///< `value`
  Number,     ///< the graph's number `index`
  Pointwise,  ///< `op`
  Cast,       ///< through `stored`
  Window,     ///< `reduction` over the operands, and if `across_window` over the segment's window digit too
  Loop,       ///< `reduction` of operand 1 while digit operand 0 counts to `size`, or over the slots of `buffer`
};

/// What a cell's value changes with, in a tile. A batch is not counted, since it is fixed within a tile.
struct Variation {
  bool rows = false;
  bool columns = false;

  bool operator==(const Variation&) const = default;
};

/// Scalar SSA. A field that the kind's comment does not name keeps its default.
struct Cell {
  CellKind kind = CellKind::Constant;
  DType dtype = DType::Int64;
  std::vector<CellId> operands;

  Op op = Op::Add;
  Reduction reduction = Reduction::Sum;
  bool across_window = false;
  DType stored = DType::Float32;
  Number value;
  int index = 0;
  Buffer buffer;
  /// Its variables are earlier cells.
  Affine address;
  std::int64_t size = 0;
  std::int64_t divisor = 1;
  std::int64_t least = 0;

  /// The user's name for the value, or empty.
  std::string name;
};

struct Store {
  Buffer buffer;
  DType dtype = DType::Float32;
  Affine address;
  CellId value = 0;
  /// The value is one for each window, and the window's first cell stores it.
  bool per_window = false;
};

struct Body {
  /// Operands come before their users.
  std::vector<Cell> cells;
  std::vector<Store> stores;
};

/// A warp's share of a reduction that tiles cannot finish. Temporary `buffer` is [slots, results], and a sweep reduces
/// its slots. How many there are depends on the tile, so the plan numbers them.
struct Partial {
  Buffer buffer;
  Reduction reduction = Reduction::Sum;
  CellId value = 0;
  bool per_window = false;
  Affine result;
  std::vector<int> reduced_digits;
  /// Whether a warp reduces all the rows, and all the columns, that it holds. Other reduced digits get slots.
  bool over_rows = false;
  bool over_columns = false;
  /// Partials of one buffer with the same `share` write the same slots, each for other results.
  int share = 0;
};

/// A Scaling of one tap's sums.
struct TapScaling {
  bool is_kept = true;
  std::optional<CellId> scale;
};

/// Columns of the product that have one epilogue. Its first cells are its digits.
struct Segment {
  /// Rows come before columns, and outer digits before inner ones.
  std::vector<Digit> digits;
  /// The columns of the product that one thread holds for each cell, in order: the gate and the value of a SwiGLU.
  std::vector<Affine> taps;
  /// A window is columns that stay inside a tile, and so can be reduced there. This is its digit, or -1.
  int window_digit = -1;
  Body body;
  std::vector<Partial> partials;
  /// For each subtotal, and each tap.
  std::vector<std::vector<TapScaling>> scalings;
  /// For each stretch, and each tap: where its columns start in its block's B, if there is one.
  std::vector<std::vector<std::optional<Affine>>> b_addresses;
};

/// Segments with the same rows: one GEMM kernel. Only a program that slices rows has more than one.
struct Gemm {
  std::vector<Segment> segments;
  /// Row digits from `first_tiled` on run down a tile, and those before it number the batches.
  int first_tiled = 0;
  int row_digits = 0;
  /// For each stretch, where a row starts in its A.
  std::vector<Affine> a_addresses;
  bool has_b_for_each_batch = false;
  /// The product's row, counted through all batches.
  Affine row;
};

/// Elements that are computed outside the tiles, one to a thread. Cell 0 is the element's number.
struct Sweep {
  std::int64_t elements = 0;
  Body body;
};

struct Temporary {
  DType dtype = DType::Float32;
  /// For partials, those of one slot.
  std::int64_t elements = 0;
};

struct Cells {
  /// Each inner list is one kernel.
  std::vector<std::vector<Sweep>> before;
  std::vector<Gemm> gemms;
  std::vector<std::vector<Sweep>> after;
  /// By the index of their Workspace buffers. The Product's computed factors come first.
  std::vector<Temporary> temporaries;
};

/// The cells that `cell` reads, as operands or through its address.
std::vector<CellId> dependencies(const Cell& cell);

/// What a reduction of `dtype` is carried in: nothing narrower than a register.
DType accumulator_type(DType dtype);
/// What a slot of a reduction's partials holds. SumExp's has two floats: a maximum, and the sum that is relative to it.
DType partial_type(const Node& reduce);

/// The tile columns that one of a segment's taps needs at the least.
int narrowest_tap(const Segment& segment);

}  // namespace epifuse
