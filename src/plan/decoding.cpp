#include "plan/decoding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <tuple>

#include "ir/convert.h"
#include "ir/types.h"
#include "lang/arithmetic.h"
#include "lower/cell_builder.h"
#include "plan/code_fields.h"
#include "plan/traffic.h"

namespace epifuse {
namespace {

/// The run length of a cell that does not follow k.
constexpr int kEndless = 2 * kLongestDecodedStep;
constexpr int kFewestBits = 2;
constexpr int kMostBits = 8;
/// A step prints the cells 128 times.
constexpr std::size_t kMostCells = 160;

std::int64_t matrices_of(const Factor& b) { return b.shape.size() == 3 && b.strides[0] != 0 ? b.shape[0] : 1; }

/// Whether at most one batch dim tells B's matrices apart.
bool has_simple_batches(const Factor& b) {
  return b.shape.size() <= 3 || std::ranges::all_of(std::span(b.strides).first(b.shape.size() - 2),
                                                    [](std::int64_t stride) { return stride == 0; });
}

void build_cells(const Problem& problem, const Factor& b, NodeId node, Decoding& decoding) {
  const std::int64_t k = b.shape.rbegin()[1];
  const std::int64_t n = b.shape.back();
  const std::int64_t lower = std::gcd(k, kLongestDecodedStep);
  decoding.bits_of_k = std::countr_zero(static_cast<std::uint64_t>(lower));

  const LoweringFacts facts{problem};
  CellBuilder builder(facts, 1);
  std::vector<Cell>& cells = builder.segment().body.cells;
  Affine index;
  const auto add_digit = [&](std::int64_t size, std::int64_t step) {
    if (size > 1) index = index + Affine::of(static_cast<int>(cells.size()), step);
    cells.push_back({.kind = CellKind::Digit, .size = size});
  };
  add_digit(matrices_of(b), k * n);
  add_digit(n, 1);
  add_digit(k / lower, lower * n);
  for (int bit = 0; bit < decoding.bits_of_k; ++bit) add_digit(2, n << bit);
  decoding.weight = builder.value_of(node, index);
  decoding.body = std::move(builder.segment().body);
}

/// A quotient does not change with low digits that together stay below every other step, as with groups of 96.
int run_length_of_quotient(const Decoding& decoding, const Cell& quotient, int known) {
  for (int length = kLongestDecodedStep; length > known; length /= 2) {
    std::int64_t unit = std::gcd(quotient.divisor, quotient.address.offset);
    std::int64_t reach = 0;
    for (const auto& [variable, step] : quotient.address.terms) {
      if (decoding.run_lengths[variable] < length) {
        reach += step * (decoding.body.cells[variable].size - 1);
      } else {
        unit = std::gcd(unit, step);
      }
    }
    if (reach < unit) return length;
  }
  return known;
}

void find_run_lengths(Decoding& decoding) {
  for (CellId id = 0; id < std::ssize(decoding.body.cells); ++id) {
    const Cell& cell = decoding.body.cells[id];
    int length = kEndless;
    if (id == kUpperKDigit) length = 1 << decoding.bits_of_k;
    if (id >= kFirstBitOfK && id < kFirstBitOfK + decoding.bits_of_k) length = 1 << (id - kFirstBitOfK);
    for (const CellId source : dependencies(cell)) length = std::min(length, decoding.run_lengths[source]);
    if (cell.kind == CellKind::Quotient) length = run_length_of_quotient(decoding, cell, length);
    decoding.run_lengths.push_back(length);
  }
}

/// Takes the Load for the codes, if its address is a matrix's plus a feature's plus a step for each `packing` of k.
bool take_codes(const Problem& problem, const Factor& b, CellId load, Decoding& decoding) {
  const Cell& cell = decoding.body.cells[load];
  const int packing = decoding.run_lengths[load];
  const int bits = 8 * bytes_of(cell.stored) / packing;
  if (packing > kSliceK || bits < kFewestBits || bits > kMostBits || bytes_of(cell.stored) > 4) return false;

  const Affine& address = cell.address;
  const int first_bit = std::countr_zero(static_cast<unsigned>(packing));
  const std::int64_t k_stride =
      address.step_of(first_bit < decoding.bits_of_k ? kFirstBitOfK + first_bit : kUpperKDigit);
  Affine expected{address.offset};
  const auto expect = [&](CellId digit, std::int64_t step) {
    if (decoding.body.cells[digit].size > 1 && step != 0) expected = expected + Affine::of(digit, step);
  };
  expect(kMatrixDigit, address.step_of(kMatrixDigit));
  expect(kFeatureDigit, address.step_of(kFeatureDigit));
  expect(kUpperKDigit, k_stride << (decoding.bits_of_k - first_bit));
  for (int bit = first_bit; bit < decoding.bits_of_k; ++bit) expect(kFirstBitOfK + bit, k_stride << (bit - first_bit));
  if (address != expected || (b.shape.back() > 1 && !address.uses(kFeatureDigit))) return false;

  decoding.codes = load;
  decoding.packing = packing;
  decoding.stored = {{std::get<Tensor>(problem.inputs[cell.buffer.index]).data,
                      cell.stored,
                      {matrices_of(b), b.shape.rbegin()[1] / packing, b.shape.back()},
                      {address.step_of(kMatrixDigit), k_stride, address.step_of(kFeatureDigit)}},
                     cell.buffer,
                     address.offset};
  return true;
}

/// Whether a Load would go to global memory for each weight, rather than to a table or a vector that stays in a cache.
bool is_second_matrix(const Decoding& decoding, CellId load) {
  if (load == decoding.codes || decoding.is_parameter(load) || decoding.follows_codes[load]) return false;
  return std::ranges::count(cone_of(decoding.body, {load}, [](CellId) { return false; }), kFeatureDigit) > 0;
}

/// TMA pads the codes with zeros, and an index that follows from those must not stop the kernel.
bool can_decode_padding(const Decoding& decoding, const std::vector<CellId>& cone) {
  std::vector<CellId> indices = cone;
  std::erase_if(indices, [&](CellId id) {
    return decoding.body.cells[id].kind != CellKind::Index || !decoding.follows_codes[id];
  });
  for (int k = 0; k < kSliceK && !indices.empty(); ++k) {
    const auto values = evaluate_cells(decoding, 0, k, std::countr_zero(unsigned{kSliceK}));
    if (!std::ranges::all_of(indices, [&](CellId id) { return values[id].has_value(); })) return false;
  }
  return true;
}

std::optional<Decoding> find_decoding(const Problem& problem, const Factor& b) {
  if (!b.node || element_count(b.shape) == 0 || b.shape.rbegin()[1] % kSliceK != 0 || !has_simple_batches(b))
    return std::nullopt;
  Decoding decoding;
  build_cells(problem, b, *b.node, decoding);
  const std::vector<Cell>& cells = decoding.body.cells;
  std::vector<CellId> cone = cone_of(decoding.body, {decoding.weight}, [](CellId) { return false; });
  if (cone.size() > kMostCells || std::ranges::count(cells, CellKind::Loop, &Cell::kind) > 0) return std::nullopt;
  find_run_lengths(decoding);

  std::vector<CellId> loads = cone;
  std::erase_if(loads, [&](CellId id) { return cells[id].kind != CellKind::Load; });
  std::ranges::stable_sort(loads, {}, [&](CellId id) { return decoding.run_lengths[id]; });
  if (std::ranges::none_of(loads, [&](CellId id) { return take_codes(problem, b, id, decoding); })) return std::nullopt;
  for (CellId id = 0; id < std::ssize(cells); ++id) {
    const auto follows = [&](CellId source) -> bool { return decoding.follows_codes[source]; };
    decoding.follows_codes.push_back(id == decoding.codes || std::ranges::any_of(dependencies(cells[id]), follows));
  }
  const auto is_unfit = [&](CellId id) { return is_second_matrix(decoding, id); };
  if (std::ranges::any_of(loads, is_unfit) || !can_decode_padding(decoding, cone)) return std::nullopt;
  return decoding;
}

/// Whether the cells differ only in their constants, and in where they load from.
bool have_one_form(const Decoding& first, const Decoding& second) {
  const auto is_alike = [](const Cell& a, const Cell& b) {
    const auto form = [](const Cell& c) { return std::tie(c.kind, c.dtype, c.operands, c.op, c.stored); };
    return form(a) == form(b) && (a.kind != CellKind::Position || a.address == b.address) &&
           (a.kind != CellKind::Index || (a.least == b.least && a.size == b.size));
  };
  return std::ranges::equal(first.body.cells, second.body.cells, is_alike) && first.codes == second.codes &&
         first.weight == second.weight && first.run_lengths == second.run_lengths &&
         first.follows_codes == second.follows_codes;
}

std::optional<Number> evaluate_pointwise(const Decoding& decoding, const Cell& cell,
                                         const std::vector<std::optional<Number>>& values) {
  if (const std::optional<CellId> chosen = chosen_operand(decoding, cell, values)) return values[*chosen];
  const DType dtype = decoding.body.cells[cell.operands.back()].dtype;
  std::array<double, 3> floats{};
  std::array<std::int64_t, 3> integers{};
  for (std::size_t i = 0; i < cell.operands.size(); ++i) {
    const std::optional<Number>& value = values[cell.operands[i]];
    if (!value) return std::nullopt;
    floats.at(i) = as_double(*value);
    if (!is_floating(dtype)) integers.at(i) = as_integer(*value);
  }
  return cast(is_floating(dtype) ? Number(info(cell.op).on_floats(floats.data()))
                                 : Number(on_integers(cell.op, dtype)(integers.data())),
              cell.dtype);
}

std::optional<Number> evaluate_cell(const Decoding& decoding, const Cell& cell,
                                    const std::vector<std::optional<Number>>& values) {
  if (cell.kind == CellKind::Constant) return cell.value;
  if (cell.kind == CellKind::Pointwise) return evaluate_pointwise(decoding, cell, values);
  if (cell.kind == CellKind::Position) {
    std::int64_t position = cell.address.offset;
    for (const auto& [variable, step] : cell.address.terms) {
      const std::optional<Number>& digit = values[variable];
      if (!digit) return std::nullopt;
      position += step * as_integer(*digit);
    }
    return position;
  }
  if (cell.kind != CellKind::Cast && cell.kind != CellKind::Index) return std::nullopt;
  const std::optional<Number>& operand = values[cell.operands[0]];
  if (!operand) return std::nullopt;
  if (cell.kind == CellKind::Cast) return cast(*operand, cell.stored);
  const std::int64_t index = as_integer(*operand);
  if (index < cell.least || index >= cell.size) return std::nullopt;
  return index < 0 ? index + cell.size : index;
}

}  // namespace

int Decoding::group_k() const {
  int length = kEndless;
  for (const CellId id : cone_of(body, {weight}, [&](CellId cell) { return cell == codes || is_parameter(cell); })) {
    if (is_parameter(id)) length = std::min(length, run_lengths[id]);
  }
  return length;
}

int Decoding::bits_per_weight() const { return 8 * bytes_of(stored.dtype) / packing; }

std::vector<Decoding> find_decodings(const Problem& problem) {
  const Product& product = problem.product;
  if (product.stretches.size() > 1 || product.subtotals[0].is_scaled() || product.ragged == Ragged::K ||
      bytes_of(product.b_type()) != 2) {
    return {};
  }
  std::vector<Decoding> decodings;
  const Stretch& stretch = product.stretches[0];
  for (const std::optional<Factor>& b : stretch.b) {
    std::optional<Decoding> decoding = b && b->buffer != stretch.a.buffer ? find_decoding(problem, *b) : std::nullopt;
    if (!decoding || (!decodings.empty() && !have_one_form(decodings[0], *decoding))) return {};
    decodings.push_back(std::move(*decoding));
  }
  return decodings;
}

std::vector<std::optional<Number>> evaluate_cells(const Decoding& decoding, std::int64_t code, int k, int known_bits) {
  const std::vector<Cell>& cells = decoding.body.cells;
  std::vector<std::optional<Number>> values(cells.size());
  for (int bit = 0; bit < known_bits; ++bit) values[kFirstBitOfK + bit] = std::int64_t{k >> bit & 1};
  for (CellId id = kFirstBitOfK + decoding.bits_of_k; id < std::ssize(cells); ++id) {
    values[id] =
        id == decoding.codes ? load_number(&code, cells[id].stored) : evaluate_cell(decoding, cells[id], values);
  }
  return values;
}

TapPlace place_of_tap(const Product& product, const Segment& segment, std::size_t tap) {
  const int block = product.block_at(segment.taps[tap].offset);
  TapPlace place{.block = block, .feature = segment.taps[tap] + -product.block_starts[block]};
  const std::optional<Factor>& b = product.stretches[0].b[block];
  const std::optional<Affine>& address = segment.b_addresses[0][tap];
  if (!b || !address || matrices_of(*b) == 1 || product.ragged != Ragged::None) return place;
  place.matrix = *address + place.feature * -b->strides.back() + -b->offset;
  place.matrix.offset /= b->strides[0];
  for (AffineTerm& term : place.matrix.terms) term.step /= b->strides[0];
  return place;
}

}  // namespace epifuse
