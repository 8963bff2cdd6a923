// Syntax tree to Graph.
#pragma once

#include <optional>
#include <span>

#include "epifuse/tensor.h"
#include "ir/graph.h"
#include "lang/syntax.h"

namespace epifuse {

/// Throws a ProgramError for the mistakes that show with no shapes at hand, such as an unknown name or a wrong keyword.
/// `trace` finds them too; calling this right after `parse` reports them when the program is made.
void check(const Function& function);

/// The program as it is written, at these shapes and types, and simplified. It has at least one MatMul: if no output
/// needs a product, the first stays. `inputs` has one entry for each parameter, with defaults filled in. Throws a
/// ProgramError for a mistake in the text, and an OperandError for operands that do not fit it.
Graph trace(const Function& function, std::span<const Input> inputs, std::optional<DType> out_dtype);

}  // namespace epifuse
