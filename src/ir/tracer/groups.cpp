// Functions that cut a tensor into pieces along a dim, or join pieces.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ir/tracer/functions.h"
#include "ir/types.h"

namespace epifuse::tracer {
namespace {

int cut_dim(const Call& call, const Traced& x, std::size_t slot) {
  if (x.shape.empty()) call.builder().fail(fmt::format("{}() needs a tensor with at least one dim", call.name()));
  return call.dim(slot, x.rank());
}

// `count` pieces of `size`, the last of which may be shorter.
Tuple even_pieces(Builder& b, const Traced& x, int dim, std::int64_t size, std::int64_t count) {
  std::vector<Value> pieces;
  for (std::int64_t start = 0; std::ssize(pieces) < count; start += size) {
    b.spend(1);
    pieces.emplace_back(b.slice(x, dim, start, 1, std::min(size, x.shape[dim] - start)));
  }
  return b.tuple(std::move(pieces));
}

Value chunk(const Call& call) {
  const Traced x = call.tensor(0);
  const int dim = cut_dim(call, x, 2);
  const std::int64_t chunks = call.integer(1);
  if (chunks <= 0) call.refuse(1, "positive");
  const std::int64_t whole = x.shape[dim];
  const std::int64_t size = whole == 0 ? 0 : ceil_div(whole, std::min(chunks, whole));
  return even_pieces(call.builder(), x, dim, size, whole == 0 ? chunks : ceil_div(whole, size));
}

Value split(const Call& call) {
  Builder& b = call.builder();
  const Traced x = call.tensor(0);
  const int dim = cut_dim(call, x, 2);
  const std::int64_t whole = x.shape[dim];
  if (call[1].as<Tuple>() == nullptr) {
    if (call.integer(1) < (whole == 0 ? 0 : 1)) call.refuse(1, "positive");
    const std::int64_t size = std::min(call.integer(1), whole);
    return even_pieces(b, x, dim, size, whole == 0 ? 1 : ceil_div(whole, size));
  }
  const Shape sizes = call.integers(1);
  std::vector<Value> pieces;
  std::int64_t start = 0;
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > whole - start) break;
    pieces.emplace_back(b.slice(x, dim, start, 1, size));
    start += size;
  }
  if (start != whole || pieces.size() != sizes.size()) {
    b.mismatch(
        fmt::format("the sizes {} do not add up to dim {} of the shape {}", describe(sizes), dim, describe(x.shape)),
        {x});
  }
  return b.tuple(std::move(pieces));
}

Value unbind(const Call& call) {
  const Traced x = call.tensor(0);
  return unbind_along(call.builder(), x, cut_dim(call, x, 1));
}

Value select_call(const Call& call) {
  const Traced x = call.tensor(0);
  return select(call.builder(), x, cut_dim(call, x, 1), call.integer(2));
}

Value narrow(const Call& call) {
  const Traced x = call.tensor(0);
  const int dim = cut_dim(call, x, 1);
  const std::int64_t start = call.integer(2) < 0 ? call.integer(2) + x.shape[dim] : call.integer(2);
  const std::int64_t length = call.integer(3);
  if (start < 0 || length < 0 || length > x.shape[dim] - start) {
    call.builder().mismatch(fmt::format("{} elements from {} do not lie in dim {} of the shape {}", length,
                                        call.integer(2), dim, describe(x.shape)),
                            {x});
  }
  return call.builder().slice(x, dim, start, 1, length);
}

Value glu(const Call& call) {
  Builder& b = call.builder();
  const Traced x = call.tensor(0);
  const int dim = cut_dim(call, x, 1);
  if (x.shape[dim] % 2 != 0)
    b.mismatch(fmt::format("glu() cannot halve dim {} of the shape {}", dim, describe(x.shape)), {x});
  const std::int64_t half = x.shape[dim] / 2;
  return b.apply(Op::Mul, {b.slice(x, dim, 0, 1, half), b.apply(Op::Sigmoid, {b.slice(x, dim, half, 1, half)})});
}

// The parts' shapes must agree in every dim but `free_dim`.
void check_parts(const Call& call, const std::vector<Traced>& parts, int free_dim) {
  const Traced& first = parts.front();
  for (const Traced& part : parts) {
    const auto agrees = [&](int dim) { return dim == free_dim || part.shape[dim] == first.shape[dim]; };
    if (part.rank() == first.rank() && std::ranges::all_of(all_dims(part.rank()), agrees)) continue;
    call.builder().mismatch(
        fmt::format("{}() cannot join the shapes {} and {}", call.name(), describe(first.shape), describe(part.shape)),
        {first, part});
  }
}

Value cat(const Call& call) {
  const std::vector<Traced> parts = call.tensors(0);
  const int dim = cut_dim(call, parts.front(), 1);
  check_parts(call, parts, dim);
  return call.builder().cat(parts, dim);
}

Value stack(const Call& call) {
  std::vector<Traced> parts = call.tensors(0);
  const int dim = call.dim(1, parts.front().rank() + 1);
  check_parts(call, parts, -1);
  for (Traced& part : parts) part = unsqueeze(call.builder(), part, dim);
  return call.builder().cat(parts, dim);
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"chunk", "input, chunks, dim=0", chunk},
    {"split split_with_sizes", "input|tensor, split_size_or_sections|split_size|split_sizes, dim=0", split},
    {"unbind", "input, dim=0", unbind},
    {"select", "input, dim, index", select_call},
    {"narrow", "input, dim, start, length", narrow},
    {"glu", "input, dim=-1", glu},
    {"cat concat concatenate", "tensors, dim=0", cat},
    {"stack", "tensors, dim=0", stack},
});

}  // namespace

Traced select(Builder& builder, const Traced& x, int dim, std::int64_t index) {
  const std::int64_t size = x.shape[dim];
  if (index < -size || index >= size) {
    builder.mismatch(fmt::format("the index {} is outside dim {} of the shape {}", index, dim, describe(x.shape)), {x});
  }
  return drop_dims(builder, builder.slice(x, dim, index < 0 ? index + size : index, 1, 1), {dim});
}

Tuple unbind_along(Builder& builder, const Traced& x, int dim) {
  builder.spend(x.shape[dim]);
  std::vector<Value> pieces;
  pieces.reserve(x.shape[dim]);
  for (std::int64_t index = 0; index < x.shape[dim]; ++index) pieces.emplace_back(select(builder, x, dim, index));
  return builder.tuple(std::move(pieces));
}

std::span<const FunctionRow> group_functions() { return kRows; }

}  // namespace epifuse::tracer
