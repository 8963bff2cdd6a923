#include "emit/box_printer.h"

#include <algorithm>

#include "ir/types.h"

namespace epifuse {
namespace {

MapUser user_of(const PlacedBox& box) { return box.transfer->is_store ? MapUser::Store : MapUser::Load; }

}  // namespace

std::string BoxPrinter::label(const PlacedBox& box) const {
  const int first = box.transfer->lanes[0];
  return box.transfer->is_store ? scope_.cells.store_label(first) : scope_.cells.name(first) + "_in";
}

std::string BoxPrinter::map(const PlacedBox& box) {
  const Transfer& transfer = *box.transfer;
  const int inner =
      transfer.is_transposed ? kFragmentSide : staging_.chunk_columns * static_cast<int>(transfer.lanes.size());
  return tensor_map(scope_, user_of(box), label(box), transfer.view,
                    std::min(inner, kSwizzleBytes / bytes_of(transfer.view.dtype)),
                    transfer.is_transposed ? staging_.chunk_columns : kFragmentSide);
}

std::string BoxPrinter::origin(const PlacedBox& box) {
  return box_origin(scope_, user_of(box), label(box), box.transfer->view);
}

std::string BoxPrinter::streams() {
  return scope_.parameters.count("streams", scope_.gemm.schedule.epilogue_streams ? 1 : 0);
}

std::string BoxPrinter::declare(Code& code) {
  for (const PlacedBox& box : staging_.boxes) {
    code.line("using {} = Box<Kernel, {}, kChunk, {}, {}, {}>;", type(box), cuda_type(box.transfer->view.dtype),
              box.transfer->lanes.size(), box.transfer->is_transposed, box.offset);
  }
  if (staging_.fetched_bytes == 0) return "NoFeed{}";

  code.line("const auto feed = make_feed<kAtoms * kTapWidth / kChunk, {}>([&](int chunk, Delivery delivery) {{",
            staging_.fetched_bytes);
  code.line("constexpr int kInSpan = kSpan / kChunk;");
  code.line("const Row row = locate_row(p, tile, place.first_row(chunk / kInSpan % kAtoms));");
  code.line(
      "const Column column = locate_column(p, tile, chunk / (kInSpan * kAtoms) * kSpan + chunk % kInSpan * kChunk, "
      "0);");
  for (const PlacedBox& box : staging_.boxes) {
    if (box.transfer->is_store) continue;
    const std::string source = map(box);
    const std::string at = origin(box);
    if (box.transfer->is_broadcast) {
      code.line("{}::fetch_broadcast(delivery, {}, {});", type(box), source, at);
    } else {
      code.line("{}::fetch(delivery, {}, {}, {});", type(box), source, at, streams());
    }
  }
  code.line("}});");
  return "feed";
}

std::string_view BoxPrinter::value_type(const PlacedBox& box) const {
  const Body& body = scope_.segment().body;
  const int first = box.transfer->lanes[0];
  return cuda_type(body.cells[box.transfer->is_store ? body.stores[first].value : first].dtype);
}

void BoxPrinter::begin_chunk(Code& code) const {
  if (staging_.boxes.empty()) return;
  code.line("const u32 slot = slots.address(slots.current);");
  if (staging_.fetched_bytes == 0) return;
  code.line("const int chunk = (span * kAtoms + atom * kSpan + left - span) / kChunk;");
  code.line("slots.await_filled();");
  for (const PlacedBox& box : staging_.boxes) {
    if (!box.transfer->is_store)
      code.line("Fragment<{}> {}[kChunk / 16][{}];", value_type(box), label(box), box.transfer->lanes.size());
  }
}

void BoxPrinter::read_ahead(Code& code, Given& given) const {
  for (const PlacedBox& box : staging_.boxes) {
    if (box.transfer->is_store) continue;
    code.line("{}::read(slot, place.lane, ahead, {}[ahead / 16]);", type(box), label(box));
    const std::vector<int>& lanes = box.transfer->lanes;
    for (std::size_t lane = 0; lane < lanes.size(); ++lane)
      given[lanes[lane]] = fmt::format("{}[step / 16][{}].at[i]", label(box), lane);
  }
}

void BoxPrinter::begin_fragment(Code& code) const {
  for (const PlacedBox& box : staging_.boxes) {
    if (box.transfer->is_store)
      code.line("Fragment<{}> {}[{}];", value_type(box), label(box), box.transfer->lanes.size());
  }
}

std::string BoxPrinter::destination(int store) const {
  for (const PlacedBox& box : staging_.boxes) {
    const std::vector<int>& lanes = box.transfer->lanes;
    const auto lane = std::ranges::find(lanes, store);
    if (box.transfer->is_store && lane != lanes.end())
      return fmt::format("{}[{}].at[i]", label(box), lane - lanes.begin());
  }
  return {};
}

bool BoxPrinter::refills_late() const { return staging_.overwrites && scope_.gemm.staging.slots > 1; }

void BoxPrinter::end_fragment(Code& code) const {
  Code writes;
  for (const PlacedBox& box : staging_.boxes) {
    if (box.transfer->is_store) writes.line("{}::write(slot, place.lane, step, {});", type(box), label(box));
  }
  // A slot whose inputs were overwritten was free before it was filled again.
  if (!writes.empty() && !staging_.overwrites) code.line("if (step == 0) slots.await_free();");
  code.add(writes);
  if (refills_late()) code.line("if (step == 0) slots.refill<true>(feed, chunk - 1);");
}

void BoxPrinter::print_copy(Code& code, const PlacedBox& box) {
  const Store& store = scope_.segment().body.stores[box.transfer->lanes[0]];
  code.line("{}::copy_out<{}>(slot, place.lane, [&](int down, int across) {{", type(box), box.transfer->copy_width);
  code.line("const Row row = locate_row(p, tile, top + down);");
  code.line("const Column column = locate_column(p, tile, left, across);");
  code.line("return Destination{{row.valid && column.valid, {}}};",
            scope_.cells.address(label(box), store.buffer, store.dtype, store.address, Steps::WideOrOne));
  code.line("}});");
}

void BoxPrinter::end_chunk(Code& code) {
  if (staging_.boxes.empty()) return;
  Code sends;
  Code copies;
  for (const PlacedBox& box : staging_.boxes) {
    if (!box.transfer->is_store) continue;
    if (box.transfer->by_tma) {
      const std::string target = map(box);
      const std::string at = origin(box);
      sends.line("{}::send(slot, {}, {}, {});", type(box), target, at, streams());
    } else {
      print_copy(copies, box);
    }
  }
  if (!copies.empty()) code.line("sync_warp();");
  code.add(copies);
  code.line("slots.finish([&] {{");
  if (!sends.empty()) {
    code.line("const Row row = locate_row(p, tile, top);");
    code.line("const Column column = locate_column(p, tile, left, 0);");
    code.add(sends);
  }
  code.line("}});");
  if (staging_.fetched_bytes > 0 && !refills_late()) code.line("slots.refill<{}>(feed, chunk);", staging_.overwrites);
}

}  // namespace epifuse
