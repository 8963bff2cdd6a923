#include "ir/tracer/call.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "ir/tracer/names.h"
#include "lang/arithmetic.h"

namespace epifuse::tracer {
namespace {

[[noreturn]] void refuse_value(const Builder& builder, const Value& value, std::string_view role,
                               std::string_view wanted) {
  builder.fail(fmt::format("{} must be {}, but it is {}", role, wanted, describe(value)));
}

}  // namespace

Term to_term(Builder& builder, const Value& value, std::string_view role) {
  if (const auto* tensor = value.as<Traced>()) return *tensor;
  if (const auto* scalar = value.as<Scalar>()) return *scalar;
  refuse_value(builder, value, role, "a tensor or a number");
}

std::int64_t to_integer(Builder& builder, const Value& value, std::string_view role) {
  const auto* scalar = value.as<Scalar>();
  if (scalar == nullptr || !std::holds_alternative<std::int64_t>(scalar->value))
    refuse_value(builder, value, role, "an integer");
  return as_integer(builder.scalars().pin(*scalar));
}

int wrap_dim(Builder& builder, std::int64_t dim, int rank) {
  const int count = std::max(rank, 1);
  if (dim < -count || dim >= count)
    builder.fail(fmt::format("dim {} is out of range: here it must be from {} to {}", dim, -count, count - 1));
  return static_cast<int>(dim < 0 ? dim + count : dim);
}

std::string Call::role(std::size_t slot) const {
  return fmt::format("'{}' of {}()", signature_.formals()[slot].names[0], name());
}

void Call::refuse(std::size_t slot, std::string_view wanted) const {
  refuse_value(builder_, (*this)[slot], role(slot), wanted);
}

Term Call::term(std::size_t slot) const { return to_term(builder_, (*this)[slot], role(slot)); }

Scalar Call::scalar(std::size_t slot) const {
  if (const auto* scalar = (*this)[slot].as<Scalar>()) return *scalar;
  refuse(slot, "a number");
}

std::int64_t Call::integer(std::size_t slot) const { return to_integer(builder_, (*this)[slot], role(slot)); }

bool Call::flag(std::size_t slot) const {
  const auto* scalar = (*this)[slot].as<Scalar>();
  if (scalar == nullptr || is_float(scalar->value)) refuse(slot, "True or False");
  return as_integer(builder_.scalars().pin(*scalar)) != 0;
}

DType Call::dtype(std::size_t slot) const {
  const auto* symbol = (*this)[slot].as<Symbol>();
  const std::optional<DType> dtype = symbol != nullptr ? find_dtype(symbol->path) : std::nullopt;
  if (!dtype) refuse(slot, "a type such as torch.bfloat16");
  if (*dtype == DType::Float64) builder_.fail("values cannot be float64", "Use float32.");
  return *dtype;
}

std::size_t Call::choice(std::size_t slot, const std::vector<std::string_view>& choices) const {
  const auto* text = (*this)[slot].as<std::string_view>();
  const auto found = text != nullptr ? std::ranges::find(choices, *text) : choices.end();
  if (found == choices.end()) refuse(slot, fmt::format("'{}'", fmt::join(choices, "' or '")));
  return static_cast<std::size_t>(found - choices.begin());
}

std::span<const Value> Call::items(std::size_t slot) const {
  const auto* tuple = (*this)[slot].as<Tuple>();
  if (tuple == nullptr) return {&(*this)[slot], 1};
  builder_.spend(tuple->items->size());
  return *tuple->items;
}

Shape Call::integers(std::size_t slot) const {
  const std::string each = role(slot);
  Shape result;
  for (const Value& item : items(slot)) result.push_back(to_integer(builder_, item, each));
  return result;
}

std::vector<int> Call::dims(std::size_t slot, int rank) const {
  std::vector<int> result;
  for (const std::int64_t given : integers(slot)) {
    const int dim = wrap_dim(builder_, given, rank);
    if (std::ranges::count(result, dim) > 0) builder_.fail(fmt::format("{} names dim {} twice", role(slot), dim));
    result.push_back(dim);
  }
  return rank == 0 ? std::vector<int>() : result;
}

std::vector<Traced> Call::tensors(std::size_t slot) const {
  const std::span<const Value> values = items(slot);
  if ((*this)[slot].as<Tuple>() == nullptr || values.empty()) refuse(slot, "a tuple or list of tensors");
  std::vector<Traced> result;
  for (const Value& value : values) {
    if (value.as<Traced>() == nullptr) refuse_value(builder_, value, "each of " + role(slot), "a tensor");
    result.push_back(*value.as<Traced>());
  }
  return result;
}

}  // namespace epifuse::tracer
