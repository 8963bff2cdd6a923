#include "ir/tracer/builder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "epifuse/error.h"
#include "ir/convert.h"
#include "ir/types.h"
#include "lang/limits.h"

namespace epifuse::tracer {
namespace {

// In units of one item of a tuple. The longest program of the longest composites stays within it.
constexpr std::size_t kNodeWork = 2;
constexpr std::size_t kWritesPerWork = 16;
constexpr std::size_t kMostWork = kMaxOperations * 64;
// Far above any tensor's, and low enough that sums of sizes and sizes in bytes cannot overflow.
constexpr double kMostElements = 0x1p59;
// A longer name is dropped, so that its copies cannot fill memory.
constexpr std::size_t kLongestName = 256;

}  // namespace

DType promote(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::UInt8 && high == DType::Int8) return DType::Int16;
  return is_floating(low) && low != high ? DType::Float32 : high;
}

std::string describe(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

bool has_too_many_elements(const Shape& shape) {
  double elements = 1;
  for (const std::int64_t size : shape) elements *= static_cast<double>(std::max<std::int64_t>(size, 1));
  return elements > kMostElements;
}

void Builder::fail(std::string_view reason, std::string_view remedy) const {
  graph_.source->fail(location_, reason, remedy);
}

void Builder::mismatch(std::string_view reason, const std::vector<Traced>& tensors) const {
  std::vector<bool> involved(graph_.nodes.size());
  for (const Traced& tensor : tensors) involved[tensor.node] = true;
  for (std::size_t id = involved.size(); id-- > 0;) {
    if (!involved[id] || descriptions_.contains(static_cast<NodeId>(id))) continue;
    for (const NodeId operand : graph_.nodes[id].operands) involved[operand] = true;
  }
  std::vector<std::string_view> seen;
  for (const auto& [id, description] : descriptions_) {
    if (involved[id]) seen.push_back(description);
  }
  throw OperandError(
      graph_.source->report(location_, reason, seen.empty() ? "" : fmt::format("Here {}.", fmt::join(seen, ", "))));
}

Tuple Builder::tuple(std::vector<Value> items, Tuple::Kind kind) {
  std::size_t weight = 1;
  for (const Value& item : items) weight += item.as<Tuple>() != nullptr ? item.as<Tuple>()->weight : 1;
  spend(weight);
  return {std::make_shared<const std::vector<Value>>(std::move(items)), kind, weight};
}

void Builder::spend(std::size_t work) {
  if (work > kMostWork - spent_)
    fail(fmt::format("the program expands far beyond the limit of {} operations", kMaxOperations));
  spent_ += work;
}

void Builder::check(const Shape& shape) const {
  if (shape.size() > kMaxRank) fail(fmt::format("this has rank {}, above the limit of {}", shape.size(), kMaxRank));
  if (has_too_many_elements(shape)) fail(fmt::format("the shape {} has too many elements", describe(shape)));
}

Traced Builder::add(Node node) {
  check(node.shape);
  spend(kNodeWork);
  node.location = location_;
  Traced result{static_cast<NodeId>(graph_.nodes.size()), node.dtype, node.shape, node.dtype, node.dtype};
  result.memory = aliases_.fresh();
  NodeId product = node.kind == NodeKind::MatMul ? result.node : -1;
  for (const NodeId operand : node.operands) product = std::max(product, product_behind_[operand]);
  product_behind_.push_back(product);
  graph_.nodes.push_back(std::move(node));
  return result;
}

Traced Builder::add_view(const Traced& x, Node node) {
  node.dtype = x.dtype;
  node.operands = {x.node};
  Traced view = x;
  view.shape = node.shape;
  view.node = add(std::move(node)).node;
  return view;
}

Traced Builder::input(int index, const std::string& name, const Tensor& tensor) {
  const std::string description = fmt::format("{} is {}", name, epifuse::describe(tensor.dtype, tensor.shape));
  if (tensor.shape.size() > kMaxRank) {
    throw OperandError(fmt::format("{}, whose rank is above the limit of {}", description, kMaxRank));
  }
  if (tensor.dtype == DType::Float64) {
    throw OperandError(fmt::format(
        "{}, but programs compute in float32, which would lose its digits: cast it to float32 first", description));
  }
  Traced result =
      add({.kind = NodeKind::Input, .dtype = compute_type(tensor.dtype), .shape = tensor.shape, .index = index});
  result.nominal = result.eager = tensor.dtype;
  introduce(result, name);
  return result;
}

void Builder::introduce(const Traced& x, const std::string& name) {
  graph_.nodes[x.node].name = name;
  descriptions_[x.node] = fmt::format("{} is {}", name, epifuse::describe(x.nominal, x.shape));
}

Traced Builder::arange(std::int64_t count) { return add({NodeKind::Arange, DType::Int64, {count}}); }

Traced Builder::fill(const Scalar& value, DType dtype, const Shape& shape) {
  if (value.step) return add({.kind = NodeKind::Number, .dtype = dtype, .shape = shape, .index = *value.step});
  return add({.kind = NodeKind::Constant, .dtype = dtype, .shape = shape, .value = epifuse::cast(value.value, dtype)});
}

Traced Builder::tensor(const Term& term) {
  return term.tensor() != nullptr ? *term.tensor() : fill(*term.scalar(), term.dtype(), {});
}

Traced Builder::convert(const Traced& x, DType dtype) {
  if (x.dtype == dtype) return x;
  Traced result = cast(x, dtype);
  result.is_cast = false;
  return result;
}

Traced Builder::cast(const Traced& x, DType target) {
  Traced result = x;
  // A value of the type needs no rounding, but an e5m2 input may hold an infinity, which a cast saturates.
  const bool exact = target == x.dtype || (target == x.nominal && (x.is_cast || target != DType::Float8E5M2));
  if (!exact) {
    result = add({.kind = NodeKind::Cast,
                  .dtype = compute_type(target),
                  .shape = x.shape,
                  .operands = {read(x)},
                  .target = target});
    result.origin = x.origin;
  } else if (target != x.nominal) {
    result = copy(x);
  }
  if (target == x.eager) result.memory = x.memory;  // PyTorch returns the tensor itself
  result.nominal = result.eager = target;
  result.is_cast = true;
  return result;
}

Traced Builder::reduce(Reduction reduction, const Traced& x, const std::vector<int>& dims) {
  Node node{.kind = NodeKind::Reduce,
            .dtype = x.dtype,
            .shape = x.shape,
            .operands = {read(x)},
            .reduction = reduction,
            .dims = dims};
  for (const int dim : dims) node.shape[dim] = 1;
  Traced result = dims.empty() ? Traced{x.node, x.dtype, x.shape, x.dtype} : add(std::move(node));
  result.eager = x.eager;
  result.memory = aliases_.fresh();
  const bool of_elements = x.origin.kind == Origin::Kind::Elements;
  result.origin = {Origin::Kind::Reduced, of_elements ? element_count(x.shape) : x.origin.reduced_from};
  return result;
}

Traced Builder::cat(const std::vector<Traced>& parts, int dim) {
  Node node{.kind = NodeKind::Cat, .shape = parts.front().shape, .dims = {dim}};
  node.shape[dim] = 0;
  DType nominal = parts.front().nominal;
  DType eager = parts.front().eager;
  Origin origin;
  for (const Traced& part : parts) {
    nominal = promote(nominal, part.nominal);
    eager = promote(eager, part.eager);
    origin = {std::max(origin.kind, part.origin.kind), std::max(origin.reduced_from, part.origin.reduced_from)};
    node.shape[dim] += part.shape[dim];
    check(node.shape);
  }
  node.dtype = compute_type(nominal);
  for (const Traced& part : parts) node.operands.push_back(read(convert(part, node.dtype)));
  Traced result = add(std::move(node));
  result.origin = origin;
  result.eager = eager;
  // Integers that join a narrow floating type are not rounded to it.
  if (std::ranges::all_of(parts, [&](const Traced& part) { return part.dtype == result.dtype; }))
    result.nominal = nominal;
  result.is_cast = std::ranges::all_of(parts, &Traced::is_cast);
  return result;
}

Traced Builder::gather(const Traced& x, int dim, const Traced& indices, bool wraps) {
  Node node{.kind = NodeKind::Gather,
            .dtype = x.dtype,
            .shape = x.shape,
            .operands = {read(x), read(indices)},
            .dims = {dim},
            .start = wraps ? -x.shape[dim] : 0};
  node.shape[dim] = indices.shape[0];
  Traced result = copy(x);
  result.shape = node.shape;
  result.node = add(std::move(node)).node;
  return result;
}

Traced Builder::scatter(const Traced& x, int dim, const Traced& indices, const Traced& source) {
  if (graph_.nodes[read(x)].kind != NodeKind::Input) {
    fail("index_copy() writes into a parameter, and this is a view or a computed value", "Pass it as a parameter.");
  }
  Traced result = copy(x);
  result.node = add({.kind = NodeKind::Scatter,
                     .dtype = x.dtype,
                     .shape = x.shape,
                     .operands = {read(x), read(indices), read(source)},
                     .dims = {dim}})
                    .node;
  return result;
}

Traced Builder::reshape(const Traced& x, const Shape& shape) {
  return shape == x.shape ? x : add_view(x, {.kind = NodeKind::Reshape, .shape = shape});
}

Traced Builder::permute(const Traced& x, const std::vector<int>& dims) {
  Node node{.kind = NodeKind::Permute, .dims = dims};
  for (const int dim : dims) node.shape.push_back(x.shape[dim]);
  return add_view(x, std::move(node));
}

Traced Builder::slice(const Traced& x, int dim, std::int64_t start, std::int64_t step, std::int64_t count) {
  if (count == x.shape[dim]) return x;
  // A step past the end selects no more than one that reaches it, and cannot overflow later.
  Node node{
      .kind = NodeKind::Slice, .shape = x.shape, .dims = {dim}, .start = start, .step = std::min(step, x.shape[dim])};
  node.shape[dim] = count;
  const Cut cut{x.node, dim, start, node.step, count};
  Traced result = add_view(x, std::move(node));
  result.memory.narrow(cut);
  return result;
}

Traced Builder::expand(const Traced& x, const Shape& shape) {
  Shape padded = x.shape;
  padded.insert(padded.begin(), shape.size() - padded.size(), 1);
  const Traced ranked = reshape(x, padded);
  return shape == padded ? ranked : add_view(ranked, {.kind = NodeKind::Expand, .shape = shape});
}

Traced Builder::copy(Traced x) {
  x.node = read(x);
  x.memory = aliases_.fresh();
  return x;
}

NodeId Builder::read(const Traced& x) {
  spend(aliases_.writes_to_owner(x.memory) / kWritesPerWork);
  if (const std::optional<Location> where = aliases_.overwritten(x.memory)) {
    graph_.source->fail(*where,
                        fmt::format("in PyTorch this update also changes a value that line {} reads under another name",
                                    location_.line),
                        "Write x = x + y to leave the old value as it is.");
  }
  return x.node;
}

void Builder::name(const Traced& x, std::string_view name) {
  if (graph_.nodes[x.node].name.empty() && name.size() <= kLongestName) graph_.nodes[x.node].name = name;
}

}  // namespace epifuse::tracer
