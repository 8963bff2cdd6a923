#include "emit/cutlass/finish.h"

#include <fmt/format.h>

#include <set>

#include "emit/cutlass/visitors.h"

namespace epifuse::evt {
namespace {

std::string element_of(const Access& access) {
  return fmt::format("element<{}>(args.{}, m, n, batch)", element_type(access.dtype), access.field);
}

/// A vector has a thread for each element, and a scalar a whole block.
class FinishKernel {
 public:
  FinishKernel(const Epilogue& epilogue, const Routes& routes, Functors& functors, const Store& store)
      : epilogue_(epilogue),
        routes_(routes),
        functors_(functors),
        store_(store),
        output_(epilogue.accesses[store.access]),
        is_scalar_(reduces(store.reduced, kM) && reduces(store.reduced, kN)),
        length_(leaves_row(store.reduced) ? "args.n" : "args.m"),
        batches_(reduces(store.reduced, kBatch) ? "1" : "args.batch") {}

  std::string definition() {
    std::string text = fmt::format("__global__ void finish_{}(const Arguments args, const float* scratch) {{\n{}",
                                   output_.field, coordinates());
    for (const NodeId id : values_after_reductions()) {
      text += fmt::format("  const {} v{} = {};\n", value_type(epilogue_.values[id].dtype), id, value_of(id));
    }
    return text + fmt::format("  {}{} = static_cast<{}>(v{});\n}}\n\n", is_scalar_ ? "if (threadIdx.x == 0) " : "",
                              element_of(output_), element_type(output_.dtype), store_.value);
  }

  [[nodiscard]] std::string launch() const {
    const std::string blocks =
        is_scalar_ ? batches_ : fmt::format("cute::ceil_div({} * {}, kFinishThreads)", length_, batches_);
    return fmt::format("  finish_{}<<<{}, kFinishThreads, 0, stream>>>(args, scratch);\n", output_.field, blocks);
  }

 private:
  [[nodiscard]] std::string coordinates() const {
    if (is_scalar_) return "  const int64_t m = 0, n = 0, batch = blockIdx.x;\n";
    const bool is_row = leaves_row(store_.reduced);
    return fmt::format(
        "  const int64_t index = int64_t{{blockIdx.x}} * kFinishThreads + threadIdx.x;\n"
        "  const int64_t {0} = 0, {1} = index % {2}, batch = index / {2};\n"
        "  if (batch >= {3}) return;\n",
        is_row ? 'm' : 'n', is_row ? 'n' : 'm', length_, batches_);
  }

  [[nodiscard]] std::set<NodeId> values_after_reductions() const {
    std::set<NodeId> needed = {store_.value};
    for (NodeId id = store_.value; id >= 0; --id) {
      const Node& value = epilogue_.values[id];
      if (!needed.contains(id) || value.kind == NodeKind::Reduce) continue;
      needed.insert(value.operands.begin(), value.operands.end());
    }
    return needed;
  }

  std::string value_of(NodeId id) {
    const Node& value = epilogue_.values[id];
    if (value.kind == NodeKind::Constant) return literal(value.value, value.dtype);
    if (value.kind == NodeKind::Number) return "args." + epilogue_.numbers[value.index].field;
    if (value.kind == NodeKind::Input) {
      return fmt::format("static_cast<{}>({})", value_type(value.dtype), element_of(epilogue_.accesses[value.index]));
    }
    if (value.kind == NodeKind::Reduce) {
      const std::string vector = scratch_vector(routes_.scratch.at(id));
      if (!is_scalar_) return fmt::format("({})[index]", vector);
      return fmt::format("fold<{}>({} + batch * args.m, args.m, {})", functors_.of(value.reduction), vector,
                         identity_of(value.reduction));
    }
    std::vector<std::string> operands;
    operands.reserve(value.operands.size());
    for (const NodeId operand : value.operands) operands.push_back(fmt::format("v{}", operand));
    return expression(value, operands);
  }

  const Epilogue& epilogue_;
  const Routes& routes_;
  Functors& functors_;
  const Store& store_;
  const Access& output_;
  bool is_scalar_;
  std::string length_;
  std::string batches_;
};

}  // namespace

std::string print_finish(const Epilogue& epilogue, const Routes& routes, Functors& functors) {
  std::string definitions;
  std::string launches;
  for (const Store& store : routes.finished) {
    FinishKernel kernel(epilogue, routes, functors, store);
    definitions += kernel.definition();
    launches += kernel.launch();
  }
  return fmt::format(
      "{}/// Queue this after the GEMM.\n"
      "inline void finish(const Arguments& args, const float* scratch, cudaStream_t stream) {{\n{}}}\n\n",
      definitions, launches);
}

}  // namespace epifuse::evt
