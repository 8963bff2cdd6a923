#include "emit/cutlass/routes.h"

#include <fmt/format.h>

#include <algorithm>

#include "emit/cutlass/spelling.h"
#include "ir/types.h"

namespace epifuse::evt {
namespace {

/// Hopper's shared memory, less room for barriers, padding and row vectors.
constexpr int kSharedBytes = 220 << 10;
constexpr int kLeastMainLoopStages = 3;
// The collective builder's deepest pipelines.
constexpr int kLoadStages = 4;
constexpr int kStoreStages = 2;

/// The stride type under which TMA can move a tensor, if there is one.
std::optional<std::string_view> tma_layout(const Access& access, std::int64_t rows, std::int64_t columns) {
  const auto is_aligned = [&](std::int64_t count) { return count >= 0 && count * bytes_of(access.dtype) % 16 == 0; };
  const auto [row_stride, column_stride, batch_stride] = access.strides;
  // CUTLASS has no tensor map for int16, and 8-byte elements would take too much shared memory.
  if (access.dtype == DType::Int16 || bytes_of(access.dtype) > 4) return std::nullopt;
  if (access.misalignment != 0 || !is_aligned(batch_stride)) return std::nullopt;
  if (column_stride == 1 && is_aligned(row_stride) && is_aligned(columns)) return "RowMajor";
  if (row_stride == 1 && is_aligned(column_stride) && is_aligned(rows)) return "ColumnMajor";
  return std::nullopt;
}

Path operand_path(const Access& operand, std::int64_t rows, std::int64_t k) {
  const auto refuse = [&](std::string_view need) {
    throw OperandError(fmt::format("CUTLASS's kernel needs {}, which {} ({}) lacks: use the default back end", need,
                                   operand.field, name_of(operand.dtype)));
  };
  if (operand.dtype == DType::Float32) refuse("a 16-bit or 8-bit type");
  const std::optional<std::string_view> layout = tma_layout(operand, rows, k);
  if (!layout) refuse("a contiguous dim, and a multiple of 16 bytes for its length, the other strides and the address");
  if (bytes_of(operand.dtype) == 1 && layout != "RowMajor") refuse("an 8-bit operand to be contiguous along K");
  return {Route::Collective, layout.value_or("")};
}

std::optional<Path> broadcast_path(const PerAxis& strides) {
  if (strides[kM] == 0 && strides[kN] == 0) return Path{Route::Scalar, "Scalar"};
  if (strides[kM] == 0 && strides[kN] == 1) return Path{Route::Row, "RowVector"};
  if (strides[kM] == 1 && strides[kN] == 0) return Path{Route::Column, "ColumnVector"};
  return std::nullopt;
}

class Planner {
 public:
  Planner(const Epilogue& epilogue, const Config& config)
      : epilogue_(epilogue),
        config_(config),
        uses_(epilogue.values.size()),
        shared_bytes_left_(kSharedBytes - kLeastMainLoopStages * (config.tile_m + config.tile_n) * 128) {
    for (const Node& value : epilogue.values) {
      for (const NodeId operand : value.operands) ++uses_[operand];
    }
    for (const Store& store : epilogue.stores) ++uses_[store.value];
  }

  Routes plan() {
    routes_.a = operand_path(epilogue_.a, epilogue_.sizes[kM], epilogue_.k);
    routes_.b = operand_path(epilogue_.b, epilogue_.sizes[kN], epilogue_.k);
    routes_.paths.resize(epilogue_.accesses.size());
    plan_reductions();
    plan_stores();
    plan_loads();
    return std::move(routes_);
  }

 private:
  void plan_reductions() {
    std::vector<bool> writes_output(epilogue_.values.size());
    for (const Store& store : epilogue_.stores) {
      if (store.reduced.empty()) continue;
      const Access& output = epilogue_.accesses[store.access];
      const std::optional<Path> vector = broadcast_path(output.strides);
      if (epilogue_.values[store.value].kind == NodeKind::Reduce && uses_[store.value] == 1 &&
          output.dtype == DType::Float32 && vector && vector->route != Route::Scalar) {
        routes_.paths[store.access] = *vector;
        writes_output[store.value] = true;
      } else {
        routes_.finished.push_back(store);
      }
    }
    for (NodeId id = 0; id < std::ssize(epilogue_.values); ++id) {
      if (epilogue_.values[id].kind != NodeKind::Reduce || writes_output[id]) continue;
      routes_.scratch.emplace(id, static_cast<int>(routes_.scratch.size()));
    }
  }

  void plan_stores() {
    // A reduction to a row borrows one stage of D, for a row of floats from each warp.
    const bool has_row_reduction = std::ranges::any_of(
        epilogue_.values, [](const Node& value) { return value.kind == NodeKind::Reduce && leaves_row(value.dims); });
    for (const Store& store : epilogue_.stores) {
      const int bytes = bytes_of(epilogue_.accesses[store.access].dtype);
      if (!store.reduced.empty() || routes_.d || (has_row_reduction && config_.tile_n > 128 * bytes)) continue;
      if (take_tma(store.access, Route::Collective, kStoreStages)) routes_.d = store.access;
    }
    if (!routes_.d) shared_bytes_left_ -= kStoreStages * stage_bytes(DType::Float32);
    for (const Store& store : epilogue_.stores) {
      if (store.reduced.empty() && store.access != routes_.d) take_tma(store.access, Route::Staged, kStoreStages);
    }
  }

  void plan_loads() {
    // The collective may pass C through the accumulators' type.
    const bool has_float_sums = is_floating(epilogue_.a.dtype);
    for (const Node& value : epilogue_.values) {
      if (value.kind != NodeKind::Input) continue;
      const Access& input = epilogue_.accesses[value.index];
      if (const std::optional<Path> broadcast = broadcast_path(input.strides)) {
        routes_.paths[value.index] = *broadcast;
      } else if (!routes_.c && has_float_sums && is_floating(input.dtype)) {
        if (take_tma(value.index, Route::Collective, kLoadStages)) routes_.c = value.index;
      } else if (!has_wide_values()) {  // beside those a load may be repeated, and its buffer with it
        take_tma(value.index, Route::Staged, kLoadStages);
      }
    }
  }

  /// Leaves the path direct unless TMA can address the tensor and there is shared memory for it.
  bool take_tma(int index, Route route, int stages) {
    const Access& access = epilogue_.accesses[index];
    const std::optional<std::string_view> layout = tma_layout(access, epilogue_.sizes[kM], epilogue_.sizes[kN]);
    const int bytes = stages * stage_bytes(access.dtype);
    if (!layout || bytes > shared_bytes_left_) return false;
    shared_bytes_left_ -= bytes;
    routes_.paths[index] = {route, *layout};
    return true;
  }

  [[nodiscard]] bool has_wide_values() const {
    return std::ranges::any_of(epilogue_.values,
                               [](const Node& value) { return is_wide(value.dtype) && value.kind != NodeKind::Block; });
  }

  [[nodiscard]] int stage_bytes(DType dtype) const { return config_.subtile_m() * Config::kSubtileN * bytes_of(dtype); }

  const Epilogue& epilogue_;
  const Config& config_;
  std::vector<int> uses_;
  int shared_bytes_left_;
  Routes routes_;
};

}  // namespace

Routes plan_routes(const Epilogue& epilogue, const Config& config) { return Planner(epilogue, config).plan(); }

bool leaves_row(const std::vector<int>& reduced) { return !reduces(reduced, kN); }

bool reduces(const std::vector<int>& reduced, Axis axis) { return std::ranges::count(reduced, axis) > 0; }

}  // namespace epifuse::evt
