#include "emit/box_printer.h"

#include <algorithm>

#include "ir/types.h"

namespace epifuse {

std::string store_label(const Body& body, int store) {
  return identifier(body.cells[body.stores[store].value].name, store) + "_out";
}

std::string BoxPrinter::label(const PlacedBox& box) const {
  const int first = box.transfer->lanes[0];
  return box.transfer->is_store ? store_label(scope_.segment().body, first) : scope_.cells.name(first) + "_in";
}

std::string BoxPrinter::map(const PlacedBox& box) {
  const Transfer& transfer = *box.transfer;
  const int line =
      transfer.is_transposed ? kFragmentSide : staging_.chunk_columns * static_cast<int>(transfer.lanes.size());
  return tensor_map(scope_, MapUser::Epilogue, label(box), transfer.view,
                    std::min(line, kStepBytes / bytes_of(transfer.view.dtype)),
                    transfer.is_transposed ? staging_.chunk_columns : kFragmentSide);
}

std::string BoxPrinter::streams(const PlacedBox& box) {
  return box.transfer->is_broadcast ? "false"
                                    : scope_.parameters.count("streams", scope_.gemm.schedule.epilogue_streams ? 1 : 0);
}

std::string BoxPrinter::declare(Code& code) {
  for (const PlacedBox& box : staging_.boxes) {
    code.line("using {} = Box<Kernel, {}, kChunk, {}, {}, {}>;", type(box), cuda_type(box.transfer->view.dtype),
              box.transfer->lanes.size(), box.transfer->is_transposed, box.offset);
  }
  if (staging_.fetched_bytes == 0) return "[] {}";

  code.line("const auto feed = make_feed<kSlabs * kTapWidth / kChunk, {}>([&](int chunk, Delivery delivery) {{",
            staging_.fetched_bytes);
  code.line("constexpr int kInSpan = kSpan / kChunk;");
  code.line("const Row row = locate_row(p, tile, place.first_row(chunk / kInSpan % kSlabs));");
  code.line(
      "const Column column = locate_column(p, tile, chunk / (kInSpan * kSlabs) * kSpan + chunk % kInSpan * kChunk, "
      "0);");
  for (const PlacedBox& box : staging_.boxes) {
    if (box.transfer->is_store) continue;
    const std::string inside = box_origin(scope_, label(box), box.transfer->view);
    const std::string outside = origin_outside(scope_, label(box), box.transfer->view);
    code.line("{}::fetch(delivery, {}, row.valid && column.valid ? {} : {}, {});", type(box), map(box), inside, outside,
              streams(box));
  }
  code.line("}});");
  return "[&] { slots.start(feed); }";
}

void BoxPrinter::begin_chunk(Code& code) const {
  if (staging_.boxes.empty()) return;
  if (staging_.fetched_bytes > 0) code.line("const int chunk = (span * kSlabs + slab * kSpan + left - span) / kChunk;");
  code.line("const u32 slot = slots.{}();", staging_.fetched_bytes > 0 ? "await_filled" : "await_free");
}

void BoxPrinter::begin_fragment(Code& code, Given& given) const {
  const Body& body = scope_.segment().body;
  for (const PlacedBox& box : staging_.boxes) {
    const std::vector<int>& lanes = box.transfer->lanes;
    const CellId first = box.transfer->is_store ? body.stores[lanes[0]].value : lanes[0];
    code.line("Fragment<{}> {}[{}];", cuda_type(body.cells[first].dtype), label(box), lanes.size());
    if (box.transfer->is_store) continue;
    code.line("{}::read(slot, place.lane, step, {});", type(box), label(box));
    for (std::size_t lane = 0; lane < lanes.size(); ++lane)
      given[lanes[lane]] = fmt::format("{}[{}].at[i]", label(box), lane);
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

void BoxPrinter::end_fragment(Code& code) const {
  for (const PlacedBox& box : staging_.boxes) {
    if (box.transfer->is_store) code.line("{}::write(slot, place.lane, step, {});", type(box), label(box));
  }
  if (staging_.fetched_bytes > 0 && scope_.gemm.staging.slots > 1)
    code.line("if (step == 0) slots.refill(feed, chunk - 1);");
}

void BoxPrinter::print_copy(Code& code, const PlacedBox& box) {
  const Store& store = scope_.segment().body.stores[box.transfer->lanes[0]];
  code.line("{}::copy_out<{}>(slot, place.lane, [&](int down, int across) {{", type(box), box.transfer->copy_run);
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
      const std::string origin = box_origin(scope_, label(box), box.transfer->view);
      sends.line("{}::send(slot, {}, {}, {});", type(box), map(box), origin, streams(box));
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
    code.line("if (!row.valid || !column.valid) return;");
    code.add(sends);
  }
  code.line("}});");
  if (staging_.fetched_bytes > 0 && scope_.gemm.staging.slots == 1) code.line("slots.refill(feed, chunk);");
}

}  // namespace epifuse
