// Matrix products, in each of PyTorch's spellings.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "ir/tracer/block_scales.h"
#include "ir/tracer/functions.h"
#include "ir/types.h"
#include "lang/limits.h"

namespace epifuse::tracer {
namespace {

constexpr std::string_view kScalingType = "ScalingType";
/// Those that are supported come first, in the order of Recipe.
constexpr auto kScalings = std::to_array<std::string_view>(
    {"TensorWise", "RowWise", "BlockWise1x128", "BlockWise128x128", "BlockWise1x16", "BlockWise1x32"});

bool can_multiply(DType a, DType b) {
  if (is_fp8(a)) return is_fp8(b);
  return a == b && (a == DType::Float16 || a == DType::BFloat16 || a == DType::Float32 || a == DType::Int8);
}

// The arguments `slot` and `slot + 1` must have `rank` dims, and do not broadcast.
void check_ranks(const Call& call, std::size_t slot, int rank) {
  const Traced a = call.tensor(slot);
  const Traced b = call.tensor(slot + 1);
  if (a.rank() != rank || b.rank() != rank || (rank == 3 && a.shape[0] != b.shape[0])) {
    call.builder().mismatch(
        fmt::format("{}() multiplies two {}, but the shapes are {} and {}; '@' broadcasts", call.name(),
                    rank == 2 ? "matrices" : "batches of as many matrices", describe(a.shape), describe(b.shape)),
        {a, b});
  }
}

Traced strict_product(const Call& call, std::size_t slot, int rank, bool fast_accum = false) {
  check_ranks(call, slot, rank);
  return call.builder().matmul(call.tensor(slot), call.tensor(slot + 1), fast_accum);
}

// Naming the result's type is casting it.
Traced typed(const Call& call, const Traced& x, std::size_t slot) {
  return call.has(slot) ? call.builder().cast(x, call.dtype(slot)) : x;
}

// `x + other`, where `other` must not make it larger.
Traced plus(const Call& call, const Traced& x, const Term& other) {
  Traced result = call.builder().apply(Op::Add, {x, other});
  if (result.shape != x.shape) {
    const Traced given = call.builder().tensor(other);
    call.builder().mismatch(fmt::format("{}() cannot expand the shape {} to its product's, {}", call.name(),
                                        describe(given.shape), describe(x.shape)),
                            {x, given});
  }
  return result;
}

Traced with_bias(const Call& call, const Traced& x, std::size_t slot) {
  return call.has(slot) ? plus(call, x, call.term(slot)) : x;
}

Value matmul(const Call& call) { return call.builder().matmul(call.tensor(0), call.tensor(1)); }

template <int rank>
Value mm(const Call& call) {
  return typed(call, strict_product(call, 0, rank), 2);
}

template <int rank>
Value addmm(const Call& call) {
  Builder& b = call.builder();
  const Term beta = call.scalar(4);
  Term addend = b.apply(Op::Mul, {call.term(0), beta});
  // With a beta of 0 PyTorch does not read the input, so its NaNs do not count.
  addend = b.apply(Op::Where, {b.operate(Operator::Equal, {beta, 0}), 0, addend});
  return typed(call, plus(call, b.apply(Op::Mul, {strict_product(call, 1, rank), call.scalar(5)}), addend), 3);
}

Value linear(const Call& call) {
  Builder& b = call.builder();
  const Traced weight = call.tensor(1);
  if (weight.rank() > 2) {
    b.mismatch(fmt::format("linear() needs a matrix for its weight, but the shape is {}", describe(weight.shape)),
               {weight});
  }
  return with_bias(call, b.matmul(call.tensor(0), weight.rank() == 2 ? b.permute(weight, {1, 0}) : weight), 2);
}

Value int_mm(const Call& call) {
  if (call.tensor(0).dtype != DType::Int8) call.builder().mismatch("_int_mm() needs int8", {call.tensor(0)});
  return strict_product(call, 0, 2);
}

// `product` times the scale of its operand `side`, which has one element, or one for each of that operand's lines.
Traced scaled(const Call& call, const Traced& product, const Traced& scale, int side) {
  Builder& b = call.builder();
  if (element_count(scale.shape) == 1) return b.apply(Op::Mul, {product, b.reshape(scale, {})});
  Shape lines = {1, 1};
  lines[side] = product.shape[side];
  if (scale.shape != lines && scale.shape != Shape{lines[side]}) {
    b.mismatch(fmt::format("{}() needs a scale_{} of one element or of the shape {}, but it is {}", call.name(),
                           "ab"[side], describe(lines), describe(scale.shape)),
               {scale});
  }
  return b.apply(Op::Mul, {product, b.reshape(scale, lines)});
}

// With scales by blocks in the arguments 2 and 3, whose shapes tell their recipes.
Traced with_inferred_blocks(const Call& call, std::optional<Traced> ends) {
  const BlockScaledProduct product(call, std::move(ends));
  const Traced scale_a = product.inferred(call.tensor(2), 0);
  return product.multiply(scale_a, product.inferred(call.tensor(3), 1));
}

// The shape of a scale for each row of A, or for each column of B.
Shape by_row(const Call& call, int side) {
  Shape lines = call.tensor(side).shape;
  lines.rbegin()[side] = 1;
  return lines;
}

// Whether the scale of the operand `side` is a matrix, and neither by tensor nor by row.
bool is_by_blocks(const Call& call, int side) {
  const Shape scale = call.tensor(2 + side).shape;
  return scale.size() == 2 && element_count(scale) != 1 && scale != by_row(call, side);
}

Value private_scaled_mm(const Call& call) {
  check_ranks(call, 0, 2);
  if (call.has(5)) call.builder().fail("scale_result is not supported", "Scale the result, and then cast it.");
  if (is_by_blocks(call, 0) || is_by_blocks(call, 1))
    return typed(call, with_bias(call, with_inferred_blocks(call, std::nullopt), 4), 6);
  const Traced product = strict_product(call, 0, 2, call.flag(7));
  return typed(call, with_bias(call, scaled(call, scaled(call, product, call.tensor(2), 0), call.tensor(3), 1), 4), 6);
}

// `scaled_mm` also takes its scales and recipes in lists, here of one.
const Value& only_item(const Call& call, std::size_t slot) {
  const std::span<const Value> items = call.items(slot);
  if (items.size() != 1) call.refuse(slot, "one value");
  return items[0];
}

std::pair<Traced, Recipe> scale_and_recipe(const Call& call, int side) {
  const auto* scale = only_item(call, 2 + 2 * side).as<Traced>();
  const auto* symbol = only_item(call, 3 + 2 * side).as<Symbol>();
  if (scale == nullptr) call.refuse(2 + 2 * side, "a tensor");
  for (const Recipe recipe : {Recipe::TensorWise, Recipe::RowWise, Recipe::BlockWise1x128, Recipe::BlockWise128x128}) {
    if (symbol != nullptr && symbol->path.ends_with(fmt::format(".{}", kScalings.at(static_cast<int>(recipe)))))
      return {*scale, recipe};
  }
  call.refuse(3 + 2 * side, "ScalingType.TensorWise, RowWise, BlockWise1x128 or BlockWise128x128");
}

// Whether the recipes are by blocks. Both must be, or neither.
bool names_blocks(const Call& call) {
  const auto has_blocks = [&](int side) { return scale_and_recipe(call, side).second >= Recipe::BlockWise1x128; };
  const bool first = has_blocks(0);
  if (first != has_blocks(1)) call.refuse(first ? 5 : 3, "by blocks too, as the other recipe is");
  return first;
}

Traced with_named_blocks(const Call& call, std::optional<Traced> ends) {
  const BlockScaledProduct product(call, std::move(ends));
  const auto scales = [&](int side) {
    const auto [scale, recipe] = scale_and_recipe(call, side);
    return product.named(scale, side, recipe);
  };
  const Traced scale_a = scales(0);
  return product.multiply(scale_a, scales(1));
}

void refuse_given(const Call& call, std::initializer_list<std::size_t> slots) {
  for (const std::size_t slot : slots) {
    if (call.has(slot) && !call.items(slot).empty()) call.refuse(slot, "left out");
  }
}

Value scaled_mm(const Call& call) {
  Builder& b = call.builder();
  check_ranks(call, 0, 2);
  refuse_given(call, {6, 7, 10});
  if (names_blocks(call)) return typed(call, with_bias(call, with_named_blocks(call, std::nullopt), 8), 9);
  Traced product = strict_product(call, 0, 2, call.flag(11));
  for (const int side : {0, 1}) {
    const auto [scale, recipe] = scale_and_recipe(call, side);
    const bool by_tensor = recipe == Recipe::TensorWise;
    if (const std::int64_t count = by_tensor ? 1 : product.shape[side]; element_count(scale.shape) != count) {
      b.mismatch(fmt::format("{} needs a scale_{} of {} element(s), but its shape is {}",
                             describe(only_item(call, 3 + 2 * side)), "ab"[side], count, describe(scale.shape)),
                 {scale});
    }
    product = scaled(call, product, scale, side);
  }
  return typed(call, with_bias(call, product, 8), 9);
}

// The argument `offs`, or nothing if the first two are batches.
std::optional<Traced> group_ends(const Call& call, std::size_t offs) {
  if (call.has(offs)) return call.tensor(offs);
  if (call.tensor(0).rank() != 3 || call.tensor(1).rank() != 3)
    call.refuse(offs, "a tensor, unless both operands are 3-D");
  check_ranks(call, 0, 3);
  return std::nullopt;
}

// The product of the first two arguments, in the groups that the argument `offs` ends, or else in batches.
Traced grouped_product(const Call& call, std::size_t offs, bool fast_accum = false) {
  const std::optional<Traced> ends = group_ends(call, offs);
  return ends ? call.builder().grouped_matmul(call.tensor(0), call.tensor(1), *ends, fast_accum)
              : call.builder().matmul(call.tensor(0), call.tensor(1), fast_accum);
}

Value grouped_mm(const Call& call) { return typed(call, with_bias(call, grouped_product(call, 2), 3), 4); }

// How many groups end at or before each row: its group's number, or for a row past the last the count of groups.
Traced group_of_each_row(Builder& b, const Traced& ends, std::int64_t rows) {
  const Traced is_past = b.apply(Op::LessEqual, {ends, b.reshape(b.arange(rows), {rows, 1})});
  return b.reduce(Reduction::Sum, b.convert(is_past, DType::Int32), {1});
}

// A grouped product times a scale for each row of A, and for each column of each B. What is in no group stays zero,
// whatever its scales hold.
Traced scaled_in_groups(const Call& call, std::size_t offs, bool fast_accum, Traced scale_a, Traced scale_b) {
  Builder& b = call.builder();
  const Traced product = grouped_product(call, offs, fast_accum);
  const std::int64_t groups = call.has(offs) ? call.tensor(offs).shape[0] : product.shape[0];
  const auto shaped = [&](const Traced& scale, char side, const Shape& shape) {
    Shape given = scale.shape;
    Shape wanted = shape;
    std::erase(given, 1);
    std::erase(wanted, 1);
    if (element_count(given) != element_count(wanted) || (given.size() > 1 && given != wanted)) {
      b.mismatch(
          fmt::format("{}() needs a scale_{} of {} elements, flat or as {}, for scales by row, but its shape is {}",
                      call.name(), side, element_count(shape), describe(wanted), describe(scale.shape)),
          {scale});
    }
    return b.reshape(scale, shape);
  };
  Shape rows = product.shape;
  const std::int64_t n = std::exchange(rows.back(), 1);
  scale_a = shaped(scale_a, 'a', rows);
  scale_b = shaped(scale_b, 'b', product.rank() == 2 ? Shape{groups, n} : Shape{groups, 1, n});
  const auto times_scales = [&] { return b.apply(Op::Mul, {b.apply(Op::Mul, {product, scale_a}), scale_b}); };
  if (!call.has(offs)) return times_scales();

  const Traced ends = call.tensor(offs);
  if (product.rank() == 3) {
    const Traced is_used = b.apply(Op::Less, {0, group_sizes(b, ends)});
    return b.apply(Op::Where, {b.reshape(is_used, {groups, 1, 1}), times_scales(), product});
  }
  const Traced group = b.convert(group_of_each_row(b, ends, rows[0]), DType::Int64);
  const Traced is_in_a_group = b.apply(Op::Less, {group, count_of(b, ends, {0})});
  scale_b = b.gather(scale_b, 0, b.reshape(b.apply(Op::Where, {is_in_a_group, group, 0}), {rows[0]}), false);
  return b.apply(Op::Where, {is_in_a_group, times_scales(), product});
}

Value private_scaled_grouped_mm(const Call& call) {
  if (call.has(6)) call.builder().fail("scale_result is not supported", "Scale the result, and then cast it.");
  const auto is_by_row = [&](int side) {
    return element_count(call.tensor(2 + side).shape) == element_count(by_row(call, side));
  };
  const bool may_have_blocks = call.tensor(0).rank() > 1 && call.tensor(1).rank() == 3 && call.tensor(3).rank() == 3;
  if (may_have_blocks && !(is_by_row(0) && is_by_row(1))) {
    return typed(call, with_bias(call, with_inferred_blocks(call, group_ends(call, 4)), 5), 7);
  }
  return typed(call, with_bias(call, scaled_in_groups(call, 4, call.flag(8), call.tensor(2), call.tensor(3)), 5), 7);
}

Value scaled_grouped_mm(const Call& call) {
  refuse_given(call, {6, 7, 11});
  if (names_blocks(call)) return typed(call, with_bias(call, with_named_blocks(call, group_ends(call, 9)), 8), 10);
  const auto scale = [&](int side) {
    const auto [given, recipe] = scale_and_recipe(call, side);
    if (recipe == Recipe::TensorWise) call.refuse(3 + 2 * side, "ScalingType.RowWise, or by blocks");
    return given;
  };
  return typed(call, with_bias(call, scaled_in_groups(call, 9, call.flag(12), scale(0), scale(1)), 8), 10);
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"matmul", "input, other", matmul},
    {"mm", "input, mat2, out_dtype=None", mm<2>},
    {"bmm", "input, mat2, out_dtype=None", mm<3>},
    {"addmm", "input, mat1, mat2, out_dtype=None, *, beta=1, alpha=1", addmm<2>},
    {"baddbmm", "input, batch1, batch2, out_dtype=None, *, beta=1, alpha=1", addmm<3>},
    {"linear", "input, weight, bias=None", linear},
    {"_int_mm", "input, mat2", int_mm},
    {"scaled_mm",
     "mat_a, mat_b, scale_a, scale_recipe_a, scale_b, scale_recipe_b, swizzle_a=None, swizzle_b=None, bias=None, "
     "output_dtype=None, contraction_dim=None, use_fast_accum=False",
     scaled_mm},
    {"_scaled_mm", "input, mat2, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False",
     private_scaled_mm},
    {"grouped_mm", "mat_a, mat_b, *, offs=None, bias=None, out_dtype=None", grouped_mm},
    {"_grouped_mm", "input, mat2, offs=None, bias=None, out_dtype=None", grouped_mm},
    {"scaled_grouped_mm",
     "mat_a, mat_b, scale_a, scale_recipe_a, scale_b, scale_recipe_b, swizzle_a=None, swizzle_b=None, bias=None, "
     "offs=None, output_dtype=None, contraction_dim=None, use_fast_accum=False",
     scaled_grouped_mm},
    {"_scaled_grouped_mm",
     "input, mat2, scale_a, scale_b, offs=None, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False",
     private_scaled_grouped_mm},
});

}  // namespace

void Builder::refuse_product(const Traced& a, const Traced& b, std::string_view reason) const {
  mismatch(fmt::format("cannot multiply {} by {}: {}", epifuse::describe(a.eager, a.shape),
                       epifuse::describe(b.eager, b.shape), reason),
           {a, b});
}

void Builder::check_factors(const Traced& a, const Traced& b) const {
  for (const Traced* factor : {&a, &b}) {
    const NodeId earlier = product_behind_[factor->node];
    if (earlier < 0) continue;
    fail(fmt::format("a product of a product cannot be one kernel: the {} operand, of the shape {}, depends on the "
                     "product on line {}",
                     factor == &a ? "left" : "right", describe(factor->shape), graph_.nodes[earlier].location.line),
         fmt::format("Make two calls: end the first before line {}'s product, and pass its result to the second.",
                     location_.line));
  }
  if (!can_multiply(a.eager, b.eager)) {
    refuse_product(a, b,
                   "both must be float16, bfloat16, float32 or int8, or each one of float8_e4m3fn and float8_e5m2");
  }
  if (a.shape.empty() || b.shape.empty()) refuse_product(a, b, "each needs at least one dim");
  const std::int64_t k = b.shape.rbegin()[b.rank() > 1 ? 1 : 0];
  if (a.shape.back() != k) refuse_product(a, b, fmt::format("the inner sizes, {} and {}, differ", a.shape.back(), k));
  if (std::max({a.shape.rbegin()[a.rank() > 1 ? 1 : 0], b.shape.back(), k}) >= kSizeLimit) {
    refuse_product(a, b, fmt::format("M, N and K must each be below 2^31 ({})", kSizeLimit));
  }
}

Traced Builder::add_product(const Traced& a, const Traced& b, const Shape& shape, const std::vector<Traced>& operands,
                            bool fast_accum, const std::vector<Traced>& block_scales) {
  if (++products_ > kMaxProducts) fail(fmt::format("the program has more products than the limit of {}", kMaxProducts));
  Node node{.kind = NodeKind::MatMul,
            .dtype = is_floating(a.eager) ? DType::Float32 : DType::Int32,
            .shape = shape,
            .factor_types = {a.eager, b.eager},
            .fast_accum = fast_accum};
  for (const Traced& operand : operands) node.operands.push_back(read(operand));
  for (const Traced& scales : block_scales) {
    if (product_behind_[scales.node] >= 0) {
      fail("a block scale depends on a product, which cannot be known in the same kernel",
           "Make two calls, and pass the scales to the second.");
    }
    node.operands.push_back(read(scales));
  }
  Traced product = add(std::move(node));
  product.origin.kind = Origin::Kind::Elements;
  return product;
}

Traced Builder::matmul(const Traced& a, const Traced& b, bool fast_accum, const std::vector<Traced>& block_scales) {
  check_factors(a, b);
  const Traced left = a.rank() == 1 ? unsqueeze(*this, a, 0) : a;
  const Traced right = b.rank() == 1 ? unsqueeze(*this, b, 1) : b;
  const std::int64_t m = left.shape.rbegin()[1];
  const std::int64_t k = left.shape.back();
  const std::int64_t n = right.shape.back();
  Shape batch;
  for (int from_end = std::max(left.rank(), right.rank()); from_end > 2; --from_end) {
    const auto size = [&](const Traced& x) { return from_end > x.rank() ? 1 : x.shape[x.rank() - from_end]; };
    if (size(left) != size(right) && size(left) != 1 && size(right) != 1) {
      refuse_product(a, b, fmt::format("the batch sizes {} and {} do not broadcast", size(left), size(right)));
    }
    batch.push_back(size(left) == 1 ? size(right) : size(left));
  }
  const auto batch_of = [&](std::int64_t rows, std::int64_t columns) {
    Shape shape = batch;
    shape.insert(shape.end(), {rows, columns});
    return shape;
  };
  if (has_too_many_elements(batch_of(m, n))) refuse_product(a, b, "the product must have at most 2^59 elements");

  const Traced product = add_product(
      a, b, batch_of(m, n), {expand(left, batch_of(m, k)), expand(right, batch_of(k, n))}, fast_accum, block_scales);
  if (a.rank() > 1) batch.push_back(m);
  if (b.rank() > 1) batch.push_back(n);
  return reshape(product, batch);
}

Traced Builder::grouped_matmul(const Traced& a, const Traced& b, const Traced& ends, bool fast_accum,
                               const std::vector<Traced>& block_scales) {
  check_factors(a, b);
  if (product_behind_[ends.node] >= 0) {
    fail("offs depends on a product, which cannot be known in the same kernel",
         "Make two calls, and pass the offsets to the second.");
  }
  if (ends.rank() != 1 || ends.nominal != DType::Int32 || ends.shape[0] == 0 || ends.shape[0] >= kSizeLimit) {
    mismatch(fmt::format("offs must be an int32 vector with the end of each group, but it is {}",
                         epifuse::describe(ends.nominal, ends.shape)),
             {ends});
  }
  if (a.rank() != 2 || b.rank() < 2 || b.rank() > 3) {
    refuse_product(a, b,
                   "with offs, the first must be 2-D, and the second 3-D for groups of rows or 2-D for groups of K");
  }
  const std::int64_t groups = ends.shape[0];
  const std::int64_t m = a.shape[0];
  const std::int64_t k = a.shape[1];
  const std::int64_t n = b.shape.back();
  if (b.rank() == 3) {
    if (b.shape[0] != groups) refuse_product(a, b, fmt::format("offs has {} groups, and not {}", groups, b.shape[0]));
    return add_product(a, b, {m, n}, {a, b, ends}, fast_accum, block_scales);
  }
  // With no K there is nothing to cut, and no memory for a kernel to address.
  if (k == 0) return matmul(expand(a, {groups, m, k}), b, fast_accum);
  return add_product(a, b, {groups, m, n}, {a, b, ends}, fast_accum);
}

Traced group_sizes(Builder& builder, const Traced& ends) {
  if (ends.rank() != 1) builder.mismatch("offs must be an int32 vector with the end of each group", {ends});
  const Traced from_zero = builder.cat({builder.fill({std::int64_t{0}}, DType::Int32, {1}), ends}, 0);
  return builder.apply(Op::Sub, {ends, builder.slice(from_zero, 0, 0, 1, ends.shape[0])});
}

bool is_scaling_type(std::string_view path) {
  const auto names = [&](std::string_view member) {
    return path.ends_with(fmt::format("{}.{}", kScalingType, member));
  };
  return path == kScalingType || path.ends_with(fmt::format(".{}", kScalingType)) ||
         std::ranges::any_of(kScalings, names);
}

std::span<const FunctionRow> product_functions() { return kRows; }

}  // namespace epifuse::tracer
