#include "emit/epilogue_printer.h"

#include <algorithm>
#include <set>

#include "emit/box_printer.h"
#include "emit/group_printer.h"
#include "emit/partial_printer.h"
#include "ir/types.h"

namespace epifuse {
namespace {

constexpr int kWarpgroupThreads = 32 * kWarpgroupWarps;
/// The registers that loads may hold through the main loop.
constexpr int kMostEarlyRegisters = 16;
/// Later code computes again what the first walks over a window did, which saves registers in a softmax or a norm.
/// Further walks keep their values, or the code of a chain of reductions would grow with the square of its length.
constexpr std::size_t kRecomputedWalks = 2;

class EpiloguePrinter {
 public:
  explicit EpiloguePrinter(SegmentScope& scope)
      : scope_(scope),
        body_(scope.segment().body),
        staging_(scope.staging()),
        cells_(scope.cells),
        boxes_(scope),
        partials_(scope) {}

  void print(Code& code) {
    Code small_loads;
    const int registers = print_small_loads(small_loads);
    const bool checks_picks = print_pick_check(small_loads, scope_);
    const bool loads_early = scope_.plan.analysis->skeleton().is_warp_specialised && registers <= kMostEarlyRegisters;

    Code body;
    const std::string feed = boxes_.declare(body);
    for (const PlacedVector& vector : staging_.vectors) {
      body.line("using {}_vector = Vector<Kernel, {}, {}>;", cells_.name(vector.cell),
                cuda_type(body_.cells[vector.cell].dtype), vector.offset);
    }
    if (loads_early) body.add(small_loads);
    body.line("const auto prepare = [&] {{");
    if (loads_early) print_vectors(body);
    body.line("}};");
    body.line("Sums<Kernel> sums;");
    body.line("if (!multiply(sums, {}, prepare)) return;", feed);
    if (!loads_early) {
      body.add(small_loads);
      print_vectors(body);
    }
    partials_.begin_tile(body);
    checks_picks ? print_spans_for_either_picks(body) : print_spans(body);
    partials_.end_tile(body);

    code.line("template <class Multiply>");
    code.line(
        "EPIFUSE_DEVICE static void run(const Params& p, const Tile& tile, Place<Kernel> place, Slots<Kernel>& slots, "
        "Multiply multiply) {{");
    if (!scope_.gemm.layout->rows.outer.empty())
      code.line("[[maybe_unused]] const Row row = locate_row(p, tile, 0);  // for its batch");
    if (checks_picks) code.line("const Row row = locate_row(p, tile, 0);  // for its picks");
    code.add(body);
    code.close();
  }

 private:
  [[nodiscard]] int vector_rounds() const { return static_cast<int>(ceil_div(staging_.tap_width, kWarpgroupThreads)); }

  [[nodiscard]] std::vector<CellId> vector_cells() const {
    std::vector<CellId> cells;
    cells.reserve(staging_.vectors.size());
    for (const PlacedVector& vector : staging_.vectors) cells.push_back(vector.cell);
    return cells;
  }

  /// Opens a loop in which each of a warpgroup's threads takes some of the tile's columns.
  void open_vector_loop(Code& code) const {
    code.open_loop("round", std::to_string(vector_rounds()));
    code.line("const int at = place.warpgroup_thread() + round * kWarpgroupThreads;");
    code.line("[[maybe_unused]] const Column column = locate_column(p, tile, at & ~15, at & 15);");
  }

  /// Reads scalars and vectors into registers, as stored, so that nothing waits for them yet. Returns how many.
  int print_small_loads(Code& code) {
    const std::vector<CellId> for_vectors = cone_of(body_, vector_cells(), [](CellId) { return false; });
    int registers = 0;
    for (CellId id = 0; id < std::ssize(body_.cells); ++id) {
      if (body_.cells[id].kind != CellKind::Load) continue;
      const Variation variation = scope_.traffic().variation[id];
      const std::string raw = cells_.name(id) + "_raw";
      const std::string_view type = cuda_type(body_.cells[id].stored);
      std::string element;
      if (variation == Variation{}) {
        code.line("{} {};\n{{", type, raw);
        element = raw;
        in_cells_[id] = in_vectors_[id] = fmt::format("widen({})", raw);
        registers += 1;
      } else if (std::ranges::count(scope_.traffic().row_loads, id) > 0) {
        code.line("{} {}[2 * kAtoms];", type, raw);
        code.open_loop("own", "2 * kAtoms");
        code.line("const Row row = locate_row(p, tile, place.first_row(own / 2) + fragment_row(place.lane, own % 2));");
        element = raw + "[own]";
        in_cells_[id] = fmt::format("widen({}[2 * atom + own_row(i)])", raw);
        registers += 2 * scope_.plan.config.atoms;
      } else if (std::ranges::binary_search(for_vectors, id)) {
        code.line("{} {}[{}];", type, raw, vector_rounds());
        open_vector_loop(code);
        element = raw + "[round]";
        in_vectors_[id] = fmt::format("widen({})", element);
        registers += vector_rounds();
      } else {
        continue;
      }
      const std::string value = cells_.stored_value(code, id);
      code.line("{} = {};", element, value);
      code.close();
    }
    return registers;
  }

  void print_vectors(Code& code) {
    if (staging_.vectors.empty()) return;
    code.line("place.sync_warpgroup();");
    open_vector_loop(code);
    code.line("if (at >= kTapWidth) break;");
    const std::vector<std::string> values = cells_.print(code, vector_cells(), in_vectors_);
    for (std::size_t i = 0; i < values.size(); ++i) {
      code.line("{}_vector::write(place, at, {});", cells_.name(staging_.vectors[i].cell), values[i]);
    }
    code.close();
    code.line("place.sync_warpgroup();");
  }

  void print_spans(Code& code) {
    code.open_loop("span", "kTapWidth", "kSpan", staging_.rolls_spans);
    partials_.begin_span(code);
    code.open_loop("atom", "kAtoms");
    code.line("[[maybe_unused]] const int top = place.first_row(atom);");
    print_row_values(code);
    print_window_walks(code);
    const bool has_chunks = staging_.span_columns > staging_.chunk_columns;
    if (has_chunks) code.open_loop("chunk_start", "kSpan", "kChunk");
    code.line("[[maybe_unused]] const int left = span{};", has_chunks ? " + chunk_start" : "");
    boxes_.begin_chunk(code);
    print_fragments(code, has_chunks ? "chunk_start + step" : "step");
    boxes_.end_chunk(code);
    if (has_chunks) code.close();
    code.close();
    partials_.end_span(code);
    if (staging_.rolls_spans) code.line("shift_left<{}kSpan>(sums);", is_paired() ? "2 * " : "");
    code.close();
  }

  /// Two copies of the code, so that the usual one is as fast as it is with any other vector.
  void print_spans_for_either_picks(Code& code) {
    const Given before = in_cells_;
    code.line("if (picks_alike) {{");
    print_spans(code);
    code.line("}} else {{");
    in_cells_ = before;
    picks_differ_ = true;
    print_spans(code);
    code.close();
  }

  [[nodiscard]] bool is_paired() const { return scope_.gemm.layout->b.by_segment[scope_.index].is_paired; }

  /// The accumulators and the vectors that `roots` need.
  [[nodiscard]] std::vector<CellId> operands_of(const std::vector<CellId>& roots, const Given& given) const {
    std::vector<CellId> cells = cone_of(body_, roots, [&](CellId id) { return given.contains(id) || is_vector(id); });
    std::erase_if(cells, [&](CellId id) { return !is_vector(id) && body_.cells[id].kind != CellKind::Sum; });
    return cells;
  }

  [[nodiscard]] bool is_vector(CellId id) const {
    return std::ranges::count(staging_.vectors, id, &PlacedVector::cell) > 0 &&
           !(picks_differ_ && scope_.traffic().is_by_group(id));
  }

  /// Fetches the accumulators of the fragment `in_span` columns into the span.
  void take_sums(Code& code, CellId id, Given& given) {
    const std::string_view column = staging_.rolls_spans ? "in_span" : "span + in_span";
    const int tap = body_.cells[id].index;
    code.line("const auto {}_cells = {};", cells_.name(id),
              is_paired() ? fmt::format("take_alternate(sums[atom], 2 * ({} * kTapWidth + {}), {}, place.lane)",
                                        tap / 2, column, tap % 2)
                          : fmt::format("take(sums[atom], {} * kTapWidth + {})", tap, column));
    given[id] = cells_.name(id) + "_cells.at[i]";
  }

  /// Runs `cell` for each of a thread's cells of the fragment `step` columns right of `origin`.
  void print_cell_loop(Code& code, const Code& cell, std::string_view origin) const {
    code.open_loop("i", "kFragmentCells", "1", staging_.rolls_cells);
    if (cell.reads_field_of("row"))
      code.line("const Row row = locate_row(p, tile, top + fragment_row(place.lane, own_row(i)));");
    if (cell.reads_field_of("column")) {
      code.line("const Column column = locate_column(p, tile, {}, step + fragment_column(place.lane, own_column(i)));",
                origin);
    }
    code.add(cell);
    code.close();
  }

  /// One walk finishes all the windows that do not depend on each other.
  void print_window_walks(Code& code) {
    std::vector<int> depth(body_.cells.size());
    std::vector<std::vector<CellId>> walks;
    for (CellId id = 0; id < std::ssize(depth); ++id) {
      for (const CellId operand : body_.cells[id].operands) depth[id] = std::max(depth[id], depth[operand]);
      if (!body_.cells[id].across_window) continue;
      walks.resize(std::max<std::size_t>(walks.size(), ++depth[id]));
      walks[depth[id] - 1].push_back(id);
    }
    for (std::size_t i = 0; i < walks.size(); ++i) print_window_walk(code, walks[i], i >= kRecomputedWalks);
  }

  /// The values that are computed for each row's addends of `windows`, and that later code needs too.
  [[nodiscard]] std::vector<CellId> needed_later(const std::vector<CellId>& windows,
                                                 const std::vector<CellId>& addends) const {
    std::set<CellId> computed;
    for (const CellId id : cone_of(body_, addends, [&](CellId cell) { return is_at_hand(cell); })) {
      const CellKind kind = body_.cells[id].kind;
      if (is_at_hand(id) || !scope_.traffic().variation[id].rows) continue;
      if (kind == CellKind::Pointwise || kind == CellKind::Cast || kind == CellKind::Window) computed.insert(id);
    }
    std::vector<CellId> needed = cone_of(body_, results_of(scope_.segment()), [&](CellId id) {
      return is_at_hand(id) || computed.contains(id) || std::ranges::count(windows, id) > 0;
    });
    std::erase_if(needed, [&](CellId id) { return !computed.contains(id); });
    return needed;
  }

  [[nodiscard]] bool is_at_hand(CellId id) const { return in_cells_.contains(id) || is_vector(id); }

  void print_window_walk(Code& code, const std::vector<CellId>& windows, bool keeps_values) {
    std::vector<CellId> addends;
    std::vector<CellId> owners;
    for (const CellId id : windows) {
      const Cell& window = body_.cells[id];
      code.line("{} {}_rows[2];", reducer_type(window.reduction, window.dtype), cells_.name(id));
      addends.insert(addends.end(), window.operands.begin(), window.operands.end());
      owners.resize(addends.size(), id);
    }
    const std::vector<CellId> kept = keeps_values ? needed_later(windows, addends) : std::vector<CellId>{};
    for (const CellId id : kept)
      code.line("Fragment<{}> {}_kept[kSpan / 16];", cuda_type(body_.cells[id].dtype), cells_.name(id));
    code.open_loop("step", "kSpan", "16");
    code.line("[[maybe_unused]] const int in_span = step;");
    Given given = in_cells_;
    for (const CellId id : operands_of(addends, given)) {
      if (is_vector(id)) {
        code.line("const auto {0}_columns = {0}_vector::read(place, span + step);", cells_.name(id));
        given[id] = cells_.name(id) + "_columns.at[own_column(i)]";
      } else {
        take_sums(code, id, given);
      }
    }
    Code cell;
    Code adds;
    const std::vector<std::string> values = cells_.print(cell, addends, given);
    // Padding must not count. A window that is wholly past the edge may be anything.
    const AxisLayout& columns = scope_.gemm.layout->columns[scope_.index];
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Cell& window = body_.cells[owners[i]];
      code.line("Fragment<{}> members{};", cuda_type(accumulator_type(window.dtype)), i);
      const std::string masked =
          fmt::format("column.valid ? {} : {}::identity()", values[i], reducer_type(window.reduction, window.dtype));
      cell.line("members{}.at[i] = {};", i, columns.pitch == columns.inner_count ? values[i] : masked);
      adds.line("add_along_rows({}_rows, members{});", cells_.name(owners[i]), i);
    }
    for (const CellId id : kept) {
      in_cells_[id] = cells_.name(id) + "_kept[in_span / 16].at[i]";
      cell.line("{} = {};", in_cells_[id], cells_.name(id));
    }
    print_cell_loop(code, cell, "span");
    code.add(adds);
    code.close();
    for (const CellId id : windows) {
      code.line("const {0} {1}_windows[2] = {{row_result({1}_rows[0]), row_result({1}_rows[1])}};",
                cuda_type(accumulator_type(body_.cells[id].dtype)), cells_.name(id));
      in_cells_[id] = cells_.name(id) + "_windows[own_row(i)]";
    }
    print_row_values(code);
  }

  /// For each cell, whether it is the same all along a span's row, and follows from what is at hand.
  [[nodiscard]] std::vector<bool> find_row_values() const {
    std::vector<bool> is_row_value(body_.cells.size());
    for (CellId id = 0; id < std::ssize(body_.cells); ++id) {
      const Cell& cell = body_.cells[id];
      if (cell.kind == CellKind::Pointwise || cell.kind == CellKind::Cast) {
        is_row_value[id] = std::ranges::all_of(cell.operands, [&](CellId operand) { return is_row_value[operand]; });
      } else if (cell.kind == CellKind::Load || cell.across_window) {
        is_row_value[id] = in_cells_.contains(id);
      } else {
        is_row_value[id] = cell.kind == CellKind::Constant || cell.kind == CellKind::Number;
      }
    }
    return is_row_value;
  }

  /// Computes values such as a norm's scale once for each of a thread's rows. NVRTC would keep a copy of their inline
  /// PTX for each cell, which is slow to compile, and ptxas merges only some of those.
  void print_row_values(Code& code) {
    const std::vector<bool> is_row_value = find_row_values();
    std::vector<CellId> wanted =
        cone_of(body_, results_of(scope_.segment()), [&](CellId id) { return is_row_value[id] || is_at_hand(id); });
    std::erase_if(
        wanted, [&](CellId id) { return !is_row_value[id] || is_at_hand(id) || !scope_.traffic().variation[id].rows; });
    if (wanted.empty()) return;
    for (const CellId id : wanted) code.line("{} {}_by_row[2];", cuda_type(body_.cells[id].dtype), cells_.name(id));
    code.open_loop("i", "4", "2");  // cells 0 and 2 are in different rows
    const std::vector<std::string> values = cells_.print(code, wanted, in_cells_);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      in_cells_[wanted[i]] = cells_.name(wanted[i]) + "_by_row[own_row(i)]";
      code.line("{} = {};", in_cells_[wanted[i]], values[i]);
    }
    code.close();
  }

  /// ptxas moves no read of shared memory above a write to it, so the reads for a later fragment are printed first.
  void print_fragments(Code& code, std::string_view in_span) {
    std::vector<CellId> roots = results_of(scope_.segment());
    for (const Store& store : body_.stores) {
      const std::vector<CellId> variables = CellPrinter::variables(store.address);
      roots.insert(roots.end(), variables.begin(), variables.end());
    }
    Given given = in_cells_;
    Code reads;
    Code takes;
    boxes_.read_ahead(reads, given);
    for (const CellId id : operands_of(roots, given)) {
      if (is_vector(id)) {
        code.line("Packed<{}, 4> {}_columns[kChunk / 16];", cuda_type(body_.cells[id].dtype), cells_.name(id));
        reads.line("{0}_columns[ahead / 16] = {0}_vector::read(place, left + ahead);", cells_.name(id));
        given[id] = cells_.name(id) + "_columns[step / 16].at[own_column(i)]";
      } else {
        take_sums(takes, id, given);
      }
    }
    code.open_loop("ahead", "kChunk + kReadAhead", "16");
    if (!reads.empty()) {
      code.line("if (ahead < kChunk) {{");
      code.add(reads);
      code.close();
    }
    code.line("const int step = ahead - kReadAhead;");
    code.line("if (step < 0) continue;");
    code.line("[[maybe_unused]] const int in_span = {};", in_span);
    code.add(takes);
    boxes_.begin_fragment(code);
    partials_.begin_fragment(code);

    Code cell;
    const std::vector<std::string> values = cells_.print(cell, roots, given);
    for (int index = 0; index < std::ssize(body_.stores); ++index) print_store(cell, index, values[index]);
    for (std::size_t i = 0; i < scope_.segment().partials.size(); ++i) {
      partials_.take_cell(cell, i, values[body_.stores.size() + i]);
    }
    print_cell_loop(code, cell, "left");
    boxes_.end_fragment(code);
    partials_.end_fragment(code);
    code.close();
  }

  void print_store(Code& cell, int index, const std::string& value) {
    if (const std::string staged = boxes_.destination(index); !staged.empty()) {
      cell.line("{} = {};", staged, value);
      return;
    }
    const Store& store = body_.stores[index];
    cell.line("if (row.valid && column.{}) *({}) = convert<{}>({});", store.per_window ? "starts_window" : "valid",
              cells_.address(cells_.store_label(index), store.buffer, store.dtype, store.address, Steps::WideOrOne),
              cuda_type(store.dtype), value);
  }

  SegmentScope& scope_;
  const Body& body_;
  const Staging& staging_;
  CellPrinter& cells_;
  BoxPrinter boxes_;
  PartialPrinter partials_;
  /// What is already at hand when vectors, and when cells, are computed.
  Given in_vectors_;
  Given in_cells_;
  /// Whether the code that is being printed is for a warp whose rows make the group loads differ.
  bool picks_differ_ = false;
};

}  // namespace

void print_epilogue(Code& code, SegmentScope& scope) { EpiloguePrinter(scope).print(code); }

}  // namespace epifuse
