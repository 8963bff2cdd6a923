// 2:4 sparse weights, in the format that docs/sparse.md describes.
#include <fmt/format.h>

#include <array>

#include "ir/product.h"
#include "ir/tracer/functions.h"
#include "ir/types.h"

namespace epifuse::tracer {
namespace {

void check_format(Builder& b, const Traced& values, const Traced& metadata) {
  if (values.rank() != 2 || values.shape[1] % 2 != 0) {
    b.mismatch(fmt::format("unpack_sparse() needs values of the shape [N, K / 2], with K a multiple of 4, but they "
                           "have the shape {}",
                           describe(values.shape)),
               {values});
  }
  const Shape wanted = {ceil_div(2 * values.shape[1], kPanelK), values.shape[0], kPanelBytes};
  if (metadata.nominal != DType::UInt8 || metadata.shape != wanted) {
    b.mismatch(fmt::format("unpack_sparse() needs metadata of {} for values of the shape {}, but it is {}",
                           epifuse::describe(DType::UInt8, wanted), describe(values.shape),
                           epifuse::describe(metadata.nominal, metadata.shape)),
               {values, metadata});
  }
}

/// The metadata only selects, and never indexes, so none can lead outside a tensor.
Value unpack_sparse(const Call& call) {
  Builder& b = call.builder();
  const Traced values = call.tensor(0);
  const Traced metadata = call.tensor(1);
  check_format(b, values, metadata);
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
  return b.unpacked(b.reshape(placed(0, placed(1, zero)), {rows, 4 * fours}), values, metadata);
}

constexpr auto kRows = std::to_array<FunctionRow>({{"unpack_sparse", "values, metadata", unpack_sparse}});

}  // namespace

Traced Builder::unpacked(const Traced& dense, const Traced& values, const Traced& metadata) {
  Traced result = copy(values);
  result.shape = dense.shape;
  // What depends on a product can be no operand, and is lowered as any other value.
  result.node = product_behind_[dense.node] >= 0 ? dense.node
                                                 : add({.kind = NodeKind::Unpacked,
                                                        .dtype = dense.dtype,
                                                        .shape = dense.shape,
                                                        .operands = {dense.node, values.node, read(metadata)}})
                                                       .node;
  return result;
}

std::span<const FunctionRow> sparse_functions() { return kRows; }

}  // namespace epifuse::tracer
