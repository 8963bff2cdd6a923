#include "ir/product.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "epifuse/error.h"
#include "ir/types.h"

namespace epifuse {

Ragged ragged_axis(const Node& product) {
  if (product.operands.size() % 2 == 0) return Ragged::None;
  return product.shape.size() == 2 ? Ragged::Rows : Ragged::K;
}

std::span<const NodeId> block_scales_of(const Node& product) {
  return std::span(product.operands).last(product.operands.size() > 3 ? 2 : 0);
}

int lines_per_scale(const Shape& scales, std::int64_t lines) { return scales.rbegin()[1] == lines ? 1 : kScaleBlock; }

std::uintptr_t Factor::address() const { return reinterpret_cast<std::uintptr_t>(data) + offset * bytes_of(dtype); }

const Factor& Stretch::any_b() const {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a stretch comes from some block's product
  return **std::ranges::find_if(b, &std::optional<Factor>::has_value);
}

bool Subtotal::is_scaled() const { return std::ranges::count(scalings, Scaling{}) < std::ssize(scalings); }

std::int64_t Product::k() const {
  std::int64_t total = 0;
  for (const Stretch& stretch : stretches) total += stretch.k();
  return total;
}

int Product::block_at(std::int64_t column) const {
  return static_cast<int>(std::ranges::upper_bound(block_starts, column) - block_starts.begin()) - 1;
}

std::vector<const Factor*> Product::factors() const {
  std::vector<const Factor*> all;
  const auto add = [&](const auto& pair) {
    all.push_back(&pair.a);
    for (const std::optional<Factor>& b : pair.b) {
      if (b) all.push_back(&*b);
    }
  };
  for (const Stretch& stretch : stretches) add(stretch);
  for (const Stretch& stretch : stretches) {
    if (stretch.scales) add(*stretch.scales);
  }
  if (ragged != Ragged::None) all.push_back(&ends);
  if (gathered) all.insert(all.end(), {&gathered->table, &gathered->indices});
  for (const auto& [index, weight] : sparse) {
    all.insert(all.end(), {&weight.values, weight.stepped ? &weight.stepped->bytes : &weight.metadata});
  }
  return all;
}

bool Product::multiplies(Buffer buffer) const { return std::ranges::count(factors(), buffer, &Factor::buffer) > 0; }

bool Product::is_plain() const { return factors().size() == 2 && computed.empty(); }

const Stretch& plain_stretch(const Product& product, std::string_view user) {
  if (product.is_plain()) return product.stretches[0];
  const char* const excess = product.ragged != Ragged::None                             ? "has a grouped one"
                             : product.has_block_scales()                               ? "has one with block scales"
                             : product.factors().size() > 2 + 2 * product.sparse.size() ? "has several"
                                                                                        : "computes an operand";
  throw OperandError(
      fmt::format("{} takes a single product of two inputs, or of views of them, but this program {}: {}", user, excess,
                  describe(product)));
}

std::string describe(const Product& product) {
  std::vector<std::string> stretches;
  for (const Stretch& stretch : product.stretches) {
    std::vector<std::string> blocks;
    blocks.reserve(stretch.b.size());
    for (const std::optional<Factor>& b : stretch.b) blocks.push_back(b ? describe(b->dtype, b->shape) : "none");
    const std::string joined = fmt::format("{}", fmt::join(blocks, " | "));
    stretches.push_back(fmt::format("{} @ {}", describe(stretch.a.dtype, stretch.a.shape),
                                    blocks.size() > 1 ? fmt::format("({})", joined) : joined));
  }
  std::string sum = fmt::format("{}", fmt::join(stretches, " + "));
  if (product.has_block_scales()) sum += " with block scales";
  if (product.ragged == Ragged::None) return sum;
  return fmt::format("{} in {} groups of {}", sum, product.groups(), product.ragged == Ragged::Rows ? "rows" : "K");
}

}  // namespace epifuse
