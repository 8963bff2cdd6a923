// A program at known shapes, in SSA form. Broadcasts and promotions are explicit, so no later stage knows their rules.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "epifuse/tensor.h"
#include "ir/numbers.h"
#include "ir/ops.h"
#include "lang/source.h"

namespace epifuse {

using NodeId = int;

/// A mean is a Sum and a division. SumExp is the sum of exp(x - max(x)).
enum class Reduction : std::uint8_t { Sum, Max, Min, LogSumExp, SumExp };

/// The keys of tuning records hold these numbers, so new kinds go last.
enum class NodeKind : std::uint8_t {
  Block,      ///< block `index` of the Product's columns, [batch..., M, N]; only `join_products` makes these
  Input,      ///< the tensor `Problem::inputs[index]`, widened to `dtype`
  Constant,   ///< `value` everywhere, at any shape; it depends on the text alone
  Number,     ///< `Graph::numbers` entry `index` everywhere, at any shape, converted to `dtype`
  Arange,     ///< 0, 1, 2 and on, as int64 of rank 1
  Pointwise,  ///< `op` on operands of this node's shape and of one type, but for Where's condition
  Cast,       ///< the operand converted to `target`, and widened again to `dtype`
  Reduce,     ///< `reduction` over `dims`, which are ascending and stay with size 1; `dtype` is the operand's
  Reshape,    ///< the same elements in row-major order
  Expand,     ///< the same rank; dims of size 1 grow
  Permute,    ///< dim i is the operand's dim `dims[i]`
  Slice,      ///< along `dims[0]`, element i is the operand's `start + i * step`, with `step` positive
  Cat,        ///< the operands, of one type, joined along `dims[0]`
  MatMul,     ///< [batch..., M, K] by [batch..., K, N], each rounded to its `factor_types` entry; see `fast_accum`.
              ///< A third operand, an int32 vector, has the ends of groups: see Ragged. Two more, which come
              ///< last, are A's and B's BlockScales
  Gather,     ///< along `dims[0]`, the elements that operand 1, an int64 vector, names; a negative index, which must
              ///< be at least `start`, counts from the end
  Unpacked,   ///< operand 0, which is the 2:4 sparse weight whose values and metadata are operands 1 and 2. A fourth is
              ///< what that metadata comes from, and `dims` then has its steps: see SteppedMetadata
  Scatter,    ///< operand 0, an Input, with operand 2's elements at the places along `dims[0]` that operand 1, an int64
              ///< vector, names. Only an output is one, and it is written over that input
};

/// A field that the kind's comment does not name keeps its default.
struct Node {
  NodeKind kind = NodeKind::Constant;
  /// Always a compute type: bool, an integer type or float32.
  DType dtype = DType::Float32;
  Shape shape;
  std::vector<NodeId> operands;

  Op op = Op::Add;
  Reduction reduction = Reduction::Sum;
  DType target = DType::Float32;
  int index = 0;
  /// Holds the alternative that suits `dtype`.
  Number value;
  std::vector<int> dims;
  std::int64_t start = 0;
  std::int64_t step = 1;
  std::array<DType, 2> factor_types{};
  /// The program allows for this product what `Options::fast_accum` does for all.
  bool fast_accum = false;

  /// The user's name for the value, or empty. It is arbitrary text, never fit to print as code.
  std::string name;
  Location location;
};

/// Whether it only rearranges its one operand's elements, in a way that strides may express.
constexpr bool is_view(NodeKind kind) {
  return kind == NodeKind::Reshape || kind == NodeKind::Expand || kind == NodeKind::Permute || kind == NodeKind::Slice;
}

struct GraphOutput {
  NodeId node = 0;
  /// The type of a fresh output. Storing converts as a Cast does.
  DType dtype = DType::Float32;
  std::string name;
};

struct Graph {
  std::shared_ptr<const Source> source;
  /// Operands come before their users.
  std::vector<Node> nodes;
  std::vector<GraphOutput> outputs;
  NumberProgram numbers;

  NodeId add(Node node) {
    nodes.push_back(std::move(node));
    return static_cast<NodeId>(nodes.size()) - 1;
  }
};

}  // namespace epifuse
