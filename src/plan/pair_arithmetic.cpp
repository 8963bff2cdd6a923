#include "plan/pair_arithmetic.h"

#include <algorithm>
#include <cmath>

#include "ir/convert.h"
#include "ir/types.h"
#include "lang/arithmetic.h"

namespace epifuse {
namespace {

/// Adding it changes no float, not even a zero's sign.
constexpr PairOperand kNothing{{-0.0, -0.0}};
constexpr int kLeastBFloat16Exponent = -133;  // of a denormal

/// Bounds on a small whole number.
struct Range {
  double least = 0;
  double most = 0;
};

/// The range, if `dtype` and both 16-bit types hold all of it.
std::optional<Range> held_by(DType dtype, const std::optional<Range>& range) {
  if (!range || is_fp8(dtype) || std::max(-range->least, range->most) > kLargestExactInteger) return std::nullopt;
  const auto holds = [&](double value) { return as_double(cast(value, dtype)) == value; };
  return holds(range->least) && holds(range->most) ? range : std::nullopt;
}

std::optional<Range> range_of_type(DType dtype) {
  if (dtype == DType::UInt8) return Range{0, 255};
  if (dtype == DType::Int8) return Range{-128, 127};
  return std::nullopt;
}

std::optional<Range> combined(Op op, const std::optional<Range>& a, const std::optional<Range>& b) {
  if (op == Op::And && b && b->least >= 0) return Range{0, b->most};
  if (!a || !b) return std::nullopt;
  if (op == Op::Add) return Range{a->least + b->least, a->most + b->most};
  if (op == Op::Sub) return Range{a->least - b->most, a->most - b->least};
  return std::nullopt;
}

/// For each cell, where it is known to be a small whole number.
std::vector<std::optional<Range>> find_ranges(const std::vector<Cell>& cells) {
  std::vector<std::optional<Range>> ranges;
  for (const Cell& cell : cells) {
    std::optional<Range> range;
    if (cell.kind == CellKind::Constant && as_double(cell.value) == std::round(as_double(cell.value)))
      range = Range{as_double(cell.value), as_double(cell.value)};
    if (cell.kind == CellKind::Cast) range = held_by(cell.stored, ranges[cell.operands[0]]);
    if (cell.kind == CellKind::Pointwise && cell.operands.size() == 2)
      range = combined(cell.op, ranges[cell.operands[0]], ranges[cell.operands[1]]);
    if (cell.kind == CellKind::Pointwise && cell.op == Op::Where) {
      const std::optional<Range>& a = ranges[cell.operands[1]];
      const std::optional<Range>& b = ranges[cell.operands[2]];
      if (a && b) range = Range{std::min(a->least, b->least), std::max(a->most, b->most)};
    }
    range = held_by(cell.dtype, range);
    ranges.push_back(range ? range : range_of_type(cell.dtype));
  }
  return ranges;
}

/// A code in the low bits of a float16 whose upper bits say 1024 is that much more. A bfloat16 has too few bits for
/// this, but is linear in its low eight as a denormal, which takes two factors to raise by 2^133.
void start_from_integers(const IntegerCode& code, DType dtype, Recipe& recipe) {
  constexpr std::uint32_t kFloat16Of1024 = 0x6400;
  const bool is_float16 = dtype == DType::Float16;
  if (!is_float16) recipe.fmas.push_back({{{0x1p127, 0x1p127}}, kNothing});
  PairFma& fma = recipe.fmas.emplace_back();
  for (int half = 0; half < 2; ++half) {
    const int shift = code.count == 16 && (half == 0) == recipe.is_high_first ? 4 : 0;
    recipe.mask |= static_cast<std::uint32_t>(code.count - 1) << shift << 16 * half;
    recipe.flip |= (code.flip << shift | (is_float16 ? kFloat16Of1024 : 0)) << 16 * half;
    fma.multiplier.constant.at(half) = std::ldexp(1, (is_float16 ? 0 : 6) - shift);
    fma.addend.constant.at(half) = code.least - (is_float16 ? 1024 >> shift : 0);
  }
}

/// Follows the links, keeping track of whether the value so far is one that `dtype` holds.
class LinkPacker {
 public:
  LinkPacker(const Decoding& decoding, const std::optional<IntegerCode>& code, DType dtype, Recipe recipe)
      : cells_(decoding.body.cells),
        ranges_(find_ranges(cells_)),
        code_(code),
        dtype_(dtype),
        recipe_(std::move(recipe)),
        first_fmas_(recipe_.fmas.size()),
        is_rounded_(code || is_held(recipe_.value)) {
    if (code) range_ = Range{code->least, code->least + code->count - 1};
  }

  std::optional<Recipe> pack() && {
    for (const Link& link : recipe_.links) {
      const Cell& cell = cells_[link.cell];
      if (!(link.parameter ? add_op(cell, *link.parameter, link.parameter_is_first) : add_cast(cell)))
        return std::nullopt;
    }
    recipe_.is_packed = true;
    return std::move(recipe_);
  }

 private:
  [[nodiscard]] bool is_held(CellId id) const {
    const Cell& cell = cells_[id];
    if (cell.kind == CellKind::Constant) return as_double(cast(cell.value, dtype_)) == as_double(cell.value);
    if (cell.kind == CellKind::Pointwise && cell.op == Op::Exp2) {
      const std::optional<Range>& exponent = ranges_[cell.operands[0]];
      return dtype_ == DType::BFloat16 && exponent && exponent->least >= kLeastBFloat16Exponent;
    }
    const bool is_typed = cell.kind == CellKind::Load || cell.kind == CellKind::Cast;
    return ranges_[id] || (is_typed && (cell.stored == dtype_ || is_fp8(cell.stored)));
  }

  bool add_cast(const Cell& cell) {
    if (cell.stored == dtype_) is_rounded_ = true;
    return cell.stored == dtype_ || held_by(cell.stored, range_);
  }

  bool add_op(const Cell& cell, CellId parameter, bool is_first) {
    const bool adds = cell.op == Op::Add || cell.op == Op::Sub;
    if ((!adds && cell.op != Op::Mul) || !is_held(parameter)) return false;
    const bool negates_value = cell.op == Op::Sub && is_first;
    const double sign = cell.op == Op::Sub && !is_first ? -1 : 1;
    const PairOperand operand{kNothing.constant, parameter, sign};
    if (adds && !negates_value && can_join_addend(cell.op, parameter)) {
      recipe_.fmas.back().addend.parameter = parameter;
      recipe_.fmas.back().addend.factor = operand.factor;
    } else if (!is_rounded_) {
      return false;
    } else {
      const double one = negates_value ? -1 : 1;
      recipe_.fmas.push_back(adds ? PairFma{{{one, one}}, operand} : PairFma{operand, kNothing});
    }
    const std::optional<Range>& other = ranges_[parameter];
    range_ = held_by(cell.dtype, is_first ? combined(cell.op, other, range_) : combined(cell.op, range_, other));
    is_rounded_ = range_.has_value();
    return range_ || is_floating(cell.dtype);
  }

  /// Whether the last multiply-add can add the parameter too.
  [[nodiscard]] bool can_join_addend(Op op, CellId parameter) const {
    if (recipe_.fmas.empty() || recipe_.fmas.back().addend.parameter) return false;
    // A product of two 16-bit floats is exact in float32, and in a multiply-add.
    if (!code_ || recipe_.fmas.size() > first_fmas_) return !is_rounded_;
    if (dtype_ == DType::BFloat16 && code_->least == 0) return true;
    return held_by(dtype_, combined(op, Range{code_->least, code_->least}, ranges_[parameter])).has_value();
  }

  const std::vector<Cell>& cells_;
  std::vector<std::optional<Range>> ranges_;
  std::optional<IntegerCode> code_;
  DType dtype_;
  Recipe recipe_;
  /// Those that give a code its value.
  std::size_t first_fmas_;
  /// Of the value so far.
  std::optional<Range> range_;
  bool is_rounded_;
};

}  // namespace

void plan_pair_arithmetic(const Decoding& decoding, const std::optional<IntegerCode>& code, DType dtype,
                          Recipe& recipe) {
  if (code) start_from_integers(*code, dtype, recipe);
  if (std::optional<Recipe> packed = LinkPacker(decoding, code, dtype, recipe).pack()) recipe = std::move(*packed);
}

}  // namespace epifuse
