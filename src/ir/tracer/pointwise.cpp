// The Builder's pointwise ops: promotion, broadcasting and Python's operators.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <span>
#include <utility>

#include "ir/tracer/builder.h"
#include "ir/types.h"

namespace epifuse::tracer {
namespace {

int category(DType dtype) { return is_floating(dtype) ? 2 : dtype == DType::Bool ? 0 : 1; }

// PyTorch's `result_type`: a tensor of no dims, and after it a number, counts only if its category is higher.
DType common_type(std::span<const Term> terms, DType Traced::* type = &Traced::dtype) {
  std::array<DType, 3> by_priority = {DType::Bool, DType::Bool, DType::Bool};
  for (const Term& term : terms) {
    DType& slot = by_priority.at(term.tensor() == nullptr ? 2 : term.tensor()->shape.empty() ? 1 : 0);
    slot = promote(slot, term.tensor() != nullptr ? term.tensor()->*type : term.dtype());
  }
  return *std::ranges::max_element(by_priority, {}, category);
}

// The type that PyTorch gives a result that is computed here in `computed`.
DType eager_type(DType computed, std::span<const Term> operands) {
  const DType common = common_type(operands, &Traced::eager);
  return is_floating(computed) && is_floating(common) ? common : computed;
}

// A reduction's result turns into elements again where it meets what it was reduced from, or an input just as large.
Origin origin_of(const std::vector<Traced>& tensors, const Shape& shape) {
  Origin result;
  const Traced* reduced = nullptr;
  bool has_full_input = false;
  for (const Traced& x : tensors) {
    result = {std::max(result.kind, x.origin.kind), std::max(result.reduced_from, x.origin.reduced_from)};
    has_full_input = has_full_input || (x.origin.kind == Origin::Kind::Side && x.shape == shape);
    const bool is_larger = reduced == nullptr || element_count(x.shape) > element_count(reduced->shape);
    if (x.origin.kind == Origin::Kind::Reduced && is_larger) reduced = &x;
  }
  if (reduced == nullptr) return result;
  const bool spread = element_count(shape) > element_count(reduced->shape);
  const bool whole = element_count(shape) >= result.reduced_from;
  const bool feeds_back = result.kind == Origin::Kind::Elements
                              ? spread || whole
                              : spread && whole && has_full_input && !reduced->shape.empty();
  return feeds_back ? Origin{Origin::Kind::Elements} : Origin{Origin::Kind::Reduced, result.reduced_from};
}

bool works_on_bools(Op op) {
  return op != Op::Sub && op != Op::Neg && op != Op::Abs && op != Op::FloorDivide && op != Op::TruncDivide &&
         op != Op::Remainder && op != Op::Pow && op != Op::ShiftLeft && op != Op::ShiftRight;
}

// In the order of Operator. A `>` is a `<` with its operands swapped, `+x` has no op, and `@` is not pointwise.
constexpr auto kOperatorOps =
    std::to_array<Op>({Op::Add,  Op::Sub,       Op::Mul,  Op::Div,       Op::FloorDivide, Op::Remainder, Op::Pow,
                       Op::And,  Op::Or,        Op::Xor,  Op::ShiftLeft, Op::ShiftRight,  Op::Equal,     Op::NotEqual,
                       Op::Less, Op::LessEqual, Op::Less, Op::LessEqual, Op::Add,         Op::Neg,       Op::Not});
static_assert(kOperatorOps.size() == static_cast<std::size_t>(Operator::Invert) + 1);

}  // namespace

Term Builder::operate(Operator op, std::vector<Term> operands) {
  if (op == Operator::Plus) return operands[0];
  if (op == Operator::MatMul) return matmul(tensor(operands[0]), tensor(operands[1]));
  if (op == Operator::Greater || op == Operator::GreaterEqual) std::swap(operands[0], operands[1]);
  const Op primitive = kOperatorOps.at(static_cast<std::size_t>(op));
  std::vector<Scalar> numbers;
  for (const Term& operand : operands) {
    if (operand.scalar() == nullptr) return apply(primitive, operands);
    numbers.push_back(*operand.scalar());
  }
  return scalars_.apply(primitive, numbers);
}

Traced Builder::apply(Op op, const std::vector<Term>& operands) {
  return op == Op::Pow ? power(operands[0], operands[1]) : pointwise(op, operands);
}

Term Builder::promoted(const Term& term, Op op, const std::vector<Term>& operands) {
  if (term.tensor() == nullptr) return term;
  Traced result = convert(*term.tensor(), operand_type(op, operands));
  result.eager = eager_type(result.dtype, operands);
  return result;
}

Traced Builder::power(const Term& base, const Term& exponent) {
  constexpr double kLongestProduct = 8;
  const DType dtype = operand_type(Op::Pow, {base, exponent});
  if (base.constant() == 2.0 && is_floating(dtype)) return pointwise(Op::Exp2, {exponent});
  if (base.constant() == std::numbers::e) return pointwise(Op::Exp, {exponent});
  const std::optional<double> constant = exponent.constant();
  if (!constant) return pointwise(Op::Pow, {base, exponent});
  const double n = *constant;
  if (n < 0 && !is_floating(dtype)) fail("an integer tensor has no negative powers", "Cast it with .float() first.");
  if (std::abs(n) == 0.5) return pointwise(n > 0 ? Op::Sqrt : Op::Rsqrt, {base});
  if (n != std::trunc(n) || std::abs(n) > kLongestProduct) return pointwise(Op::Pow, {base, exponent});

  Traced factor = convert(tensor(base), dtype);
  if (n == 0) {
    Traced ones = fill({true}, dtype, factor.shape);
    ones.origin = factor.origin;
    ones.eager = factor.eager;
    return ones;
  }
  if (n == 1) return pointwise(Op::Mul, {factor, 1});
  std::optional<Traced> product;
  for (auto rest = static_cast<int>(std::abs(n)); rest > 0; rest /= 2) {
    if (rest % 2 == 1) product = product ? pointwise(Op::Mul, {*product, factor}) : factor;
    if (rest > 1) factor = pointwise(Op::Mul, {factor, factor});
  }
  return n > 0 ? product.value_or(factor) : pointwise(Op::Reciprocal, {product.value_or(factor)});
}

Traced Builder::pointwise(Op op, const std::vector<Term>& operands) {
  std::vector<Traced> tensors;
  for (const Term& operand : operands) {
    if (operand.tensor() != nullptr) tensors.push_back(*operand.tensor());
  }
  const DType common = operand_type(op, operands);
  Node node{.kind = NodeKind::Pointwise, .dtype = result_type(op, common), .shape = broadcast(tensors), .op = op};
  for (const Term& operand : operands) {
    const DType dtype = op == Op::Where && node.operands.empty() ? DType::Bool : common;
    node.operands.push_back(read(operand.tensor() != nullptr ? expand(convert(*operand.tensor(), dtype), node.shape)
                                                             : fill(*operand.scalar(), dtype, node.shape)));
  }
  Traced result = add(std::move(node));
  result.origin = origin_of(tensors, result.shape);
  result.eager = eager_type(result.dtype, operands);
  return result;
}

DType Builder::operand_type(Op op, const std::vector<Term>& operands) const {
  const OpInfo& facts = info(op);
  if (facts.rule == TypeRule::Floating || facts.rule == TypeRule::Order) return DType::Float32;
  if (facts.rule == TypeRule::Select) {
    if (operands[0].dtype() != DType::Bool) {
      fail(fmt::format("a condition or mask must be bool, but this one is {}", name_of(operands[0].dtype())),
           "Compare it: mask != 0.");
    }
    return common_type(std::span(operands).subspan(1));
  }
  const DType common = common_type(operands);
  if (facts.rule == TypeRule::Bitwise && is_floating(common)) {
    fail(fmt::format("{} needs bools or integers, but an operand is floating", facts.name),
         "Comparisons need brackets of their own: (a < b) & (c < d).");
  }
  const bool subtracts_bool = op == Op::Sub && std::ranges::count(operands, DType::Bool, &Term::dtype) > 0;
  if (subtracts_bool || (common == DType::Bool && !works_on_bools(op))) {
    fail(fmt::format("{} does not take bools", facts.name), "Invert a mask with ~, or cast it with .float().");
  }
  return common;
}

Shape Builder::broadcast(const std::vector<Traced>& tensors) const {
  Shape shape;
  for (const Traced& tensor : tensors) {
    Shape merged = shape;
    if (tensor.shape.size() > shape.size()) merged.insert(merged.begin(), tensor.shape.size() - shape.size(), 1);
    auto size = merged.end() - tensor.rank();
    for (const std::int64_t own : tensor.shape) {
      if (own != 1 && *size != 1 && own != *size) {
        mismatch(fmt::format("the shapes {} and {} do not broadcast", describe(shape), describe(tensor.shape)),
                 tensors);
      }
      if (own != 1) *size = own;
      ++size;
    }
    shape = std::move(merged);
  }
  return shape;
}

}  // namespace epifuse::tracer
