#include "lower/in_place.h"

#include <algorithm>

namespace epifuse {
namespace {

/// Whether only the first cell of each window makes use of `source`.
bool serves_only_windows(const Segment& segment, CellId source) {
  const std::vector<Cell>& cells = segment.body.cells;
  std::vector<bool> depends(cells.size());
  depends[source] = true;
  for (CellId id = source + 1; id < std::ssize(cells); ++id) {
    depends[id] = std::ranges::any_of(dependencies(cells[id]), [&](CellId operand) { return depends[operand]; });
  }
  const auto is_unharmed = [&](const auto& result) { return result.per_window || !depends[result.value]; };
  return std::ranges::all_of(segment.body.stores, is_unharmed) && std::ranges::all_of(segment.partials, is_unharmed);
}

/// A sweep has no `segment`.
bool reads_only_what_it_writes(const Body& body, const Segment* segment, Buffer input, Buffer output) {
  for (CellId id = 0; id < std::ssize(body.cells); ++id) {
    const Cell& cell = body.cells[id];
    if (cell.kind != CellKind::Load || cell.buffer != input) continue;
    const auto replaces = [&](const Store& store) {
      // A window's other cells may read after its first has written.
      return store.buffer == output && store.address == cell.address &&
             (!store.per_window || (segment != nullptr && serves_only_windows(*segment, id)));
    };
    if (std::ranges::none_of(body.stores, replaces)) return false;
  }
  return true;
}

/// A main loop may compute B for itself, and then reads these inputs while tiles are written.
bool computes_b_from(const Product& product, const Cells& cells, Buffer input) {
  const auto does_so = [&](const Sweep& sweep) {
    const auto is_stored = [&](const Factor* factor) {
      return factor->node && factor->buffer == sweep.body.stores[0].buffer;
    };
    const auto reads = [&](const Cell& cell) { return cell.kind == CellKind::Load && cell.buffer == input; };
    return std::ranges::any_of(product.factors(), is_stored) && std::ranges::any_of(sweep.body.cells, reads);
  };
  return std::ranges::any_of(cells.before, [&](const auto& sweeps) { return std::ranges::any_of(sweeps, does_so); });
}

}  // namespace

bool can_run_in_place(const Product& product, const Cells& cells, int input, int output) {
  const Buffer read{Buffer::Kind::Input, input};
  const Buffer written{Buffer::Kind::Output, output};
  if (product.multiplies(read) || computes_b_from(product, cells, read)) return false;
  bool is_written = false;
  // Kernels are visited in the order in which they run.
  const auto is_safe = [&](const auto& parts, const auto& is_safe_part) {
    for (const auto& part : parts) {
      is_written = is_written || std::ranges::count(part.body.stores, written, &Store::buffer) > 0;
    }
    return !is_written || std::ranges::all_of(parts, is_safe_part);
  };
  const auto is_safe_segment = [&](const Segment& segment) {
    return reads_only_what_it_writes(segment.body, &segment, read, written);
  };
  const auto is_safe_sweep = [&](const Sweep& sweep) {
    return reads_only_what_it_writes(sweep.body, nullptr, read, written);
  };
  return std::ranges::all_of(cells.gemms, [&](const Gemm& gemm) { return is_safe(gemm.segments, is_safe_segment); }) &&
         std::ranges::all_of(cells.after, [&](const auto& sweeps) { return is_safe(sweeps, is_safe_sweep); });
}

}  // namespace epifuse
