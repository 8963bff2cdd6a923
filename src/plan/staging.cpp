#include "plan/staging.h"

#include <algorithm>
#include <numeric>

#include "ir/types.h"

namespace epifuse {
namespace {

constexpr int kWidestChunk = 64;
constexpr int kMostSlots = 6;
/// Past this an epilogue outgrows the instruction cache, and takes seconds to compile.
constexpr int kMostInstructions = 5000;
/// Tensor maps are kernel parameters, and those are limited to 32 KiB.
constexpr std::size_t kMostBoxesInKernel = 96;

int box_bytes(const Transfer& transfer, int chunk_columns) {
  return kFragmentSide * chunk_columns * transfer.cell_bytes();
}

/// A store may take the place of a load if each thread overwrites just the elements that it has read.
bool can_overwrite(const Transfer& store, const Transfer& load) {
  return store.is_store && !load.is_store && store.view.dtype == load.view.dtype &&
         store.lanes.size() == load.lanes.size() && store.is_transposed == load.is_transposed;
}

void place_boxes(std::vector<const Transfer*> transfers, Staging& staging) {
  // Sizes are powers of two, so in this order each box is aligned for its swizzle.
  std::ranges::stable_sort(transfers, std::greater<>(), &Transfer::cell_bytes);
  staging.boxes.clear();
  staging.slot_bytes = staging.fetched_bytes = 0;
  staging.overwrites = false;
  std::vector<PlacedBox> unclaimed;
  for (const Transfer* transfer : transfers) {
    const int bytes = box_bytes(*transfer, staging.chunk_columns);
    const auto load =
        std::ranges::find_if(unclaimed, [&](const PlacedBox& box) { return can_overwrite(*transfer, *box.transfer); });
    if (load != unclaimed.end()) {
      staging.boxes.push_back({transfer, load->offset});
      staging.overwrites = true;
      unclaimed.erase(load);
      continue;
    }
    staging.boxes.push_back({transfer, staging.slot_bytes});
    staging.slot_bytes += bytes;
    if (transfer->is_store) continue;
    staging.fetched_bytes += bytes;
    unclaimed.push_back(staging.boxes.back());
  }
  staging.slot_bytes = static_cast<int>(round_up(staging.slot_bytes, 1024));
}

void place_vectors(const Segment& segment, const Traffic& traffic, int room, Staging& staging) {
  for (const CellId cell : traffic.vectors) {
    const int bytes = staging.tap_width * bytes_of(segment.body.cells[cell].dtype);
    if (staging.vector_bytes + bytes > room) break;
    staging.vectors.push_back({cell, staging.vector_bytes});
    staging.vector_bytes += bytes;
  }
}

/// The widest chunk that neither crosses the end of any box's dim nor needs too many registers or instructions.
int widest_chunk(const AxisLayout& columns, const Traffic& traffic, const Config& config, const Staging& staging) {
  std::int64_t width = std::gcd(std::gcd(kWidestChunk, staging.tap_width), columns.pitch);
  for (const Transfer& transfer : traffic.transfers) {
    if (transfer.by_tma) width = std::gcd(width, transfer.column_dim().box_divisor / std::ssize(transfer.lanes));
  }
  // Column reducers take registers for each column. Short of them, ptxas runs a thread's cells one after another.
  if (traffic.reduces_columns && traffic.registers > spare_registers(config) - 8)
    width = std::gcd(width, kWidestChunk / 2);
  while (width > kFragmentSide && traffic.cost * config.atoms * width / 2 > kMostInstructions) width /= 2;
  return static_cast<int>(width);
}

/// Narrows the chunks until the wanted slots fit into `room`, or else one. What still does not fit is not staged.
void fit_boxes(const Traffic& traffic, std::size_t most_boxes, int room, Staging& staging) {
  // A warp that copies its boxes out itself is done with a slot at once.
  const int wanted_slots = std::ranges::any_of(traffic.transfers, &Transfer::by_tma) ? 2 : 1;
  std::vector<const Transfer*> transfers;
  transfers.reserve(traffic.transfers.size());
  for (const Transfer& transfer : traffic.transfers) transfers.push_back(&transfer);
  while (true) {
    place_boxes(transfers, staging);
    if (staging.slot_bytes * wanted_slots > room && staging.chunk_columns > kFragmentSide) {
      staging.chunk_columns /= 2;
    } else if (staging.slot_bytes > room || transfers.size() > most_boxes) {
      transfers.erase(transfers.begin());
    } else {
      return;
    }
  }
}

}  // namespace

int spare_registers(const Config& config) { return config.most_registers() - 24 - config.atoms * config.columns / 2; }

StagingPlan plan_staging(const Analysis& analysis, const GemmLayout& layout, const Config& config) {
  const std::vector<Segment>& segments = layout.lowered->segments;
  const int room = staging_bytes(analysis, config);
  StagingPlan plan{std::vector<Staging>(segments.size())};
  int instructions = 0;
  for (std::size_t i = 0; i < segments.size(); ++i) {
    Staging& staging = plan.segments[i];
    staging.tap_width = tap_width(layout, i, config.columns);
    place_vectors(segments[i], layout.traffic[i], room / 2 / config.warpgroups, staging);
    plan.vector_bytes = std::max(plan.vector_bytes, staging.vector_bytes);
    instructions += layout.traffic[i].cost * config.atoms * staging.tap_width / 2;
  }
  const int room_for_a_warp = (room - config.warpgroups * plan.vector_bytes) / config.warps();
  for (std::size_t i = 0; i < segments.size(); ++i) {
    Staging& staging = plan.segments[i];
    const Traffic& traffic = layout.traffic[i];
    staging.chunk_columns = widest_chunk(layout.columns[i], traffic, config, staging);
    fit_boxes(traffic, kMostBoxesInKernel / segments.size(), room_for_a_warp, staging);
    staging.span_columns = segments[i].window_digit >= 0 ? narrowest_tap(segments[i]) : staging.chunk_columns;
    staging.rolls_spans = instructions > kMostInstructions && staging.span_columns < staging.tap_width;
    staging.rolls_cells = traffic.cost * config.atoms * staging.span_columns / 2 > 2 * kMostInstructions;
    const bool holds_two_fragments =
        analysis.skeleton().is_warp_specialised && 2 * traffic.registers <= spare_registers(config);
    staging.read_ahead = holds_two_fragments && !staging.rolls_cells ? kFragmentSide : 0;
    plan.slot_bytes = std::max(plan.slot_bytes, staging.slot_bytes);
    for (const PlacedBox& box : staging.boxes) plan.uses_tma = plan.uses_tma || box.transfer->by_tma;
  }
  if (plan.uses_tma) plan.slots = std::min(room_for_a_warp / plan.slot_bytes, kMostSlots);
  return plan;
}

}  // namespace epifuse
