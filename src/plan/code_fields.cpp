#include "plan/code_fields.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>

#include "ir/types.h"
#include "lang/arithmetic.h"

namespace epifuse {
namespace {

constexpr int kBits = 64;
/// For each bit of a value that is widened to 64, the bits of the stored element that it depends on.
using Sources = std::array<std::uint32_t, kBits>;

std::uint32_t all_of(const Sources& sources) {
  return std::accumulate(sources.begin(), sources.end(), 0U, std::bit_or<>());
}

Sources everywhere(std::uint32_t bits) {
  Sources sources{};
  sources.fill(bits);
  return sources;
}

/// As a value of `dtype`.
Sources narrowed(Sources sources, DType dtype) {
  if (dtype == DType::Bool || is_floating(dtype)) return everywhere(all_of(sources));
  const int width = 8 * bytes_of(dtype);
  std::fill(sources.begin() + width, sources.end(), dtype == DType::UInt8 ? 0 : sources.at(width - 1));
  return sources;
}

Sources masked(Sources sources, std::uint64_t mask) {
  for (int bit = 0; bit < kBits; ++bit) sources.at(bit) *= mask >> bit & 1;
  return sources;
}

/// To the right, or with a negative count to the left.
Sources shifted(const Sources& sources, int count) {
  Sources moved{};
  for (int bit = std::max(0, -count); bit < kBits; ++bit) moved.at(bit) = sources.at(std::min(bit + count, kBits - 1));
  return moved;
}

/// For an integer op whose second operand is `constant`; nothing if it mixes bits.
std::optional<Sources> moved_by(Op op, const Sources& sources, std::uint64_t constant) {
  if (op == Op::And) return masked(sources, constant);
  if (op == Op::Xor || op == Op::Or) return sources;
  if (op == Op::ShiftRight && constant < kBits) return shifted(sources, static_cast<int>(constant));
  if (op == Op::ShiftLeft && constant < kBits) return shifted(sources, -static_cast<int>(constant));
  if (!std::has_single_bit(constant) || constant >> (kBits - 1) != 0) return std::nullopt;
  if (op == Op::FloorDivide) return shifted(sources, std::countr_zero(constant));
  if (op == Op::Remainder) return masked(sources, constant - 1);
  return std::nullopt;
}

Sources sources_of(const Decoding& decoding, const Cell& cell, const std::vector<std::optional<Number>>& known,
                   const std::vector<Sources>& earlier) {
  if (const std::optional<CellId> chosen = chosen_operand(decoding, cell, known)) return earlier[*chosen];
  if (cell.kind == CellKind::Cast) return narrowed(earlier[cell.operands[0]], cell.stored);
  if (cell.kind == CellKind::Pointwise && cell.operands.size() == 2 && !is_floating(cell.dtype)) {
    const int varying = cell.op == Op::And && !decoding.follows_codes[cell.operands[0]] ? 1 : 0;
    const CellId other = cell.operands[1 - varying];
    if (const std::optional<Number>& constant = known[other];
        constant && !decoding.follows_codes[other] && !is_float(*constant)) {
      const std::optional<Sources> moved = moved_by(cell.op, earlier[cell.operands[varying]], as_integer(*constant));
      if (moved) return narrowed(*moved, cell.dtype);
    }
  }
  std::uint32_t bits = 0;
  for (const CellId source : dependencies(cell)) bits |= all_of(earlier[source]);
  return everywhere(bits);
}

}  // namespace

std::optional<CellId> chosen_operand(const Decoding& decoding, const Cell& cell,
                                     const std::vector<std::optional<Number>>& known) {
  if (cell.kind != CellKind::Pointwise || cell.op != Op::Where) return std::nullopt;
  const std::optional<Number>& condition = known[cell.operands[0]];
  if (!condition || decoding.follows_codes[cell.operands[0]]) return std::nullopt;
  return cell.operands[as_integer(*condition) != 0 ? 1 : 2];
}

std::vector<std::uint32_t> used_code_bits(const Decoding& decoding, const std::vector<std::optional<Number>>& known) {
  Sources stored{};
  for (int bit = 0; bit < 8 * bytes_of(decoding.stored.dtype); ++bit) stored.at(bit) = 1U << bit;
  std::vector<Sources> sources;
  std::vector<std::uint32_t> masks;
  for (CellId id = 0; id < std::ssize(decoding.body.cells); ++id) {
    sources.push_back(id == decoding.codes ? narrowed(stored, decoding.stored.dtype)
                                           : sources_of(decoding, decoding.body.cells[id], known, sources));
    masks.push_back(all_of(sources.back()));
  }
  return masks;
}

}  // namespace epifuse
