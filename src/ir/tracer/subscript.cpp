// Indexing of tensors and tuples.
#include <fmt/format.h>

#include <algorithm>

#include "ir/tracer/functions.h"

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

Traced index_tensor(Builder& b, Traced x, std::span<const Value> indices) {
  const int spare = spare_dims(b, x, indices);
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
    } else if (index.as<Traced>() != nullptr || index.as<Tuple>() != nullptr) {
      b.fail("a tensor cannot be indexed by a tensor or a list",
             "Look values up with a mask: where(arange(n) == labels[:, None], x, 0).sum(-1).");
    } else {
      x = select(b, x, dim, to_integer(b, index, "an index"));
    }
  }
  return x;
}

}  // namespace

Value subscript(Builder& builder, const Value& value, const Value& index) {
  if (const auto* tuple = value.as<Tuple>()) return index_tuple(builder, *tuple, index);
  const auto* tensor = value.as<Traced>();
  if (tensor == nullptr) builder.fail(fmt::format("{} cannot be indexed", describe(value)));
  const auto* indices = index.as<Tuple>();
  const bool is_plain = indices != nullptr && indices->kind == Tuple::Kind::Plain;
  return index_tensor(builder, *tensor, is_plain ? std::span(*indices->items) : std::span(&index, 1));
}

}  // namespace epifuse::tracer
