#include "plan/recipe.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/convert.h"
#include "ir/types.h"
#include "lang/arithmetic.h"
#include "plan/code_fields.h"
#include "plan/pair_arithmetic.h"
#include "plan/traffic.h"

namespace epifuse {
namespace {

/// How the weight at one k follows from its code.
struct Route {
  Recipe::Source source = Recipe::Source::Integer;
  CellId value = 0;
  /// The code's lowest bit in the stored element.
  int shift = 0;
  /// What `value` is for each code, or if it is a Load, the address that it reads.
  std::vector<double> values;
  std::vector<Link> links;
};

/// The flip that makes `values` rise by one from each code to the next: none, or the sign bit.
std::optional<IntegerCode> as_integer_code(const std::vector<double>& values) {
  const int count = static_cast<int>(values.size());
  for (const int flip : {0, count / 2}) {
    const double least = values[flip];
    bool rises = least == std::round(least) && least >= -kLargestExactInteger && least + count <= kLargestExactInteger;
    for (int code = 0; rises && code < count; ++code) rises = values[code ^ flip] == least + code;
    if (rises) return IntegerCode{count, flip, least};
  }
  return std::nullopt;
}

/// Walks from the weight at one k down to its code.
class RouteFinder {
 public:
  RouteFinder(const Decoding& decoding, int k)
      : decoding_(decoding),
        cells_(decoding.body.cells),
        k_(k),
        known_bits_(std::countr_zero(static_cast<unsigned>(decoding.packing))),
        known_(evaluate_cells(decoding, 0, k, known_bits_)),
        used_bits_(used_code_bits(decoding, known_)) {}

  std::optional<Route> find() && {
    for (CellId id = decoding_.weight;;) {
      const Cell& cell = cells_[id];
      if (const std::optional<CellId> chosen = chosen_operand(decoding_, cell, known_)) {
        id = *chosen;
      } else if (ends_at(id)) {
        std::ranges::reverse(route_.links);
        return std::move(route_);
      } else if (cell.kind == CellKind::Cast) {
        route_.links.push_back({id});
        id = cell.operands[0];
      } else if (cell.kind == CellKind::Pointwise && cell.operands.size() == 2) {
        const bool is_first = decoding_.is_parameter(cell.operands[0]);
        if (!is_first && !decoding_.is_parameter(cell.operands[1])) return std::nullopt;
        route_.links.push_back({id, cell.operands[is_first ? 0 : 1], is_first});
        id = cell.operands[is_first ? 1 : 0];
      } else {
        return std::nullopt;
      }
    }
  }

 private:
  /// Whether the cell is the value of a code.
  bool ends_at(CellId id) {
    const Cell& cell = cells_[id];
    route_.value = id;
    if (id == decoding_.codes && is_fp8(cell.stored)) {
      route_.source = Recipe::Source::Float;
      return decoding_.packing == 1;
    }
    const bool looks_up = id != decoding_.codes && cell.kind == CellKind::Load && cell.address.terms.size() == 1;
    if (is_floating(decoding_.stored.dtype) || !tabulate(looks_up ? cell.address.terms[0].variable : id)) return false;
    for (double& value : route_.values) {
      if (looks_up)
        value = value * static_cast<double>(cell.address.terms[0].step) + static_cast<double>(cell.address.offset);
    }
    route_.source = !looks_up && as_integer_code(route_.values) ? Recipe::Source::Integer : Recipe::Source::Table;
    return route_.source == Recipe::Source::Integer || decoding_.packing > 1;
  }

  /// Finds the cell's value for every code, if it depends on one code and nothing else.
  bool tabulate(CellId id) {
    const int width = decoding_.bits_per_weight();
    if (!known_[id] || used_bits_[id] == 0) return false;
    route_.shift = std::countr_zero(used_bits_[id]) / width * width;
    if (used_bits_[id] >> route_.shift >> width != 0) return false;
    route_.values.clear();
    for (std::int64_t code = 0; code < 1 << width; ++code) {
      const std::optional<Number> value = evaluate_cells(decoding_, code << route_.shift, k_, known_bits_)[id];
      if (!value) return false;
      route_.values.push_back(as_double(*value));
    }
    return true;
  }

  const Decoding& decoding_;
  const std::vector<Cell>& cells_;
  int k_;
  int known_bits_;
  std::vector<std::optional<Number>> known_;
  std::vector<std::uint32_t> used_bits_;
  Route route_;
};

/// Whether two weights come from their codes alike. Each piece of a `stack` may have cells of its own.
bool are_alike(const std::vector<Cell>& cells, const Route& first, const Route& second) {
  const auto do_the_same = [&](CellId one, CellId other) {
    const Cell& a = cells[one];
    const Cell& b = cells[other];
    return a.kind == b.kind && a.dtype == b.dtype && a.op == b.op && a.stored == b.stored && a.buffer == b.buffer;
  };
  const auto is_same_link = [&](const Link& a, const Link& b) {
    return do_the_same(a.cell, b.cell) && a.parameter == b.parameter && a.parameter_is_first == b.parameter_is_first;
  };
  const bool loads = cells[first.value].kind == CellKind::Load || cells[second.value].kind == CellKind::Load;
  return first.source == second.source && first.values == second.values &&
         (!loads || do_the_same(first.value, second.value)) &&
         std::ranges::equal(first.links, second.links, is_same_link);
}

/// Says whether each pair of nibbles is one byte, and all in one order.
bool place_nibbles(const std::vector<Route>& routes, int element_bytes, Recipe& recipe) {
  recipe.is_high_first = routes[0].shift % 8 != 0;
  for (int pair = 0; pair < 4; ++pair) {
    const int first = routes[2 * pair % routes.size()].shift;
    const int second = routes[2 * pair % routes.size() + 1].shift;
    if ((first ^ second) != 4 || (first % 8 != 0) != recipe.is_high_first) return false;
    recipe.byte_of_pair.at(pair) = pair / element_bytes * element_bytes + first / 8;
  }
  return true;
}

}  // namespace

std::optional<Recipe> find_recipe(const Decoding& decoding, DType dtype) {
  const bool has_nibbles = decoding.bits_per_weight() == 4;
  if (!has_nibbles && decoding.packing > 1) return std::nullopt;
  std::vector<Route> routes;
  for (int k = 0; k < decoding.packing; ++k) {
    std::optional<Route> route = RouteFinder(decoding, k).find();
    if (!route || (k > 0 && !are_alike(decoding.body.cells, routes[0], *route))) return std::nullopt;
    routes.push_back(std::move(*route));
  }
  Recipe recipe{.source = routes[0].source, .value = routes[0].value, .links = routes[0].links};
  if (has_nibbles && !place_nibbles(routes, bytes_of(decoding.stored.dtype), recipe)) return std::nullopt;
  const bool is_integer = recipe.source == Recipe::Source::Integer;
  plan_pair_arithmetic(decoding, is_integer ? as_integer_code(routes[0].values) : std::nullopt, dtype, recipe);
  return recipe;
}

int pair_cost(const Decoding& decoding, const std::optional<Recipe>& recipe) {
  // Fitted to timings on Hopper. Bit operations and conversions issue at half rate, and shuffles more slowly still.
  constexpr int kToExtract = 3;
  constexpr int kToLookUp = 8;
  constexpr int kToWiden = 3;
  constexpr int kForALoad = 6;
  constexpr int kForACast = 3;
  const auto cost_of = [&](CellId id) {
    const Cell& cell = decoding.body.cells[id];
    if (cell.kind == CellKind::Pointwise) return info(cell.op).cost;
    return cell.kind == CellKind::Cast ? kForACast : cell.kind == CellKind::Load ? kForALoad : 0;
  };
  if (!recipe) {
    int cost = kToWiden;
    const auto is_given = [&](CellId id) { return id == decoding.codes || decoding.is_parameter(id); };
    for (const CellId id : cone_of(decoding.body, {decoding.weight}, is_given))
      cost += decoding.is_parameter(id) ? 0 : 2 * cost_of(id);
    return cost;
  }
  int cost = (recipe->source == Recipe::Source::Table ? kToLookUp : kToExtract) + static_cast<int>(recipe->fmas.size());
  if (recipe->is_packed) return cost;
  for (const Link& link : recipe->links) {
    const bool only_packs = !link.parameter && link == recipe->links.back();
    cost += only_packs ? 0 : 2 * cost_of(link.cell);
  }
  return cost + (recipe->source == Recipe::Source::Table ? 1 : kToWiden);
}

}  // namespace epifuse
