// All of a program's products as one block matrix, which one GEMM kernel multiplies.
//
//   [ A0 A1 ] @ [ B00 B01 ]     Each row of B is a stretch of K, and each column a block.
//               [ B10 B11 ]
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "epifuse/tensor.h"
#include "ir/buffer.h"
#include "ir/graph.h"

namespace epifuse {

/// The widest tile, and so the most columns of the product that can meet in one.
constexpr int kWidestTile = 256;

/// What a grouped product cuts into groups, whose ends are known only on the device.
enum class Ragged : std::uint8_t {
  None,
  Rows,  ///< [M, K] by [groups, K, N]: each group of rows has a B of its own, and rows past the last group are zero
  K,     ///< [M, K] by [K, N], giving [groups, M, N]: each batch sums over its own group of K
};

/// For a MatMul.
Ragged ragged_axis(const Node& product);

/// The elements of K, and the most rows or columns, that share one of the BlockScales.
constexpr int kScaleBlock = 128;

/// A MatMul's operands that are BlockScales: A's and B's, or none.
std::span<const NodeId> block_scales_of(const Node& product);
/// How many of an operand's rows or columns, of which it has `lines`, share each of its BlockScales.
int lines_per_scale(const Shape& scales, std::int64_t lines);

/// An A, [batch..., M, K], or a B, [batch..., K, N], with stride 0 where a batch broadcasts. `data` is its buffer's.
struct Factor : Tensor {
  /// An input, or the Workspace buffer that is numbered as in `Product::computed`.
  Buffer buffer;
  /// In elements.
  std::int64_t offset = 0;
  /// For a B that is computed: its value, which a main loop may decode for itself.
  std::optional<NodeId> node;

  /// The address of the first element, as far as alignment goes.
  [[nodiscard]] std::uintptr_t address() const;
};

/// A value that a sweep writes to the workspace before the GEMM.
struct ComputedFactor {
  NodeId node = 0;
  DType dtype = DType::Float32;
  Shape strides;
  std::int64_t elements = 0;

  bool operator==(const ComputedFactor&) const = default;
};

/// What a stretch's fp8 factors are multiplied by. Each is float32 [groups..., lines, K / 128], where `lines` is the
/// number of A's rows or B's columns, or that divided by 128. Both quotients are rounded up. A product with these has
/// no batches, and no groups of K.
struct BlockScales {
  Factor a;
  std::vector<std::optional<Factor>> b;
};

/// A stretch of K: one A, and what each block multiplies it by, if anything.
struct Stretch {
  Factor a;
  std::vector<std::optional<Factor>> b;
  /// All stretches have them, or none.
  std::optional<BlockScales> scales;

  [[nodiscard]] std::int64_t k() const { return a.shape.back(); }
  /// The first B that there is.
  [[nodiscard]] const Factor& any_b() const;
};

/// What becomes of one block's sums over some stretches.
struct Scaling {
  /// If the block has no B in them, its sums are dropped.
  bool is_kept = true;
  /// Has the block's shape and type, and does not depend on a product.
  std::optional<NodeId> scale;

  bool operator==(const Scaling&) const = default;
};

/// Neighbouring stretches whose sums are scaled together. The product is the sum of its subtotals.
struct Subtotal {
  /// One past its last stretch.
  int end = 0;
  /// For each block.
  std::vector<Scaling> scalings;

  [[nodiscard]] bool is_scaled() const;
};

/// An operand whose ragged axis is rows picked from a table. It is a computed factor too, for the main loops that
/// cannot pick them.
struct GatheredRows {
  Factor table;
  /// An int32 or int64 vector, each of whose elements must be at least `least`. A negative one counts from the end.
  Factor indices;
  std::int64_t least = 0;
  /// Only with ragged K can it be B rather than A.
  bool is_b = false;
};

/// A sparse weight's metadata comes in panels, each of which has a bit for each of this many elements of a row.
constexpr int kPanelK = 128;
constexpr int kPanelBytes = kPanelK / 8;

/// Metadata in another library's layout. Each bit of a row's number, or of a four's, moves its nibble by that bit's
/// step.
struct SteppedMetadata {
  /// A contiguous vector.
  Factor bytes;
  Shape row_steps;
  Shape four_steps;
};

/// A 2:4 sparse weight, [N, K], as TMA can read it.
struct SparseWeight {
  /// [N, K / 2].
  Factor values;
  /// [panels, N, kPanelBytes], contiguous in its last two dims.
  Factor metadata;
  /// What that is computed from, if the main loop may be able to read this instead.
  std::optional<SteppedMetadata> stepped;
};

struct Product {
  /// [batch..., M].
  Shape rows;
  /// Block i has the columns from `block_starts[i]` up to `block_starts[i + 1]`.
  Shape block_starts = {0};
  std::vector<Stretch> stretches;
  /// Only the last can be unscaled.
  std::vector<Subtotal> subtotals;
  std::vector<ComputedFactor> computed;
  /// Those of them that are Bs unpacked from a sparse weight, by their numbers. Only with one stretch, and no groups.
  std::map<int, SparseWeight> sparse;
  /// Every product allows what `Options::fast_accum` does.
  bool fast_accum = false;
  Ragged ragged = Ragged::None;
  /// If it is ragged: one past each group's last row or k, as an int32 vector.
  Factor ends;
  /// Only for a grouped product with one stretch.
  std::optional<GatheredRows> gathered;

  [[nodiscard]] std::int64_t m() const { return rows.back(); }
  [[nodiscard]] std::int64_t n() const { return block_starts.back(); }
  [[nodiscard]] std::int64_t k() const;
  [[nodiscard]] std::int64_t groups() const { return ends.shape[0]; }
  [[nodiscard]] DType a_type() const { return stretches[0].a.dtype; }
  [[nodiscard]] DType b_type() const { return stretches[0].any_b().dtype; }
  [[nodiscard]] bool has_block_scales() const { return stretches[0].scales.has_value(); }

  [[nodiscard]] int blocks() const { return static_cast<int>(block_starts.size()) - 1; }
  [[nodiscard]] std::int64_t block_width(int block) const { return block_starts[block + 1] - block_starts[block]; }
  [[nodiscard]] int block_at(std::int64_t column) const;
  /// Each stretch's A and then its Bs, and last what else the main loop may read.
  [[nodiscard]] std::vector<const Factor*> factors() const;
  [[nodiscard]] bool multiplies(Buffer buffer) const;

  /// Whether it is a single `a @ b` of inputs or views of them.
  [[nodiscard]] bool is_plain() const;
};

/// The one stretch of a plain product. For any other, throws an OperandError which says that `user` cannot take it.
const Stretch& plain_stretch(const Product& product, std::string_view user);

/// "bfloat16[64, 32] @ bfloat16[32, 128]", with " | " between blocks and " + " between stretches.
std::string describe(const Product& product);

}  // namespace epifuse
