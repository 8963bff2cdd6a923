// 2:4 sparse weights, in the format that docs/sparse.md describes.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>

#include "ir/product.h"
#include "ir/tracer/functions.h"
#include "ir/types.h"
#include "lang/limits.h"

namespace epifuse::tracer {
namespace {

Shape panel_shape(const Traced& values) {
  return {ceil_div(2 * values.shape[1], kPanelK), values.shape[0], kPanelBytes};
}

/// The argument `slot`, which has a step for each bit of the numbers below `count`.
Shape steps_for(const Call& call, std::size_t slot, std::int64_t count) {
  const Shape steps = call.has(slot) ? call.integers(slot) : Shape{};
  const auto bits = std::bit_width(static_cast<std::uint64_t>(std::max<std::int64_t>(count - 1, 0)));
  const auto is_outside = [](std::int64_t step) { return step < 0 || step >= kSizeLimit; };
  if (!call.has(slot) || steps.size() != bits || std::ranges::any_of(steps, is_outside)) {
    call.refuse(slot, fmt::format("{} integers from 0 to 2^31, one for each bit of a number below {}", bits, count));
  }
  return steps;
}

/// The sum of the steps of each index's bits. Bits whose steps double are taken together.
Traced moved(Builder& b, const Traced& index, const Shape& steps) {
  Traced total = b.apply(Op::Mul, {index, 0});
  for (int low = 0, end = 1; end <= std::ssize(steps); ++end) {
    if (end < std::ssize(steps) && steps[end] == 2 * steps[end - 1]) continue;
    const Scalar mask{(std::int64_t{1} << (end - low)) - 1};
    const Traced digit = b.apply(Op::And, {b.apply(Op::ShiftRight, {index, low}), mask});
    total = b.apply(Op::Add, {total, b.apply(Op::Mul, {digit, Scalar{steps[low]}})});
    low = end;
  }
  return total;
}

/// Stepped metadata as panels. Past a row's end they repeat its last nibble.
Traced gather_panels(Builder& b, const Traced& values, const Traced& bytes, const Shape& row_steps,
                     const Shape& four_steps) {
  const Shape shape = panel_shape(values);
  const Traced of_row = moved(b, b.reshape(b.arange(shape[1]), {shape[1], 1}), row_steps);
  const Traced even = b.apply(Op::Mul, {b.reshape(b.arange(shape[0] * kPanelBytes), {shape[0], 1, kPanelBytes}), 2});
  const auto nibbles = [&](int odd) {
    const Traced four = b.apply(Op::Minimum, {b.apply(Op::Add, {even, odd}), Scalar{values.shape[1] / 2 - 1}});
    const Traced at = b.reshape(b.apply(Op::Add, {of_row, moved(b, four, four_steps)}), {element_count(shape)});
    const Traced shift = b.convert(b.apply(Op::Mul, {b.apply(Op::And, {at, 1}), 4}), DType::UInt8);
    const Traced found = b.gather(bytes, 0, b.apply(Op::ShiftRight, {at, 1}), false);
    return b.apply(Op::And, {b.apply(Op::ShiftRight, {found, shift}), 15});
  };
  return b.reshape(b.apply(Op::Or, {nibbles(0), b.apply(Op::ShiftLeft, {nibbles(1), 4})}), shape);
}

/// The metadata only selects, and never indexes, so none can lead outside a tensor.
Traced spread(Builder& b, const Traced& values, const Traced& metadata) {
  const std::int64_t rows = values.shape[0];
  const std::int64_t fours = values.shape[1] / 2;
  const std::int64_t bytes = metadata.shape[0] * kPanelBytes;
  const auto count_to = [&](int count) { return b.convert(b.arange(count), DType::UInt8); };

  const Traced in_rows = b.reshape(b.permute(metadata, {1, 0, 2}), {rows, bytes, 1});
  const Traced halves = b.apply(Op::ShiftRight, {in_rows, b.apply(Op::Mul, {count_to(2), 4})});
  const Traced nibbles = b.slice(b.reshape(halves, {rows, 2 * bytes, 1}), 1, 0, 1, fours);
  const Traced pairs = b.reshape(values, {rows, fours, 2});
  const auto placed = [&](int which, const Term& otherwise) {
    const Traced place = b.apply(Op::And, {b.apply(Op::ShiftRight, {nibbles, 2 * which}), 3});
    return b.apply(Op::Where, {b.apply(Op::Equal, {place, count_to(4)}), b.slice(pairs, 2, which, 1, 1), otherwise});
  };
  const Traced zero = b.fill({std::int64_t{0}}, values.dtype, {});
  return b.reshape(placed(0, placed(1, zero)), {rows, 4 * fours});
}

Value unpack_sparse(const Call& call) {
  Builder& b = call.builder();
  const Traced values = call.tensor(0);
  const Traced metadata = call.tensor(1);
  if (values.rank() != 2 || values.shape[1] % 2 != 0) {
    b.mismatch(fmt::format("unpack_sparse() needs values of the shape [N, K / 2], with K a multiple of 4, but they "
                           "have the shape {}",
                           describe(values.shape)),
               {values});
  }
  const bool is_stepped = call.has(2) || call.has(3);
  if (metadata.nominal != DType::UInt8 || (is_stepped ? metadata.rank() != 1 : metadata.shape != panel_shape(values))) {
    b.mismatch(fmt::format("unpack_sparse() needs metadata of {} for values of the shape {}, but it is {}",
                           is_stepped ? "uint8, as a vector," : epifuse::describe(DType::UInt8, panel_shape(values)),
                           describe(values.shape), epifuse::describe(metadata.nominal, metadata.shape)),
               {values, metadata});
  }
  if (!is_stepped) return b.unpacked(spread(b, values, metadata), {values, metadata}, {});

  const Shape row_steps = steps_for(call, 2, values.shape[0]);
  const Shape four_steps = steps_for(call, 3, values.shape[1] / 2);
  const Traced panels = gather_panels(b, values, metadata, row_steps, four_steps);
  std::vector<int> steps(row_steps.begin(), row_steps.end());
  steps.insert(steps.end(), four_steps.begin(), four_steps.end());
  return b.unpacked(spread(b, values, panels), {values, panels, metadata}, steps);
}

constexpr auto kRows =
    std::to_array<FunctionRow>({{"unpack_sparse", "values, metadata, row_steps=None, four_steps=None", unpack_sparse}});

}  // namespace

Traced Builder::unpacked(const Traced& dense, const std::vector<Traced>& parts, const std::vector<int>& steps) {
  Node node{
      .kind = NodeKind::Unpacked, .dtype = dense.dtype, .shape = dense.shape, .operands = {dense.node}, .dims = steps};
  for (const Traced& part : parts) node.operands.push_back(read(part));
  Traced result = copy(parts[0]);
  result.shape = dense.shape;
  // What depends on a product can be no operand, and is lowered as any other value.
  result.node = product_behind_[dense.node] >= 0 ? dense.node : add(std::move(node)).node;
  return result;
}

std::span<const FunctionRow> sparse_functions() { return kRows; }

}  // namespace epifuse::tracer
