// Reductions, and the normalisations that are built on them.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>

#include "ir/tracer/functions.h"
#include "ir/types.h"

namespace epifuse::tracer {
namespace {

// The ascending dims that argument 1 names; None and an empty list name them all.
std::vector<int> reduced_dims(const Call& call, const Traced& x) {
  std::vector<int> dims = call.has(1) ? call.dims(1, x.rank()) : std::vector<int>();
  std::ranges::sort(dims);
  return dims.empty() ? all_dims(x.rank()) : dims;
}

Traced finish(const Call& call, const Traced& result, const std::vector<int>& dims, std::size_t keepdim = 2) {
  return call.flag(keepdim) ? result : drop_dims(call.builder(), result, dims);
}

// A `dtype` argument casts the operand first, as in PyTorch, and then the result.
Traced typed(const Call& call, const Traced& x, std::size_t slot) {
  return call.has(slot) ? call.builder().cast(x, call.dtype(slot)) : x;
}

Traced floating(const Call& call, const Traced& x) {
  if (!is_floating(x.dtype)) {
    call.builder().fail(fmt::format("{}() needs a floating tensor, but this one is {}", call.name(), name_of(x.dtype)),
                        "Cast it with .float() first.");
  }
  return x;
}

Traced mean_of(Builder& b, const Traced& x, const std::vector<int>& dims) {
  return b.apply(Op::Div, {b.reduce(Reduction::Sum, x, dims), count_of(b, x, dims)});
}

Value sum(const Call& call) {
  Builder& b = call.builder();
  const Traced x = typed(call, call.tensor(0), 3);
  const std::vector<int> dims = reduced_dims(call, x);
  const Traced total = b.reduce(Reduction::Sum, is_floating(x.dtype) ? x : b.convert(x, DType::Int64), dims);
  return typed(call, finish(call, total, dims), 3);
}

Value mean(const Call& call) {
  const Traced x = floating(call, typed(call, call.tensor(0), 3));
  const std::vector<int> dims = reduced_dims(call, x);
  return typed(call, finish(call, mean_of(call.builder(), x, dims), dims), 3);
}

std::vector<int> nonempty_dims(const Call& call, const Traced& x) {
  std::vector<int> dims = reduced_dims(call, x);
  for (const int dim : dims) {
    if (x.shape[dim] > 0) continue;
    call.builder().mismatch(
        fmt::format("{}() of nothing has no value: dim {} of {} is empty", call.name(), dim, describe(x.shape)), {x});
  }
  return dims;
}

template <Reduction reduction>
Value extremum(const Call& call) {
  const Traced x = call.tensor(0);
  const std::vector<int> dims = nonempty_dims(call, x);
  return finish(call, call.builder().reduce(reduction, x, dims), dims);
}

// The index of the first NaN, or else of the first of the greatest or the least.
Traced index_of_extremum(Builder& b, Reduction reduction, const Traced& x, const std::vector<int>& dims) {
  const Scalar low_half{std::int64_t{0xFFFFFFFF}};
  Shape along(x.shape.size(), 1);
  for (const int dim : dims) along[dim] = x.shape[dim];
  const Traced index = b.reshape(b.arange(element_count(along)), along);
  if (x.dtype == DType::Int64 || element_count(along) > std::get<std::int64_t>(low_half.value)) {
    const Traced is_best =
        b.apply(Op::Or, {b.apply(Op::Equal, {x, b.reduce(reduction, x, dims)}), b.apply(Op::IsNan, {x})});
    return b.reduce(Reduction::Min, b.apply(Op::Where, {is_best, index, count_of(b, x, dims)}), dims);
  }
  // One maximum finds it, of a key that has the element's order above its index's complement.
  Traced order = is_floating(x.dtype) ? x : b.convert(x, DType::Int64);
  if (reduction == Reduction::Min) order = b.apply(is_floating(x.dtype) ? Op::Neg : Op::Not, {order});
  if (is_floating(x.dtype)) order = b.convert(b.apply(Op::Ordinal, {order}), DType::Int64);
  const auto complement = [&](const Traced& bits) { return b.apply(Op::And, {b.apply(Op::Not, {bits}), low_half}); };
  const Traced key = b.apply(Op::Or, {b.apply(Op::ShiftLeft, {order, 32}), complement(index)});
  return complement(b.reduce(Reduction::Max, key, dims));
}

template <Reduction reduction>
Value arg_extremum(const Call& call) {
  const Traced x = call.tensor(0);
  if (call[1].as<Tuple>() != nullptr) call.refuse(1, "one dim, or None");
  const std::vector<int> dims = nonempty_dims(call, x);
  return finish(call, index_of_extremum(call.builder(), reduction, x, dims), dims);
}

// `max` and `min` compare two tensors, or reduce; over one dim that is not in a list they also give the indices.
template <Reduction reduction>
Value max_or_min(const Call& call) {
  if (call[1].as<Traced>() != nullptr)
    return apply_to_arguments(reduction == Reduction::Max ? Op::Maximum : Op::Minimum, call);
  if (call[1].as<Scalar>() == nullptr) return extremum<reduction>(call);
  return call.builder().tuple({extremum<reduction>(call), arg_extremum<reduction>(call)}, Tuple::Kind::Extrema);
}

// Python's own, when it is given numbers.
template <Reduction reduction>
Value bare_max_or_min(const Call& call) {
  Builder& b = call.builder();
  const Op op = reduction == Reduction::Max ? Op::Maximum : Op::Minimum;
  if (call[0].as<Traced>() != nullptr) {
    const auto* second = call[1].as<Scalar>();
    const bool is_bound = second != nullptr && std::holds_alternative<double>(second->value);
    return is_bound ? apply_to_arguments(op, call) : max_or_min<reduction>(call);
  }
  if (call[1].as<Traced>() != nullptr) return apply_to_arguments(op, call);
  const std::span<const Value> first = call.items(0);
  std::vector<Value> values(first.begin(), first.end());
  if (call.has(1)) values.push_back(call[1]);
  // A third number arrives as `keepdim`.
  if (Term(call.scalar(2)).dtype() != DType::Bool) values.push_back(call[2]);
  const auto is_number = [](const Value& value) { return value.as<Scalar>() != nullptr; };
  if (values.empty() || !std::ranges::all_of(values, is_number))
    b.fail(fmt::format("{}() needs a tensor or some numbers", call.name()));
  Scalar best = std::get<Scalar>(values.front());
  for (const Value& value : std::span(values).subspan(1)) best = b.scalars().apply(op, {best, std::get<Scalar>(value)});
  return best;
}

Value logsumexp(const Call& call) {
  const Traced x = call.builder().convert(call.tensor(0), DType::Float32);
  const std::vector<int> dims = reduced_dims(call, x);
  return finish(call, call.builder().reduce(Reduction::LogSumExp, x, dims), dims);
}

// By counting, which also gives the right answer for an empty tensor.
template <bool all>
Value any_or_all(const Call& call) {
  Builder& b = call.builder();
  const Traced x = b.convert(call.tensor(0), DType::Bool);
  const std::vector<int> dims = reduced_dims(call, x);
  const Traced count = b.reduce(Reduction::Sum, b.convert(all ? b.apply(Op::Not, {x}) : x, DType::Int64), dims);
  return finish(call, b.apply(all ? Op::Equal : Op::NotEqual, {count, 0}), dims);
}

Value var(const Call& call) {
  Builder& b = call.builder();
  const Traced x = floating(call, call.tensor(0));
  const std::vector<int> dims = reduced_dims(call, x);
  const Traced deviation = b.apply(Op::Sub, {x, mean_of(b, x, dims)});
  const Scalar correction = call.has(4) ? call.scalar(4) : Scalar{call.flag(2)};
  const Scalar freedom = b.scalars().apply(Op::Sub, {count_of(b, x, dims), correction});
  const Traced squares = b.reduce(Reduction::Sum, b.apply(Op::Mul, {deviation, deviation}), dims);
  return finish(call, b.apply(Op::Div, {squares, b.scalars().apply(Op::Maximum, {freedom, {0.0}})}), dims, 3);
}

Value standard_deviation(const Call& call) { return call.builder().apply(Op::Sqrt, {std::get<Traced>(var(call))}); }

template <bool logarithm>
Value softmax(const Call& call) {
  Builder& b = call.builder();
  const Traced x = floating(call, typed(call, call.tensor(0), 2));
  const int dim = call.dim(1, x.rank());
  const std::vector<int> dims = x.shape.empty() ? std::vector<int>() : std::vector<int>{dim};
  if (element_count(x.shape) == 0) return typed(call, b.apply(Op::Exp, {x}), 2);
  const Traced shifted = b.apply(Op::Sub, {x, b.reduce(Reduction::Max, x, dims)});
  const Traced powers = b.apply(Op::Exp, {shifted});
  const Traced total = b.reduce(Reduction::Sum, powers, dims);
  // One reciprocal for each row is cheaper than a division for each element.
  return typed(call,
               logarithm ? b.apply(Op::Sub, {shifted, b.apply(Op::Log, {total})})
                         : b.apply(Op::Mul, {powers, b.apply(Op::Reciprocal, {total})}),
               2);
}

std::vector<int> normalized_dims(const Call& call, const Traced& x) {
  const Shape sizes = call.integers(1);
  if (sizes.empty() || sizes.size() > x.shape.size() || !std::equal(sizes.rbegin(), sizes.rend(), x.shape.rbegin())) {
    call.builder().mismatch(fmt::format("{}() over {} needs a shape that ends so, but it is {}", call.name(),
                                        describe(sizes), describe(x.shape)),
                            {x});
  }
  const std::vector<int> dims = all_dims(x.rank());
  return {dims.end() - std::ssize(sizes), dims.end()};
}

// `x` over its root mean square, times the weight in argument 2.
Traced normalize(const Call& call, const Traced& x, const std::vector<int>& dims, const Term& eps) {
  Builder& b = call.builder();
  const Traced scale = b.apply(Op::Rsqrt, {b.apply(Op::Add, {mean_of(b, b.apply(Op::Mul, {x, x}), dims), eps})});
  const Traced unit = b.apply(Op::Mul, {x, scale});
  return call.has(2) ? b.apply(Op::Mul, {unit, call.term(2)}) : unit;
}

Value rms_norm(const Call& call) {
  const Traced x = floating(call, call.tensor(0));
  const Scalar eps = call.has(3) ? call.scalar(3) : Scalar{double{std::numeric_limits<float>::epsilon()}};
  Traced result = normalize(call, x, normalized_dims(call, x), eps);
  result.eager = x.eager;
  return result;
}

Value layer_norm(const Call& call) {
  Builder& b = call.builder();
  const Traced x = floating(call, call.tensor(0));
  const std::vector<int> dims = normalized_dims(call, x);
  const Traced scaled = normalize(call, b.apply(Op::Sub, {x, mean_of(b, x, dims)}), dims, call.scalar(4));
  Traced result = call.has(3) ? b.apply(Op::Add, {scaled, call.term(3)}) : scaled;
  result.eager = x.eager;
  return result;
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"sum", "input, dim=None, keepdim=False, *, dtype=None", sum},
    {"mean", "input, dim=None, keepdim=False, *, dtype=None", mean},
    {"amax", "input, dim=None, keepdim=False", extremum<Reduction::Max>},
    {"amin", "input, dim=None, keepdim=False", extremum<Reduction::Min>},
    {"argmax", "input, dim=None, keepdim=False", arg_extremum<Reduction::Max>},
    {"argmin", "input, dim=None, keepdim=False", arg_extremum<Reduction::Min>},
    {"max", "input, dim|other=None, keepdim=False", max_or_min<Reduction::Max>},
    {"min", "input, dim|other=None, keepdim=False", max_or_min<Reduction::Min>},
    {"builtins.max", "input, dim|other=None, keepdim=False", bare_max_or_min<Reduction::Max>},
    {"builtins.min", "input, dim|other=None, keepdim=False", bare_max_or_min<Reduction::Min>},
    {"logsumexp", "input, dim=None, keepdim=False", logsumexp},
    {"any", "input, dim=None, keepdim=False", any_or_all<false>},
    {"all", "input, dim=None, keepdim=False", any_or_all<true>},
    {"var", "input, dim=None, unbiased=True, keepdim=False, *, correction=None", var},
    {"std", "input, dim=None, unbiased=True, keepdim=False, *, correction=None", standard_deviation},
    {"softmax", "input, dim, dtype=None", softmax<false>},
    {"log_softmax", "input, dim, dtype=None", softmax<true>},
    {"rms_norm", "input, normalized_shape, weight=None, eps=None", rms_norm},
    {"layer_norm", "input, normalized_shape, weight=None, bias=None, eps=1e-5", layer_norm},
});

}  // namespace

std::span<const FunctionRow> reduction_functions() { return kRows; }

}  // namespace epifuse::tracer
