#include "emit/cutlass/visitors.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "ir/types.h"

namespace epifuse::evt {
namespace {

/// Repeating wide integers' work can double it at each step.
constexpr std::size_t kMostVisitors = 1000;

/// A load's unused default is spelt out: nvcc drops a `{}` for a 16-bit float when it rewrites the list for the host.
std::string tensor_arguments(const Access& access, const Path& path, bool with_default) {
  const std::string_view element = element_type(access.dtype);
  return fmt::format("{{pointer<{1}>(args.{0}), {2}strides<{3}>(args.{0})}}", access.field, element,
                     with_default ? fmt::format("{}(0), ", element) : "", path.stride_type);
}

Visitor load_visitor(const Access& input, const Path& path) {
  const std::string_view element = element_type(input.dtype);
  const std::string arguments = tensor_arguments(input, path, true);
  switch (path.route) {
    case Route::Collective:
      return {"Source", fmt::format("fusion::Sm90SrcFetch<{}>", element)};
    case Route::Staged:
      return {"Load",
              fmt::format("fusion::Sm90AuxLoad<Descriptor::StagesC, Descriptor::EpilogueTile, {0}, {1},\n"
                          "    Staging<{0}, {1}>::Layout, Staging<{0}, {1}>::Load>",
                          element, path.stride_type),
              arguments};
    case Route::Direct:
      return {"Load", fmt::format("fusion::Sm90AuxLoad<0, void, {}, AnyStrides, void, void, 1>", element), arguments};
    case Route::Row:
      return {"Row", fmt::format("fusion::Sm90RowBroadcast<0, TileShape, {0}, {0}, RowVector>", element), arguments};
    case Route::Column:
      return {"Column", fmt::format("fusion::Sm90ColBroadcast<0, TileShape, {0}, {0}, ColumnVector, 1>", element),
              arguments};
    case Route::Scalar:
      break;
  }
  return {
      "Scalar", fmt::format("fusion::Sm90ScalarBroadcast<{}, Scalar>", element),
      fmt::format("{{{{{1}(0)}}, {{pointer<{1}>(args.{0})}}, {{strides<Scalar>(args.{0})}}}}", input.field, element)};
}

Visitor store_visitor(const Access& output, const Path& path) {
  const std::string type =
      path.route == Route::Staged
          ? fmt::format(
                "fusion::Sm90AuxStore<Descriptor::StagesD, Descriptor::EpilogueTile, {0}, kRound, {1},\n"
                "    Staging<{0}, {1}>::Layout, Staging<{0}, {1}>::Store>",
                element_type(output.dtype), path.stride_type)
          : fmt::format("fusion::Sm90AuxStore<0, void, {}, kRound, AnyStrides, void, void, 1>",
                        element_type(output.dtype));
  return {"Store", type, tensor_arguments(output, path, false), {}, output.field};
}

Visitor number_visitor(std::string label, DType dtype, const std::string& value) {
  return {std::move(label), fmt::format("fusion::Sm90ScalarBroadcast<{}>", carried_type(dtype)), "{{" + value + "}}"};
}

std::string compute_visitor(std::string_view functor, std::string_view result, std::string_view operands) {
  return fmt::format("fusion::Sm90Compute<{}, {}, {}, kRound>", functor, result, operands);
}

Visitor convert_visitor(std::string_view to, DType from, int child) {
  return {"Convert", compute_visitor("cutlass::epilogue::thread::Identity", to, carried_type(from)), "{}", {child}};
}

/// Stores and reductions pass their value on, so they stack on its visitor and keep a tree a tree. A topological
/// visitor holds what is shared as float, which would round a wide integer: whatever reads one gets its own copy of all
/// the work below, as a plain tree.
class Builder {
 public:
  Builder(const Epilogue& epilogue, const Routes& routes, Functors& functors)
      : epilogue_(epilogue), routes_(routes), functors_(functors) {}

  std::vector<Visitor> build() {
    std::optional<NodeId> result;
    for (const Store& store : epilogue_.stores) {
      if (store.access == routes_.d) {
        result = unrounded(store);
      } else if (store.reduced.empty()) {
        sinks_[unrounded(store)].push_back(
            store_visitor(epilogue_.accesses[store.access], routes_.paths[store.access]));
      }
    }
    for (NodeId id = 0; id < std::ssize(epilogue_.values); ++id) {
      const Node& value = epilogue_.values[id];
      if (value.kind == NodeKind::Reduce) sinks_[value.operands[0]].push_back(reduction_visitor(id));
    }
    for (const auto& [id, sinks] : sinks_) shared(id);

    // With no D, the last visitor's value is dropped, and so any will do.
    const NodeId last = result ? *result : sinks_.rbegin()->first;
    const DType dtype = epilogue_.values[last].dtype;
    const std::string_view element = routes_.d ? element_type(epilogue_.accesses[*routes_.d].dtype) : "float";
    add(convert_visitor(element, dtype, is_wide(dtype) && result ? copy(last) : shared(last)));
    return std::move(visitors_);
  }

 private:
  /// A store rounds as the cast before it would.
  [[nodiscard]] NodeId unrounded(const Store& store) const {
    const Node& value = epilogue_.values[store.value];
    const bool is_repeated = value.kind == NodeKind::Cast && value.target == epilogue_.accesses[store.access].dtype &&
                             is_floating(value.target) && is_floating(epilogue_.values[value.operands[0]].dtype);
    return is_repeated ? value.operands[0] : store.value;
  }

  /// The one visitor of a value, with its stores and reductions on top.
  int shared(NodeId id) {
    if (const auto known = shared_.find(id); known != shared_.end()) return known->second;
    const Node& value = epilogue_.values[id];
    const bool reads_wide = std::ranges::any_of(value.operands, [&](NodeId x) { return is_wide(dtype_of(x)); });
    int top = reads_wide || is_wide(value.dtype) ? copy(id) : make(id, &Builder::shared);
    const auto sinks = sinks_.find(id);
    if (sinks == sinks_.end()) return is_free(value) ? top : shared_[id] = top;

    if (value.kind == NodeKind::Input) top = add(convert_visitor(carried_type(value.dtype), value.dtype, top));
    for (Visitor sink : sinks->second) {
      sink.children = {top};
      top = add(std::move(sink));
    }
    return shared_[id] = top;
  }

  int copy(NodeId id) { return make(id, &Builder::copy); }

  /// A new visitor for a value, over what `child` gives for each operand.
  int make(NodeId id, int (Builder::*child)(NodeId)) {
    const Node& value = epilogue_.values[id];
    Visitor visitor = visitor_of(value);
    for (const NodeId operand : value.operands) visitor.children.push_back((this->*child)(operand));
    visitor.name = value.kind == NodeKind::Input ? epilogue_.accesses[value.index].field : harmless(value.name);
    return add(std::move(visitor));
  }

  Visitor visitor_of(const Node& value) {
    if (value.kind == NodeKind::Block) return {"Accum", "fusion::Sm90AccFetch"};
    if (value.kind == NodeKind::Input) return load_visitor(epilogue_.accesses[value.index], routes_.paths[value.index]);
    if (value.kind == NodeKind::Constant) {
      return number_visitor("Constant", value.dtype, literal(value.value, value.dtype));
    }
    if (value.kind == NodeKind::Number) {
      const std::string& field = epilogue_.numbers[value.index].field;
      return number_visitor("Number", value.dtype, fmt::format("{}(args.{})", carried_type(value.dtype), field));
    }
    const DType operand = dtype_of(value.operands.back());
    return {"Compute", compute_visitor(functors_.of(value, operand), carried_type(value.dtype), carried_type(operand))};
  }

  /// With no atomic functor, CUTLASS leaves a partial for each tile, and the last tile to end adds them in order.
  Visitor reduction_visitor(NodeId id) {
    const Node& value = epilogue_.values[id];
    const bool is_row = leaves_row(value.dims);
    const std::string_view stride_type = is_row ? "RowVector" : "ColumnVector";
    const std::string type =
        fmt::format("fusion::Sm90{0}Reduction<{1}, {1}, {1}, 0, TileShape,\n    float, float, kRound, {2}>",
                    is_row ? "Row" : "Col", functors_.of(value.reduction), stride_type);
    std::string arguments;
    if (const auto scratch = routes_.scratch.find(id); scratch != routes_.scratch.end()) {
      const std::string_view length = is_row ? "args.n" : "args.m";
      arguments = fmt::format("{{{}, {}, {{{{}}, {{}}, {}}}}}", scratch_vector(scratch->second),
                              identity_of(value.reduction), reduces(value.dims, kBatch) ? "0" : length);
    } else {
      const Access& output = epilogue_.accesses[std::ranges::find(epilogue_.stores, id, &Store::value)->access];
      arguments = fmt::format("{{args.{0}.data, {1}, strides<{2}>(args.{0})}}", output.field,
                              identity_of(value.reduction), stride_type);
    }
    return {"Reduce", type, arguments, {}, harmless(value.name)};
  }

  /// Whether a second visitor for a value costs nothing.
  [[nodiscard]] bool is_free(const Node& value) const {
    return value.kind == NodeKind::Input ? value.index == routes_.c : value.operands.empty();
  }

  [[nodiscard]] DType dtype_of(NodeId id) const { return epilogue_.values[id].dtype; }

  int add(Visitor visitor) {
    if (visitors_.size() == kMostVisitors) {
      throw ProgramError(fmt::format("CUTLASS's EVT would need over {} visitors for this program", kMostVisitors), 1,
                         1);
    }
    visitors_.push_back(std::move(visitor));
    return static_cast<int>(visitors_.size()) - 1;
  }

  const Epilogue& epilogue_;
  const Routes& routes_;
  Functors& functors_;
  std::map<NodeId, std::vector<Visitor>> sinks_;
  std::map<NodeId, int> shared_;
  std::vector<Visitor> visitors_;
};

}  // namespace

std::vector<Visitor> make_visitors(const Epilogue& epilogue, const Routes& routes, Functors& functors) {
  return Builder(epilogue, routes, functors).build();
}

std::string scratch_vector(int number) { return fmt::format("scratch + {} * vector_floats(args)", number); }

}  // namespace epifuse::evt
