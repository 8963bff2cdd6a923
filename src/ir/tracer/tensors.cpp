// Casts, sizes and new tensors.
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <numeric>

#include "ir/tracer/functions.h"
#include "ir/tracer/names.h"
#include "ir/types.h"
#include "lang/arithmetic.h"

namespace epifuse::tracer {
namespace {

// In PyTorch a written product may have 16 bits, and so may its `.dtype` and any value that seems to be float32 here.
// Such a cast may then return the tensor itself.
Traced written_cast(Builder& b, const Traced& x, DType target) {
  Traced result = b.cast(x, target);
  if (!b.takes_accum() && is_floating(x.dtype) && is_floating(target)) result.memory = x.memory;
  return result;
}

template <DType dtype>
Value cast_to(const Call& call) {
  return written_cast(call.builder(), call.tensor(0), dtype);
}

// Unlike `to`, it cannot have its float32 from a product's `.dtype`.
Value to_float(const Call& call) { return call.builder().cast(call.tensor(0), DType::Float32); }

Value to(const Call& call) {
  // `x.device` is None, so `x.to(y.device)` and `x.to(y.device, dtype)` come here too.
  const std::size_t slot = call.has(1) || call[2].as<Symbol>() == nullptr ? 1 : 2;
  Traced x = call.tensor(0);
  if (call.flag(4)) x = call.builder().copy(x);
  if (!call.has(slot)) return x;
  const DType target = call[slot].as<Traced>() != nullptr ? call.tensor(slot).nominal : call.dtype(slot);
  return written_cast(call.builder(), x, target);
}

Value type_as(const Call& call) { return written_cast(call.builder(), call.tensor(0), call.tensor(1).nominal); }
Value type_itself(const Call& call) { return symbol_of(call.dtype(0)); }
Value rank(const Call& call) { return Scalar{std::int64_t{call.tensor(0).rank()}}; }

Value size(const Call& call) {
  const Traced x = call.tensor(0);
  if (!call.has(1)) return shape_of(call.builder(), x);
  if (x.shape.empty()) call.builder().fail("a tensor of no dims has no size to ask for");
  return call.builder().scalars().size(x, call.dim(1, x.rank()));
}

Value numel(const Call& call) {
  const Traced x = call.tensor(0);
  return count_of(call.builder(), x, all_dims(x.rank()));
}

// Giving a new tensor a `dtype` is casting it.
Traced with_dtype(const Call& call, const Traced& x, std::size_t slot) {
  return call.has(slot) ? call.builder().cast(x, call.dtype(slot)) : x;
}

Value arange(const Call& call) {
  Builder& b = call.builder();
  if (!call.has(0) && !call.has(1)) b.fail("arange() needs a value for 'end'");
  const Scalar start = call.has(0) && call.has(1) ? call.scalar(0) : Scalar{std::int64_t{0}};
  const Scalar end = call.scalar(call.has(1) ? 1 : 0);
  const Scalar step = call.scalar(2);
  const double span = as_double(b.scalars().pin(end)) - as_double(b.scalars().pin(start));
  const double count = span / as_double(b.scalars().pin(step));
  if (!(count >= 0 && count < 0x1p53)) b.fail("arange() cannot reach its end from its start by its step");
  Traced x = b.arange(static_cast<std::int64_t>(std::ceil(count)));
  if (is_float(start.value) || is_float(end.value) || is_float(step.value)) x = b.convert(x, DType::Float32);
  if (Term(step).constant() != 1.0) x = b.apply(Op::Mul, {x, step});
  if (Term(start).constant() != 0.0) x = b.apply(Op::Add, {x, start});
  return with_dtype(call, x, 3);
}

Value filled(const Call& call, const Shape& shape, const Scalar& value, DType dtype, std::size_t dtype_slot) {
  Builder& b = call.builder();
  for (const std::int64_t size : shape) {
    if (size < 0) b.fail(fmt::format("the shape {} has a negative size", describe(shape)));
  }
  return with_dtype(call, b.fill(value, call.has(dtype_slot) ? compute_type(call.dtype(dtype_slot)) : dtype, shape),
                    dtype_slot);
}

Value filled_like(const Call& call, const Scalar& value, std::size_t dtype_slot) {
  const Traced model = call.tensor(0);
  Value result = filled(call, model.shape, value, model.dtype, dtype_slot);
  std::get<Traced>(result).origin = model.origin;
  if (!call.has(dtype_slot)) std::get<Traced>(result).eager = model.eager;
  return result;
}

Value full(const Call& call) { return filled(call, call.integers(0), call.scalar(1), call.term(1).dtype(), 2); }
Value full_like(const Call& call) { return filled_like(call, call.scalar(1), 2); }
Value scalar_tensor(const Call& call) { return filled(call, {}, call.scalar(0), DType::Float32, 1); }
Value tensor(const Call& call) { return filled(call, {}, call.scalar(0), call.term(0).dtype(), 1); }

template <bool one>
Value zeros_or_ones(const Call& call) {
  return filled(call, call.integers(0), {one}, DType::Float32, 1);
}

template <bool one>
Value zeros_or_ones_like(const Call& call) {
  return filled_like(call, {one}, 1);
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"Tensor.to Tensor.type", "input, dtype|other=None, device=None, non_blocking=False, copy=False", to},
    {"Tensor.type_as", "input, other", type_as},
    {"Tensor.float", "input", to_float},
    {"Tensor.half", "input", cast_to<DType::Float16>},
    {"Tensor.bfloat16", "input", cast_to<DType::BFloat16>},
    {"Tensor.long", "input", cast_to<DType::Int64>},
    {"Tensor.int", "input", cast_to<DType::Int32>},
    {"Tensor.char", "input", cast_to<DType::Int8>},
    {"Tensor.byte", "input", cast_to<DType::UInt8>},
    {"Tensor.bool", "input", cast_to<DType::Bool>},
    {"finfo iinfo", "type", type_itself},
    {"Tensor.size", "input, dim=None", size},
    {"Tensor.dim", "input", rank},
    {"numel", "input", numel},
    {"arange", "start=None, end=None, step=1, *, dtype=None, device=None", arange},
    {"zeros", "*size, dtype=None, device=None", zeros_or_ones<false>},
    {"ones", "*size, dtype=None, device=None", zeros_or_ones<true>},
    {"full", "size, fill_value, *, dtype=None, device=None", full},
    {"zeros_like", "input, *, dtype=None, device=None", zeros_or_ones_like<false>},
    {"ones_like", "input, *, dtype=None, device=None", zeros_or_ones_like<true>},
    {"full_like", "input, fill_value, *, dtype=None, device=None", full_like},
    {"tensor", "data, *, dtype=None, device=None", tensor},
    {"scalar_tensor", "s, *, dtype=None, device=None", scalar_tensor},
});

}  // namespace

std::vector<int> all_dims(int rank) {
  std::vector<int> dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

Tuple shape_of(Builder& builder, const Traced& x) {
  std::vector<Value> sizes;
  for (const int dim : all_dims(x.rank())) sizes.emplace_back(builder.scalars().size(x, dim));
  return builder.tuple(std::move(sizes));
}

Scalar count_of(Builder& builder, const Traced& x, const std::vector<int>& dims) {
  Scalars& scalars = builder.scalars();
  Scalar count{std::int64_t{1}};
  for (const int dim : dims)
    count = count.step ? scalars.apply(Op::Mul, {count, scalars.size(x, dim)}) : scalars.size(x, dim);
  return count;
}

std::span<const FunctionRow> tensor_functions() { return kRows; }

}  // namespace epifuse::tracer
