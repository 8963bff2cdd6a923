// Views that keep every element.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "ir/tracer/functions.h"
#include "ir/types.h"

namespace epifuse::tracer {
namespace {

// `sizes` with its -1 filled in so that it holds `count` elements of `x`.
Shape infer_sizes(Builder& b, const Traced& x, Shape sizes, std::int64_t count) {
  if (std::ranges::count(sizes, -1) > 1 || std::ranges::any_of(sizes, [](std::int64_t size) { return size < -1; })) {
    b.fail(fmt::format("in the sizes {}, one may be -1 and no other may be negative", describe(sizes)));
  }
  b.check(sizes);
  const auto unknown = std::ranges::find(sizes, -1);
  const std::int64_t known = std::abs(element_count(sizes));
  if (unknown == sizes.end() ? known != count : known == 0 || count % known != 0) {
    b.mismatch(
        fmt::format("the sizes {} do not fit {} elements of the shape {}", describe(sizes), count, describe(x.shape)),
        {x});
  }
  if (unknown != sizes.end()) *unknown = count / known;
  return sizes;
}

Traced reshape_to(Builder& b, const Traced& x, const Shape& sizes) {
  return b.reshape(x, infer_sizes(b, x, sizes, element_count(x.shape)));
}

// Puts `sizes` in the place of the dims from `first` up to `end`.
Traced replace_dims(Builder& b, const Traced& x, int first, int end, const Shape& sizes) {
  Shape shape = x.shape;
  shape.insert(shape.erase(shape.begin() + first, shape.begin() + end), sizes.begin(), sizes.end());
  return b.reshape(x, shape);
}

Traced expand_to(Builder& b, const Traced& x, const Shape& sizes) {
  Shape shape = sizes;
  const std::ptrdiff_t added = std::ssize(sizes) - x.rank();
  bool fits = added >= 0;
  for (std::ptrdiff_t dim = 0; fits && dim < std::ssize(shape); ++dim) {
    const std::int64_t own = dim < added ? 1 : x.shape[dim - added];
    if (dim >= added && shape[dim] == -1) shape[dim] = own;
    fits = shape[dim] >= 0 && (own == 1 || own == shape[dim]);
  }
  if (!fits) b.mismatch(fmt::format("the shape {} cannot be expanded to {}", describe(x.shape), describe(sizes)), {x});
  return b.expand(x, shape);
}

Value reshape(const Call& call) { return reshape_to(call.builder(), call.tensor(0), call.integers(1)); }
Value reshape_as(const Call& call) { return reshape_to(call.builder(), call.tensor(0), call.tensor(1).shape); }
Value expand(const Call& call) { return expand_to(call.builder(), call.tensor(0), call.integers(1)); }
Value expand_as(const Call& call) { return expand_to(call.builder(), call.tensor(0), call.tensor(1).shape); }
Value same(const Call& call) { return call.term(0); }
Value clone(const Call& call) { return call.builder().copy(call.tensor(0)); }

Value flatten(const Call& call) {
  const Traced x = call.tensor(0);
  const int first = call.dim(1, x.rank());
  const int last = call.dim(2, x.rank());
  if (first > last) call.builder().fail("'start_dim' of flatten() comes after its 'end_dim'");
  const int end = std::min(last + 1, x.rank());
  return replace_dims(call.builder(), x, first, end, {element_count({x.shape.begin() + first, x.shape.begin() + end})});
}

Value unflatten(const Call& call) {
  Builder& b = call.builder();
  const Traced x = call.tensor(0);
  const int dim = call.dim(1, x.rank());
  const Shape sizes = call.integers(2);
  if (x.shape.empty() || sizes.empty()) b.fail("unflatten() needs a dim, and at least one size for it");
  return replace_dims(b, x, dim, dim + 1, infer_sizes(b, x, sizes, x.shape[dim]));
}

Value squeeze(const Call& call) {
  const Traced x = call.tensor(0);
  std::vector<int> dims = call.has(1) ? call.dims(1, x.rank()) : all_dims(x.rank());
  std::erase_if(dims, [&](int dim) { return x.shape[dim] != 1; });
  return drop_dims(call.builder(), x, dims);
}

Value unsqueeze_call(const Call& call) {
  const Traced x = call.tensor(0);
  return unsqueeze(call.builder(), x, call.dim(1, x.rank() + 1));
}

Value permute(const Call& call) {
  const Traced x = call.tensor(0);
  const std::vector<int> dims = call.dims(1, x.rank());
  if (dims.size() != x.shape.size()) {
    call.builder().mismatch(fmt::format("permute() names {} dims, but the shape is {}", dims.size(), describe(x.shape)),
                            {x});
  }
  return call.builder().permute(x, dims);
}

Traced swap_dims(Builder& b, const Traced& x, int first, int second) {
  if (first == second) return x;
  std::vector<int> dims = all_dims(x.rank());
  std::swap(dims[first], dims[second]);
  return b.permute(x, dims);
}

Value transpose(const Call& call) {
  const Traced x = call.tensor(0);
  return swap_dims(call.builder(), x, call.dim(1, x.rank()), call.dim(2, x.rank()));
}

Value transpose_matrix(const Call& call) {
  const Traced x = call.tensor(0);
  if (x.rank() > 2)
    call.builder().fail(fmt::format("t() takes at most two dims, but the shape is {}", describe(x.shape)), "Use .mT.");
  return swap_dims(call.builder(), x, 0, x.rank() / 2);
}

Value movedim(const Call& call) {
  const Traced x = call.tensor(0);
  const std::vector<int> sources = call.dims(1, x.rank());
  const std::vector<int> destinations = call.dims(2, x.rank());
  if (sources.size() != destinations.size()) call.builder().fail("movedim() needs one destination for each source");
  std::vector<int> dims = all_dims(x.rank());
  std::erase_if(dims, [&](int dim) { return std::ranges::count(sources, dim) > 0; });
  for (const int place : all_dims(x.rank())) {
    const auto moved = std::ranges::find(destinations, place);
    if (moved != destinations.end()) dims.insert(dims.begin() + place, sources[moved - destinations.begin()]);
  }
  return call.builder().permute(x, dims);
}

constexpr auto kRows = std::to_array<FunctionRow>({
    {"reshape view", "input, *shape|size|new_shape", reshape},
    {"Tensor.reshape_as Tensor.view_as", "input, other", reshape_as},
    {"flatten", "input, start_dim=0, end_dim=-1", flatten},
    {"unflatten", "input, dim, sizes", unflatten},
    {"squeeze", "input, *dim=None", squeeze},
    {"unsqueeze", "input, dim", unsqueeze_call},
    {"expand broadcast_to", "input, *size", expand},
    {"Tensor.expand_as", "input, other", expand_as},
    {"permute", "input, *dims|indices", permute},
    {"transpose swapaxes swapdims", "input, dim0|axis0, dim1|axis1", transpose},
    {"t", "input", transpose_matrix},
    {"movedim moveaxis", "input, source, destination", movedim},
    {"identity contiguous detach", "input", same},
    {"clone", "input", clone},
});

}  // namespace

Traced unsqueeze(Builder& builder, const Traced& x, int dim) { return replace_dims(builder, x, dim, dim, {1}); }

Traced drop_dims(Builder& builder, const Traced& x, const std::vector<int>& dims) {
  Shape shape;
  for (const int dim : all_dims(x.rank())) {
    if (std::ranges::count(dims, dim) == 0) shape.push_back(x.shape[dim]);
  }
  return builder.reshape(x, shape);
}

std::span<const FunctionRow> view_functions() { return kRows; }

}  // namespace epifuse::tracer
