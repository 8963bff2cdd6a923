#include "ir/tracer/block_scales.h"

#include <fmt/format.h>

#include <utility>

#include "ir/product.h"
#include "ir/tracer/functions.h"
#include "ir/types.h"

namespace epifuse::tracer {
namespace {

/// cuBLAS pads the blocks along K of a 128 x 128 scale to a multiple of this.
constexpr std::int64_t kPaddedBlocks = 4;

Traced transposed(Builder& b, const Traced& x) {
  std::vector<int> dims = all_dims(x.rank());
  std::swap(dims.rbegin()[0], dims.rbegin()[1]);
  return b.permute(x, dims);
}

}  // namespace

BlockScaledProduct::BlockScaledProduct(const Call& call, std::optional<Traced> ends)
    : call_(call), builder_(call.builder()), ends_(std::move(ends)) {
  const Traced a = call.tensor(0);
  const Traced b = call.tensor(1);
  if (!is_fp8(a.eager) || a.rank() < 2 || b.rank() < (ends_ ? 3 : 2)) {
    builder_.mismatch(
        fmt::format("block scales need matrices of float8, whole or in groups of rows, but {}() has {} "
                    "and {}",
                    call.name(), epifuse::describe(a.eager, a.shape), epifuse::describe(b.eager, b.shape)),
        {a, b});
  }
  blocks_ = ceil_div(a.shape.back(), kScaleBlock);
}

Shape BlockScaledProduct::shaped(int side, std::int64_t height, std::int64_t width) const {
  Shape shape = call_.tensor(side).shape;
  shape.rbegin()[1] = height;
  shape.back() = width;
  return shape;
}

std::int64_t BlockScaledProduct::lines(int side) const { return call_.tensor(side).shape.rbegin()[1 - side]; }

void BlockScaledProduct::refuse(const Traced& scale, int side, std::string_view wanted) const {
  const Traced operand = call_.tensor(side);
  builder_.mismatch(fmt::format("{}() needs a scale_{} {} for an operand of the shape {}, but it is {}", call_.name(),
                                "ab"[side], wanted, describe(operand.shape), describe(scale.shape)),
                    {operand, scale});
}

Traced BlockScaledProduct::inferred(const Traced& scale, int side) const {
  const auto like_operand = [&](std::int64_t count) {
    return side == 0 ? shaped(side, count, blocks_) : shaped(side, blocks_, count);
  };
  const Shape fine = like_operand(lines(side));
  const Shape coarse = like_operand(ceil_div(lines(side), kScaleBlock));
  if (scale.shape != fine && scale.shape != coarse) {
    refuse(scale, side,
           fmt::format("of the shape {} (1 x 128) or {} (128 x 128), unless both scales are by tensor or by row,",
                       describe(fine), describe(coarse)));
  }
  return side == 0 ? scale : transposed(builder_, scale);
}

Traced BlockScaledProduct::named(const Traced& scale, int side, Recipe recipe) const {
  if (ends_ && side == 0 && scale.rank() == 1) return unpack_groups_of_rows(scale, *ends_, recipe);
  const bool is_fine = recipe == Recipe::BlockWise1x128;
  const std::int64_t squares = ceil_div(lines(side), kScaleBlock);
  const Shape wanted =
      is_fine ? shaped(side, lines(side), blocks_) : shaped(side, round_up(blocks_, kPaddedBlocks), squares);
  Traced matrices = scale;
  if (wanted.size() == 3 && scale.shape == Shape{wanted[0], wanted[1] * wanted[2]}) {
    matrices = transposed(builder_, builder_.reshape(scale, {wanted[0], wanted[2], wanted[1]}));
  }
  if (matrices.shape != wanted && (is_fine || matrices.shape != shaped(side, blocks_, squares))) {
    refuse(scale, side, fmt::format("of the shape {} ({} x 128)", describe(wanted), is_fine ? 1 : kScaleBlock));
  }
  return is_fine ? matrices : transposed(builder_, builder_.slice(matrices, matrices.rank() - 2, 0, 1, blocks_));
}

// Each group's scales follow the last one's, laid out as cuBLAS wants those of a matrix. A row past the last group has
// none, and is given the first.
Traced BlockScaledProduct::unpack_groups_of_rows(const Traced& packed, const Traced& ends, Recipe recipe) const {
  Builder& b = builder_;
  const std::int64_t rows = lines(0);
  if (packed.shape[0] == 0 && rows * blocks_ > 0) refuse(packed, 0, "with some elements");
  const auto apply = [&](Op op, const Term& left, const Term& right) { return b.apply(op, {left, right}); };
  const Traced row = b.reshape(b.arange(rows), {rows, 1});
  const Traced block = b.arange(blocks_);
  const Traced sizes = group_sizes(b, ends);
  const Traced is_past = apply(Op::LessEqual, ends, row);
  const auto over_groups = [&](const Traced& which, const Traced& counts) {
    return b.reduce(Reduction::Sum, b.convert(b.apply(Op::Where, {which, counts, 0}), DType::Int64), {1});
  };
  const Traced start = over_groups(is_past, sizes);
  const Traced is_own = apply(Op::Xor, is_past, apply(Op::LessEqual, apply(Op::Sub, ends, sizes), row));
  const Traced size = over_groups(is_own, sizes);
  const Traced within = apply(Op::Sub, row, start);

  Traced index;
  if (recipe == Recipe::BlockWise1x128) {
    index = apply(Op::Add, apply(Op::Mul, start, count_of(b, block, {0})), apply(Op::Mul, block, size));
    index = apply(Op::Add, index, within);
  } else {
    const Traced squares = apply(Op::FloorDivide, apply(Op::Add, sizes, kScaleBlock - 1), kScaleBlock);
    const Traced square = apply(Op::Add, over_groups(is_past, squares), apply(Op::FloorDivide, within, kScaleBlock));
    const Scalar pitch = count_of(b, b.arange(round_up(blocks_, kPaddedBlocks)), {0});
    index = apply(Op::Add, apply(Op::Mul, square, pitch), block);
  }
  index = b.apply(Op::Where, {apply(Op::Less, 0, size), index, 0});
  return b.reshape(b.gather(packed, 0, b.reshape(index, {rows * blocks_}), false), {rows, blocks_});
}

Traced BlockScaledProduct::multiply(Traced scale_a, const Traced& scale_b) const {
  Builder& b = builder_;
  const Traced a = call_.tensor(0);
  const Traced weight = call_.tensor(1);
  if (!is_floating(scale_a.dtype) || !is_floating(scale_b.dtype)) {
    b.mismatch("block scales must be floats: for exponent bytes, pass exp2(scale.float() - 127)", {scale_a, scale_b});
  }
  const auto scales = [&] { return std::vector{scale_a, scale_b}; };
  if (ends_) return b.grouped_matmul(a, weight, *ends_, false, scales());
  if (a.rank() == 2) return b.matmul(a, weight, false, scales());

  // Batches are groups of equally many rows.
  const std::int64_t batches = a.shape[0];
  const std::int64_t m = a.shape[1];
  if (const std::int64_t squares = scale_a.shape[1]; squares != m) {
    scale_a = b.expand(unsqueeze(b, scale_a, 2), {batches, squares, kScaleBlock, blocks_});
    scale_a = b.slice(b.reshape(scale_a, {batches, squares * kScaleBlock, blocks_}), 1, 0, 1, m);
  }
  scale_a = b.reshape(scale_a, {batches * m, blocks_});
  // Made from the shapes alone, the ends are one node for all products with these rows.
  const Traced ends = m == 0 ? b.fill({std::int64_t{0}}, DType::Int64, {batches})
                             : b.slice(b.arange(batches * m + 1), 0, m, m, batches);
  const Traced product =
      b.grouped_matmul(b.reshape(a, {batches * m, a.shape[2]}), weight, b.cast(ends, DType::Int32), false, scales());
  return b.reshape(product, {batches, m, lines(1)});
}

}  // namespace epifuse::tracer
