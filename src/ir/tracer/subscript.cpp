// Indexing of tensors and tuples, and the functions that pick elements.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>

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

// The indices as int64, none of them negative. One that is out of bounds is an error wherever this is computed.
Traced checked(Builder& b, const Traced& indices, std::int64_t size, bool wraps) {
  return pick(b, b.arange(size), 0, indices, wraps);
}

// Indexes each of `dims` by a tensor. These broadcast, and their dims go first unless `dims` are neighbours.
Traced pick_together(Builder& b, Traced x, const std::vector<int>& dims, const std::vector<Traced>& indices) {
  if (dims.size() == 1) return pick(b, x, dims[0], indices[0], true);
  Traced joint = checked(b, indices[0], x.shape[dims[0]], true);
  for (std::size_t i = 1; i < dims.size(); ++i) {
    const Traced outer = b.apply(Op::Mul, {joint, count_of(b, x, {dims[i]})});
    joint = b.apply(Op::Add, {outer, checked(b, indices[i], x.shape[dims[i]], true)});
  }
  int first = dims[0];
  if (dims.back() - first >= std::ssize(dims)) {
    std::vector<int> order = all_dims(x.rank());
    std::ranges::stable_partition(order, [&](int dim) { return std::ranges::binary_search(dims, dim); });
    x = b.permute(x, order);
    first = 0;
  }
  Shape shape = x.shape;
  const auto begin = shape.begin() + first;
  *begin = element_count(Shape(begin, begin + std::ssize(dims)));
  shape.erase(begin + 1, begin + std::ssize(dims));
  return pick(b, b.reshape(x, shape), first, joint, false);
}

Traced index_tensor(Builder& b, Traced x, std::span<const Value> indices) {
  const int spare = spare_dims(b, x, indices);
  std::vector<int> picked_dims;
  std::vector<Traced> pickers;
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
    } else if (const auto* position = index.as<Traced>(); position != nullptr && position->shape.empty()) {
      // As in PyTorch, it counts as an integer: it moves no dim, and gives a view.
      const Memory memory = x.memory;
      x = pick(b, x, dim, *position, true);
      x.memory = memory;
    } else if (const auto* positions = index.as<Traced>()) {
      picked_dims.push_back(dim++);
      pickers.push_back(*positions);
    } else if (index.as<Tuple>() != nullptr) {
      b.fail("a tensor cannot be indexed by a list", "Pass the indices as a tensor, or stack the slices.");
    } else {
      x = select(b, x, dim, to_integer(b, index, "an index"));
    }
  }
  return pickers.empty() ? x : pick_together(b, x, picked_dims, pickers);
}

Value gather(const Call& call) {
  Builder& b = call.builder();
  const auto with_a_dim = [&](const Traced& t) { return t.shape.empty() ? b.reshape(t, {1}) : t; };
  Traced x = with_a_dim(call.tensor(0));
  const Traced indices = with_a_dim(call.tensor(2));
  const int dim = call.dim(1, x.rank());
  for (int other = 0; other < x.rank(); ++other) {
    if (indices.rank() != x.rank() || (other != dim && indices.shape[other] > x.shape[other])) {
      b.mismatch(fmt::format("gather() needs indices that fit in the shape {}, but for dim {}", describe(x.shape), dim),
                 {x, indices});
    }
    if (other != dim) x = b.slice(x, other, 0, 1, indices.shape[other]);
  }
  return b.reshape(gather_elements(b, x, dim, indices), call.tensor(2).shape);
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

Value index_copy(const Call& call) {
  Builder& b = call.builder();
  const Traced x = call.tensor(0);
  const Traced indices = call.tensor(2);
  const Traced source = call.tensor(3);
  if (x.shape.empty() || indices.rank() != 1 || indices.dtype != DType::Int64) {
    b.mismatch("index_copy() needs a tensor with at least one dim, and an int64 vector of indices", {x, indices});
  }
  const int dim = call.dim(1, x.rank());
  Shape shape = x.shape;
  shape[dim] = indices.shape[0];
  if (source.shape != shape || source.dtype != x.dtype || (x.shape[dim] == 0 && shape[dim] > 0)) {
    b.mismatch(fmt::format("index_copy() needs a source of the tensor's type, with the shape {}, and places for it",
                           describe(shape)),
               {x, indices, source});
  }
  return b.scatter(x, dim, indices, source);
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
    {"gather", "input, dim, index, *, sparse_grad=False", gather},
    {"index_copy", "input, dim, index, source", index_copy},
    {"index_select", "input, dim, index", index_select},
    {"repeat_interleave", "input, repeats, dim=None, *, output_size=None", repeat_interleave},
});

}  // namespace

std::span<const FunctionRow> index_functions() { return kRows; }

Traced gather_elements(Builder& builder, const Traced& x, int dim, const Traced& indices) {
  const Traced places = checked(builder, indices, x.shape[dim], false);
  if (x.origin.kind == Origin::Kind::Elements && is_floating(x.dtype) && indices.shape[dim] == 1 && x.shape[dim] > 0) {
    // As a maximum over a mask, one element of each row is found without storing the product.
    constexpr double kNone = -std::numeric_limits<double>::infinity();
    Shape along(x.shape.size(), 1);
    along[dim] = x.shape[dim];
    // In 64 bits, the comparison makes a wide tile's epilogue spill.
    const DType narrow = x.shape[dim] <= std::numeric_limits<std::int32_t>::max() ? DType::Int32 : DType::Int64;
    const Traced positions = builder.convert(builder.reshape(builder.arange(x.shape[dim]), along), narrow);
    const Traced is_named = builder.apply(Op::Equal, {positions, builder.convert(indices, narrow)});
    const Traced found = builder.reduce(Reduction::Max, builder.apply(Op::Where, {is_named, x, kNone}), {dim});
    // Reading `places` only here has each index checked once, and not in every tile.
    Traced result = builder.copy(x);
    result.node = builder.apply(Op::Where, {builder.apply(Op::Equal, {places, indices}), found, kNone}).node;
    result.shape = indices.shape;
    return result;
  }
  const std::int64_t count = element_count(x.shape);
  const std::vector<int> dims = all_dims(x.rank());
  const Traced firsts = builder.slice(builder.reshape(builder.arange(count), x.shape), dim, 0, 1,
                                      std::min<std::int64_t>(x.shape[dim], 1));
  const Traced steps = builder.apply(Op::Mul, {places, count_of(builder, x, {dims.begin() + dim + 1, dims.end()})});
  return pick(builder, builder.reshape(x, {count}), 0, builder.apply(Op::Add, {firsts, steps}), false);
}

Value subscript(Builder& builder, const Value& value, const Value& index) {
  if (const auto* tuple = value.as<Tuple>()) return index_tuple(builder, *tuple, index);
  const auto* tensor = value.as<Traced>();
  if (tensor == nullptr) builder.fail(fmt::format("{} cannot be indexed", describe(value)));
  const auto* indices = index.as<Tuple>();
  const bool is_plain = indices != nullptr && indices->kind == Tuple::Kind::Plain;
  return index_tensor(builder, *tensor, is_plain ? std::span(*indices->items) : std::span(&index, 1));
}

}  // namespace epifuse::tracer
