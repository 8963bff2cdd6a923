// Indexing of tensors and tuples, and the functions that pick elements.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ir/tracer/functions.h"
#include "ir/types.h"

namespace epifuse::tracer {
namespace {

struct Range {
  std::int64_t start;
  std::int64_t step;
  std::int64_t count;
};

const Tuple* as_slice(const Value& value) {
  const auto* tuple = value.as<Tuple>();
  return tuple != nullptr && tuple->kind == Tuple::Kind::Slice ? tuple : nullptr;
}

// Python's `slice.indices`.
Range range_of(Builder& b, const Tuple& slice, std::int64_t size) {
  const std::vector<Value>& parts = *slice.items;
  const std::int64_t step = parts[2].as<None>() != nullptr ? 1 : to_integer(b, parts[2], "a slice's step");
  if (step == 0) b.fail("a slice's step cannot be 0");
  const std::int64_t least = step > 0 ? 0 : -1;
  const auto bound = [&](const Value& value, bool low_by_default) {
    if (value.as<None>() != nullptr) return low_by_default ? least : size + least;
    const std::int64_t index = to_integer(b, value, "a slice's bound");
    return std::clamp(index < 0 ? index + size : index, least, size + least);
  };
  const std::int64_t start = bound(parts[0], step > 0);
  const std::int64_t span = bound(parts[1], step < 0) - start;
  if (step > 0) return {start, step, span > 0 ? (span - 1) / step + 1 : 0};
  return {start, step, span < 0 ? (span + 1) / step + 1 : 0};
}

Value index_tuple(Builder& b, const Tuple& tuple, const Value& index) {
  const std::vector<Value>& items = *tuple.items;
  const std::int64_t size = std::ssize(items);
  if (const Tuple* slice = as_slice(index)) {
    const Range range = range_of(b, *slice, size);
    std::vector<Value> kept;
    kept.reserve(range.count);
    for (std::int64_t i = 0; i < range.count; ++i) kept.push_back(items[range.start + i * range.step]);
    return b.tuple(std::move(kept));
  }
  const std::int64_t position = to_integer(b, index, "a tuple's index");
  if (position < -size || position >= size)
    b.fail(fmt::format("the index {} is outside a tuple of {}", position, size));
  return items[position < 0 ? position + size : position];
}

// How many dims a `...` among `indices` would stand for.
int spare_dims(Builder& b, const Traced& x, std::span<const Value> indices) {
  const auto ellipses =
      std::ranges::count_if(indices, [](const Value& index) { return index.as<Ellipsis>() != nullptr; });
  const auto nones = std::ranges::count_if(indices, [](const Value& index) { return index.as<None>() != nullptr; });
  const std::ptrdiff_t used = std::ssize(indices) - ellipses - nones;
  if (ellipses > 1) b.fail("an index may hold only one '...'");
  if (used > x.rank())
    b.mismatch(fmt::format("{} indices are too many for the shape {}", used, describe(x.shape)), {x});
  return x.rank() - static_cast<int>(used);
}

// The dims of `indices` take the place of `dim`.
Traced pick(Builder& b, const Traced& x, int dim, const Traced& indices, bool wraps) {
  if (indices.dtype != DType::Int64 && indices.dtype != DType::Int32) {
    b.fail(fmt::format("indices must be int64 or int32, but these are {}", name_of(indices.eager)),
           "Cast numbers with .long(); for a mask, write where(mask, x, 0).");
  }
  const std::int64_t count = element_count(indices.shape);
  if (x.shape[dim] == 0 && count > 0) {
    b.mismatch(fmt::format("no index fits dim {} of the shape {}", dim, describe(x.shape)), {x, indices});
  }
  Shape shape = x.shape;
  shape.insert(shape.erase(shape.begin() + dim), indices.shape.begin(), indices.shape.end());
  return b.reshape(b.gather(x, dim, b.reshape(b.convert(indices, DType::Int64), {count}), wraps), shape);
}

Traced index_tensor(Builder& b, Traced x, std::span<const Value> indices) {
  const int spare = spare_dims(b, x, indices);
  if (std::ranges::count_if(indices, [](const Value& index) { return index.as<Traced>() != nullptr; }) > 1) {
    b.fail("only one index may be a tensor", "Flatten the dims, and combine the indices: x.flatten()[i * n + j].");
  }
  int dim = 0;
  for (const Value& index : indices) {
    if (index.as<Ellipsis>() != nullptr) {
      dim += spare;
    } else if (index.as<None>() != nullptr) {
      x = unsqueeze(b, x, dim++);
    } else if (const Tuple* slice = as_slice(index)) {
      const Range range = range_of(b, *slice, x.shape[dim]);
      if (range.step < 0) b.fail("as in PyTorch, a slice of a tensor needs a positive step");
      x = b.slice(x, dim++, range.start, range.step, range.count);
    } else if (const auto* positions = index.as<Traced>()) {
      x = pick(b, x, dim, *positions, true);
      dim += positions->rank();
    } else if (index.as<Tuple>() != nullptr) {
      b.fail("a tensor cannot be indexed by a list", "Pass the indices as a tensor, or stack the slices.");
    } else {
      x = select(b, x, dim, to_integer(b, index, "an index"));
    }
  }
  return x;
}

Value index_select(const Call& call) {
  Builder& b = call.builder();
  const Traced x = call.tensor(0);
  const Traced indices = call.tensor(2);
  if (x.shape.empty() || indices.rank() > 1) {
    b.mismatch("index_select() needs a tensor with at least one dim, and a vector of indices", {x, indices});
  }
  return pick(b, x, call.dim(1, x.rank()), b.reshape(indices, {element_count(indices.shape)}), false);
}

Value repeat_interleave(const Call& call) {
  Builder& b = call.builder();
  Traced x = call.tensor(0);
  const std::int64_t repeats = call.integer(1);
  if (repeats < 0) call.refuse(1, "at least 0");
  if (!call.has(2) || x.shape.empty()) x = b.reshape(x, {element_count(x.shape)});
  const int dim = call.has(2) ? call.dim(2, x.rank()) : 0;
  Shape repeated = x.shape;
  repeated.insert(repeated.begin() + dim + 1, repeats);
  const Traced copies = b.expand(unsqueeze(b, x, dim + 1), repeated);
  Shape shape = x.shape;
  shape[dim] *= repeats;
  if (call.has(3) && call.integer(3) != shape[dim]) call.refuse(3, std::to_string(shape[dim]));
  return b.copy(b.reshape(copies, shape));
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"index_select", "input, dim, index", index_select},
    {"repeat_interleave", "input, repeats, dim=None, *, output_size=None", repeat_interleave},
});

}  // namespace

std::span<const FunctionRow> index_functions() { return kRows; }

Value subscript(Builder& builder, const Value& value, const Value& index) {
  if (const auto* tuple = value.as<Tuple>()) return index_tuple(builder, *tuple, index);
  const auto* tensor = value.as<Traced>();
  if (tensor == nullptr) builder.fail(fmt::format("{} cannot be indexed", describe(value)));
  const auto* indices = index.as<Tuple>();
  const bool is_plain = indices != nullptr && indices->kind == Tuple::Kind::Plain;
  return index_tensor(builder, *tensor, is_plain ? std::span(*indices->items) : std::span(&index, 1));
}

}  // namespace epifuse::tracer
