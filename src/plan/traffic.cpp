#include "plan/traffic.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

#include "ir/types.h"

namespace epifuse {
namespace {

constexpr Variation kByColumn{false, true};
constexpr Variation kByCell{true, true};
/// More would take the epilogue's registers.
constexpr std::size_t kMostRowLoads = 4;
// Issue slots for each cell.
constexpr int kStagedCost = 1;
constexpr int kDirectCost = 6;
constexpr int kReductionCost = 2;

std::vector<Variation> find_variation(const Segment& segment, const AxisLayout& rows) {
  std::vector<Variation> variation(segment.body.cells.size());
  for (const int digit : rows.inner) variation[digit].rows = true;
  for (CellId id = 0; id < std::ssize(variation); ++id) {
    const Cell& cell = segment.body.cells[id];
    if (cell.kind == CellKind::Digit) variation[id].columns = segment.digits[id].axis == Axis::Column;
    if (cell.kind == CellKind::Sum) variation[id] = kByCell;
    for (const CellId source : dependencies(cell)) {
      variation[id] = {variation[id].rows || variation[source].rows,
                       variation[id].columns || variation[source].columns};
    }
  }
  return variation;
}

class TrafficAnalyser {
 public:
  TrafficAnalyser(const Problem& problem, const Segment& segment, const AxisLayout& rows, const AxisLayout& columns,
                  bool has_tma)
      : problem_(problem),
        segment_(segment),
        cells_(segment.body.cells),
        rows_(rows),
        columns_(columns),
        has_tma_(has_tma) {}

  Traffic run() && {
    traffic_.variation = find_variation(segment_, rows_);
    const std::vector<CellId> live =
        cone_of(segment_.body, results_of(segment_), [&](CellId id) { return !is_by_cell(id); });
    find_shared_values(live);
    find_transfers();
    estimate(live);
    return std::move(traffic_);
  }

 private:
  /// The accesses to one buffer that differ only in their offsets.
  using Siblings = std::map<std::tuple<bool, Buffer, DType, std::vector<AffineTerm>>, std::map<std::int64_t, int>>;

  [[nodiscard]] bool is_by_cell(CellId id) const { return traffic_.variation[id] == kByCell; }

  void find_shared_values(const std::vector<CellId>& live) {
    std::vector<bool> has_load(cells_.size());
    for (CellId id = 0; id < std::ssize(cells_); ++id) {
      const bool is_load = cells_[id].kind == CellKind::Load;
      has_load[id] = (is_load && traffic_.variation[id].columns) ||
                     std::ranges::any_of(cells_[id].operands, [&](CellId operand) { return has_load[operand]; });
      if (is_load && traffic_.variation[id] == Variation{true, false} && traffic_.row_loads.size() < kMostRowLoads) {
        traffic_.row_loads.push_back(id);
      }
    }
    for (const CellId id : live) {
      if (traffic_.variation[id] == kByColumn && has_load[id]) traffic_.vectors.push_back(id);
      if (is_by_cell(id) && reads_a_row_for_each_group(cells_[id])) traffic_.group_loads.push_back(id);
    }
    traffic_.vectors.insert(traffic_.vectors.end(), traffic_.group_loads.begin(), traffic_.group_loads.end());
  }

  /// Whether it is a load that varies down the rows only by indices with as many values as there are groups.
  [[nodiscard]] bool reads_a_row_for_each_group(const Cell& load) const {
    return rows_.is_ragged && load.kind == CellKind::Load &&
           std::ranges::all_of(load.address.terms, [&](const AffineTerm& term) {
             const Cell& variable = cells_[term.variable];
             const auto [rows, columns] = traffic_.variation[term.variable];
             return !rows ||
                    (!columns && variable.kind == CellKind::Index && variable.size == problem_.product.groups());
           });
  }

  void find_transfers() {
    Siblings siblings;
    const auto is_given = [&](CellId id) { return !is_by_cell(id) || cells_[id].across_window; };
    for (const CellId id : cone_of(segment_.body, results_of(segment_), is_given)) {
      const Cell& cell = cells_[id];
      if (cell.kind != CellKind::Load || !is_by_cell(id)) continue;
      siblings[{false, cell.buffer, cell.stored, cell.address.terms}].emplace(cell.address.offset, id);
    }
    for (int index = 0; index < std::ssize(segment_.body.stores); ++index) {
      const Store& store = segment_.body.stores[index];
      if (!store.per_window)
        siblings[{true, store.buffer, store.dtype, store.address.terms}].emplace(store.address.offset, index);
    }
    for (const auto& [key, by_offset] : siblings) {
      const auto& [is_store, buffer, dtype, terms] = key;
      if (!terms.empty() && terms.back().variable >= std::ssize(segment_.digits)) continue;
      for (auto access = by_offset.begin(); access != by_offset.end();) {
        const std::optional<Transfer> transfer =
            make_transfer(is_store, buffer, dtype, {access->first, terms}, by_offset);
        std::advance(access, transfer ? transfer->lanes.size() : 1);
        if (transfer) traffic_.transfers.push_back(*transfer);
      }
    }
  }

  [[nodiscard]] std::optional<Transfer> make_transfer(bool is_store, Buffer buffer, DType dtype, const Affine& address,
                                                      const std::map<std::int64_t, int>& by_offset) const {
    const BoxDim down = coalesce(segment_.digits, rows_, address);
    const BoxDim across = coalesce(segment_.digits, columns_, address);
    Transfer transfer{is_store};
    transfer.is_broadcast = address.terms.size() < segment_.digits.size();
    transfer.is_transposed = across.stride != 1 && down.stride == 1;
    const std::int64_t lanes = transfer.is_transposed ? 1 : across.stride;
    // Two cells move with one instruction.
    if (lanes < 1 || kAlignment % (2 * lanes * bytes_of(dtype)) != 0) return std::nullopt;
    for (std::int64_t lane = 0; lane < lanes; ++lane) {
      const auto access = by_offset.find(address.offset + lane);
      if (access == by_offset.end()) return std::nullopt;
      transfer.lanes.push_back(access->second);
    }
    const BoxDim inner = transfer.is_transposed ? down : with_lanes(across, static_cast<int>(lanes));
    transfer.view = make_view(segment_.digits, buffer, dtype, address, inner, transfer.is_transposed ? across : down);

    const std::int64_t inner_bytes = inner.count * bytes_of(dtype);
    transfer.copy_width =
        static_cast<int>(std::gcd(inner_bytes, inner_alignment(problem_, transfer.view))) / bytes_of(dtype);
    transfer.by_tma = has_tma_ && is_tma_addressable(problem_, transfer.view) && inner_bytes % kAlignment == 0 &&
                      down.box_divisor % kFragmentSide == 0 && across.box_divisor % kFragmentSide == 0;
    if (rows_.is_ragged) {
      // A box starts at any row. A store needs its map's outer dim to be clipped at the group's end.
      transfer.by_tma = transfer.by_tma && !transfer.is_transposed && down.box_divisor == 0 &&
                        !(is_store && !transfer.view.outer.terms.empty());
      if (transfer.is_transposed) transfer.copy_width = 1;
    }
    return is_store || transfer.by_tma ? std::optional(transfer) : std::nullopt;
  }

  void estimate(const std::vector<CellId>& live) {
    int direct = static_cast<int>(segment_.body.stores.size());
    const int recomputations = segment_.window_digit < 0 ? 0 : 1;
    for (const CellId id : live) {
      const Cell& cell = cells_[id];
      if (!is_by_cell(id)) continue;
      if (cell.kind == CellKind::Pointwise) traffic_.cost += info(cell.op).cost;
      if (cell.kind == CellKind::Cast) traffic_.cost += cell.stored == DType::BFloat16 ? 1 : 2;
      if (cell.kind == CellKind::Window)
        traffic_.cost += kReductionCost * static_cast<int>(cell.operands.size()) + recomputations;
      if (cell.kind == CellKind::Load && !traffic_.is_by_group(id)) {
        ++direct;
        ++traffic_.plain_loads;
        traffic_.bytes += bytes_of(cell.stored);
      }
    }
    for (const Store& store : segment_.body.stores) traffic_.bytes += store.per_window ? 0 : bytes_of(store.dtype);
    for (const Transfer& transfer : traffic_.transfers) {
      const int lanes = static_cast<int>(transfer.lanes.size());
      direct -= lanes;
      traffic_.plain_loads -= transfer.is_store ? 0 : lanes;
      traffic_.cost += lanes * (kStagedCost + (transfer.by_tma ? 0 : ceil_div(kDirectCost, transfer.copy_width)));
      traffic_.registers += lanes * 4;
    }
    for (const Partial& partial : segment_.partials) {
      traffic_.cost += kReductionCost *
                       (partial.reduction == Reduction::LogSumExp || partial.reduction == Reduction::SumExp ? 5 : 1);
      traffic_.reduces_columns = traffic_.reduces_columns || !partial.over_columns;
      traffic_.registers += partial.over_columns ? 6 : 16;
    }
    traffic_.cost += direct * kDirectCost;
    traffic_.registers += 8 * direct + 4 * static_cast<int>(traffic_.vectors.size() + traffic_.row_loads.size());
  }

  const Problem& problem_;
  const Segment& segment_;
  const std::vector<Cell>& cells_;
  const AxisLayout& rows_;
  const AxisLayout& columns_;
  bool has_tma_;
  Traffic traffic_;
};

}  // namespace

bool Traffic::is_by_group(CellId cell) const { return std::ranges::count(group_loads, cell) > 0; }

int Transfer::cell_bytes() const { return bytes_of(view.dtype) * static_cast<int>(lanes.size()); }

Traffic analyse_traffic(const Problem& problem, const Segment& segment, const AxisLayout& rows,
                        const AxisLayout& columns, bool has_tma) {
  return TrafficAnalyser(problem, segment, rows, columns, has_tma).run();
}

std::vector<CellId> cone_of(const Body& body, const std::vector<CellId>& roots,
                            const std::function<bool(CellId)>& is_given) {
  std::vector<bool> is_needed(body.cells.size());
  for (const CellId root : roots) is_needed[root] = true;
  std::vector<CellId> cone;
  for (auto id = static_cast<CellId>(body.cells.size()); id-- > 0;) {
    if (!is_needed[id]) continue;
    cone.push_back(id);
    if (is_given(id)) continue;
    for (const CellId source : dependencies(body.cells[id])) is_needed[source] = true;
  }
  std::ranges::reverse(cone);
  return cone;
}

std::vector<CellId> results_of(const Segment& segment) {
  std::vector<CellId> results;
  results.reserve(segment.body.stores.size() + segment.partials.size());
  for (const Store& store : segment.body.stores) results.push_back(store.value);
  for (const Partial& partial : segment.partials) results.push_back(partial.value);
  for (const Store& store : segment.body.stores) {
    for (const AffineTerm& term : store.address.terms) {
      if (segment.body.cells[term.variable].kind == CellKind::Index) results.push_back(term.variable);
    }
  }
  return results;
}

}  // namespace epifuse
