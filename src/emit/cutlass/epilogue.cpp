#include "emit/cutlass/epilogue.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "emit/cutlass/number_fields.h"
#include "epifuse/error.h"
#include "ir/types.h"

namespace epifuse::evt {
namespace {

/// Far more than nvcc can take as visitors. It also bounds the recursion here.
constexpr std::size_t kMostNodes = 1000;

constexpr std::string_view kUseOurs = "use the default back end, which has no such limit";
constexpr std::string_view kNoFeedback =
    "a reduction's result feeding back into elements or into another reduction: a visitor has it only after the last "
    "tile";
constexpr std::string_view kNoNeighbours =
    "slicing, joining or repeating the product, or combining two of its elements: a visitor sees one at a time";
constexpr std::string_view kNoIndexing = "indexing by a tensor: a visitor reads each input through one set of strides";
constexpr std::string_view kNoSplitAxis =
    "a view or reduction that splits or mixes the product's dims: a visitor has one stride each for M, N and the batch";

bool is_reduced(const Placement& placement) {
  return std::ranges::any_of(placement.digits, [](const std::vector<Digit>& digits) {
    return std::ranges::find(digits, 0, &Digit::stride) != digits.end();
  });
}

/// For each of the operand's dims, its stride in the node's row-major order. The node is a Permute or a Reduce.
Shape strides_in_result(const Node& node) {
  const Shape units = contiguous_strides(node.shape);
  Shape strides = units;
  for (std::size_t at = 0; at < node.dims.size(); ++at) {
    strides[node.dims[at]] = node.kind == NodeKind::Permute ? units[at] : 0;
  }
  return strides;
}

/// For each of the node's dims, its stride in the operand's row-major order. The node is a Permute, Expand or Slice.
Shape strides_in_operand(const Node& node, const Node& operand) {
  const Shape units = contiguous_strides(operand.shape);
  Shape strides = units;
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    if (node.kind == NodeKind::Permute) strides[dim] = units[node.dims[dim]];
    if (node.kind == NodeKind::Expand && operand.shape[dim] == 1) strides[dim] = 0;
  }
  if (node.kind == NodeKind::Slice) strides[node.dims[0]] *= node.step;
  return strides;
}

int misalignment_of(const Tensor& tensor, std::int64_t offset) {
  return static_cast<int>((reinterpret_cast<std::uintptr_t>(tensor.data) + offset * bytes_of(tensor.dtype)) %
                          kAlignment);
}

/// `outer` is the tensor's dim that is not K, counted from the end.
Access operand_access(const Factor& tensor, int outer, const std::string& field) {
  const Shape batch(tensor.shape.begin(), tensor.shape.end() - 2);
  const auto placed = restride(place_product({1, 1, element_count(batch)}), batch, tensor.strides);
  const std::optional<PerAxis> strides = placed ? placed->strides() : std::nullopt;
  if (!strides) {
    throw OperandError(fmt::format("CUTLASS takes one batch stride, and {} ({}) has several: {}", field,
                                   describe(tensor.dtype, tensor.shape), kUseOurs));
  }
  const auto stride = [&](int back) { return tensor.shape.end()[-back] == 1 ? 0 : tensor.strides.end()[-back]; };
  const PerAxis all = {stride(outer), stride(3 - outer), (*strides)[kBatch]};
  return {tensor.buffer, tensor.dtype, tensor.offset, all, misalignment_of(tensor, tensor.offset), field};
}

class Flattener {
 public:
  Flattener(const Problem& problem, std::span<const std::string> parameters)
      : problem_(problem),
        graph_(problem.graph),
        parameters_(parameters),
        numbers_(problem, parameters, epilogue_, [this](std::string_view wish) { return unique_field(wish); }) {}

  Epilogue flatten() {
    describe_product();
    if (graph_.nodes.size() > kMostNodes) refuse(graph_.nodes[kMostNodes], "so long a program");
    for (const Node& node : graph_.nodes) anchors_.push_back(anchor_of(node));
    for (std::size_t index = 0; index < graph_.outputs.size(); ++index) add_store(static_cast<int>(index));
    return std::move(epilogue_);
  }

 private:
  void describe_product() {
    const Product& product = problem_.product;
    const Stretch& stretch = plain_stretch(product, "CUTLASS");
    if (element_count(stretch.a.shape) == 0 || product.n() == 0) {
      throw OperandError(
          fmt::format("CUTLASS cannot multiply the empty operands of {}: {}", describe(product), kUseOurs));
    }
    epilogue_.sizes = {product.m(), product.n(), element_count(product.rows) / product.m()};
    epilogue_.k = product.k();
    epilogue_.a = operand_access(stretch.a, 2, "a");
    epilogue_.b = operand_access(stretch.any_b(), 1, "b");
  }

  /// Dims of size 1 aside, which a 1-D operand drops.
  bool has_shape_of_product(const Node& node) const {
    Shape product = problem_.product.rows;
    product.push_back(problem_.product.n());
    Shape shape = node.shape;
    std::erase(product, 1);
    std::erase(shape, 1);
    return shape == product;
  }

  /// Where the product's elements have gone in a node, or nothing if it does not depend on them.
  std::optional<Placement> anchor_of(const Node& node) const {
    if (node.kind == NodeKind::Block) return place_product(epilogue_.sizes);
    const auto anchored = std::ranges::find_if(node.operands, [&](NodeId id) { return anchors_[id].has_value(); });
    if (anchored == node.operands.end()) return std::nullopt;
    if (node.kind == NodeKind::Gather || node.kind == NodeKind::Scatter) refuse(node, kNoIndexing);
    const Placement& from = *anchors_[*anchored];
    const Node& operand = graph_.nodes[*anchored];
    if (node.kind == NodeKind::Reduce && node.reduction == Reduction::SumExp) refuse(node, kNoFeedback);
    if (node.kind == NodeKind::Reduce && is_reduced(from) && node.shape != operand.shape) refuse(node, kNoFeedback);
    if (node.kind == NodeKind::Permute || node.kind == NodeKind::Reduce) {
      return restrided(node, from, operand.shape, strides_in_result(node));
    }
    if (node.kind == NodeKind::Cat || element_count(node.shape) != element_count(operand.shape)) {
      refuse(node, node.kind == NodeKind::Expand && is_reduced(from) ? kNoFeedback : kNoNeighbours);
    }
    return from;
  }

  void add_store(int index) {
    const GraphOutput& output = graph_.outputs[index];
    const Node& node = graph_.nodes[output.node];
    const Tensor& tensor = problem_.outputs[index];
    if (!anchors_[output.node] && !has_shape_of_product(node)) {
      refuse(node, "an output that neither depends on the product nor has its shape");
    }
    const Placement placement = anchors_[output.node].value_or(place_product(epilogue_.sizes));
    NodeId value = value_of(output.node, placement);
    if (const DType wanted = compute_type(tensor.dtype); epilogue_.values[value].dtype != wanted) {
      value = add({.kind = NodeKind::Cast, .dtype = wanted, .operands = {value}, .target = wanted});
    }
    const int access = add_access(node, {Buffer::Kind::Output, index}, tensor, placement, "out_" + output.name);
    epilogue_.stores.push_back({value, access, reduced_axes(node, placement)});
  }

  /// The value of a node's element at `placement`.
  NodeId value_of(NodeId id, const Placement& placement) {
    const Node& node = graph_.nodes[id];
    if (anchors_[id] && *anchors_[id] != placement) refuse(node, is_reduced(placement) ? kNoFeedback : kNoNeighbours);
    const std::pair key(id, placement);
    if (const auto known = values_.find(key); known != values_.end()) return known->second;
    return values_[key] = make_value(node, placement);
  }

  NodeId make_value(const Node& node, const Placement& placement) {
    Node value = node;
    switch (node.kind) {
      case NodeKind::Block:
      case NodeKind::Constant:
        break;
      case NodeKind::Input:
        value.index = add_access(node, {Buffer::Kind::Input, node.index}, std::get<Tensor>(problem_.inputs[node.index]),
                                 placement, "in_" + parameters_[node.index]);
        break;
      case NodeKind::Number:
        value.index = numbers_.add(node);
        break;
      case NodeKind::Pointwise:
      case NodeKind::Cast:
        for (NodeId& operand : value.operands) operand = value_of(operand, placement);
        break;
      case NodeKind::Reduce:
        return make_reduction(node, placement);
      case NodeKind::Reshape:
      case NodeKind::Unpacked:
        return value_of(node.operands[0], placement);
      case NodeKind::Expand:
      case NodeKind::Permute:
      case NodeKind::Slice:
        return look_through(node, placement);
      case NodeKind::Arange:
        refuse(node, "arange: no visitor gives an element's position", "pass the positions as an input");
      case NodeKind::MatMul:
      case NodeKind::Gather:
      case NodeKind::Scatter:
        refuse(node, kNoIndexing);
      case NodeKind::Cat:
        refuse(node, "stack or cat: a visitor reads each input through one set of strides");
    }
    return add(std::move(value));
  }

  NodeId look_through(const Node& view, const Placement& placement) {
    const Node& operand = graph_.nodes[view.operands[0]];
    Placement within = restrided(view, placement, view.shape, strides_in_operand(view, operand));
    if (view.kind == NodeKind::Slice) within.offset += view.start * contiguous_strides(operand.shape)[view.dims[0]];
    return value_of(view.operands[0], within);
  }

  NodeId make_reduction(Node node, const Placement& placement) {
    const NodeId operand = node.operands[0];
    if (graph_.nodes[operand].shape == node.shape) return value_of(operand, placement);
    const std::optional<Placement>& elements = anchors_[operand];
    if (!elements) refuse(node, "a reduction of something that does not depend on the product");
    if (!is_floating(node.dtype)) refuse(node, "a reduction of integers or bools", "reduce x.float() instead");
    node.dims = reduced_axes(node, placement);
    node.operands = {value_of(operand, *elements)};
    return add(std::move(node));
  }

  /// An axis of size 1 counts as reduced when another is, since a visitor reduces M, N or both.
  std::vector<int> reduced_axes(const Node& node, const Placement& placement) const {
    if (!is_reduced(placement)) return {};
    const PerAxis strides = strides_of(node, placement);
    if (strides[kM] != 0 && strides[kN] != 0) refuse(node, "a reduction over the batch alone");
    std::vector<int> axes;
    for (const Axis axis : {kM, kN, kBatch}) {
      if (strides[axis] == 0 && (axis != kBatch || epilogue_.sizes[kBatch] > 1)) axes.push_back(axis);
    }
    return axes;
  }

  int add_access(const Node& node, Buffer buffer, const Tensor& tensor, const Placement& placement,
                 const std::string& name) {
    const Placement in_memory = restrided(node, placement, tensor.shape, tensor.strides);
    epilogue_.accesses.push_back({buffer, tensor.dtype, in_memory.offset, strides_of(node, in_memory),
                                  misalignment_of(tensor, in_memory.offset), unique_field(name)});
    return static_cast<int>(epilogue_.accesses.size()) - 1;
  }

  NodeId add(Node value) {
    value.shape.clear();
    epilogue_.values.push_back(std::move(value));
    return static_cast<NodeId>(epilogue_.values.size()) - 1;
  }

  std::string unique_field(std::string_view name) {
    std::string field = harmless(name);
    for (int copy = 2; !fields_.insert(field).second; ++copy) field = fmt::format("{}_{}", harmless(name), copy);
    return field;
  }

  Placement restrided(const Node& node, const Placement& from, const Shape& shape, const Shape& strides) const {
    const std::optional<Placement> placement = restride(from, shape, strides);
    if (!placement) refuse(node, kNoSplitAxis);
    return *placement;
  }

  PerAxis strides_of(const Node& node, const Placement& placement) const {
    const std::optional<PerAxis> strides = placement.strides();
    if (!strides) refuse(node, kNoSplitAxis);
    return *strides;
  }

  [[noreturn]] void refuse(const Node& node, std::string_view what, std::string_view remedy = kUseOurs) const {
    graph_.source->fail(node.location, fmt::format("CUTLASS's EVT cannot express {}", what), remedy);
  }

  const Problem& problem_;
  const Graph& graph_;
  std::span<const std::string> parameters_;
  std::vector<std::optional<Placement>> anchors_;
  std::map<std::pair<NodeId, Placement>, NodeId> values_;
  std::set<std::string> fields_;
  Epilogue epilogue_;
  NumberFields numbers_;
};

}  // namespace

Epilogue flatten(const Problem& problem, std::span<const std::string> parameters) {
  return Flattener(problem, parameters).flatten();
}

std::string harmless(std::string_view name) {
  constexpr std::size_t kLongest = 40;
  std::string result(name.substr(0, kLongest));
  const auto is_plain = [](char c) {
    return (c >= '0' && c <= '9') || (c >= 'A' && c <= 'Z') || (c >= 'a' && c <= 'z');
  };
  std::ranges::replace_if(result, std::not_fn(is_plain), '_');
  return result;
}

}  // namespace epifuse::evt
