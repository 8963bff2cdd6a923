// Which bits of a stored element each of a Decoding's cells depends on.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/decoding.h"

namespace epifuse {

/// The operand that a `where` passes on whatever the codes are. `known` is what `evaluate_cells` gives at some k.
std::optional<CellId> chosen_operand(const Decoding& decoding, const Cell& cell,
                                     const std::vector<std::optional<Number>>& known);

/// A mask for each cell, at that k. It may have bits to spare, but lacks none.
std::vector<std::uint32_t> used_code_bits(const Decoding& decoding, const std::vector<std::optional<Number>>& known);

}  // namespace epifuse
