// A call's arguments, read as what the function needs them to be.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ir/tracer/builder.h"
#include "ir/tracer/signature.h"
#include "ir/tracer/value.h"

namespace epifuse::tracer {

// These refuse a value of another kind, calling it `role`.
Term to_term(Builder& builder, const Value& value, std::string_view role);
/// Pins the number arguments that it depends on.
std::int64_t to_integer(Builder& builder, const Value& value, std::string_view role);

/// A dim, counted from the end if negative. As in PyTorch, a tensor of no dims accepts 0 and -1.
int wrap_dim(Builder& builder, std::int64_t dim, int rank);

/// Arguments are numbered as the signature's parameters are. Each accessor refuses a value of another kind.
class Call {
 public:
  Call(Builder& builder, const Signature& signature, std::vector<Value> arguments)
      : builder_(builder), signature_(signature), arguments_(std::move(arguments)) {}

  [[nodiscard]] Builder& builder() const { return builder_; }
  [[nodiscard]] std::string_view name() const { return signature_.function(); }
  [[nodiscard]] const Value& operator[](std::size_t slot) const { return arguments_.at(slot); }
  /// Whether it is anything but None.
  [[nodiscard]] bool has(std::size_t slot) const { return (*this)[slot].as<None>() == nullptr; }

  [[nodiscard]] Term term(std::size_t slot) const;
  /// A number stands for a tensor of no dims.
  [[nodiscard]] Traced tensor(std::size_t slot) const { return builder_.tensor(term(slot)); }
  [[nodiscard]] Scalar scalar(std::size_t slot) const;
  [[nodiscard]] std::int64_t integer(std::size_t slot) const;
  [[nodiscard]] bool flag(std::size_t slot) const;
  [[nodiscard]] DType dtype(std::size_t slot) const;
  /// Which of `choices` the string is.
  [[nodiscard]] std::size_t choice(std::size_t slot, const std::vector<std::string_view>& choices) const;
  [[nodiscard]] int dim(std::size_t slot, int rank) const { return wrap_dim(builder_, integer(slot), rank); }

  /// A tuple's items, or else the value alone.
  [[nodiscard]] std::span<const Value> items(std::size_t slot) const;
  [[nodiscard]] Shape integers(std::size_t slot) const;
  /// Distinct dims, in the order given.
  [[nodiscard]] std::vector<int> dims(std::size_t slot, int rank) const;
  /// A tuple of at least one.
  [[nodiscard]] std::vector<Traced> tensors(std::size_t slot) const;

  [[noreturn]] void refuse(std::size_t slot, std::string_view wanted) const;

 private:
  [[nodiscard]] std::string role(std::size_t slot) const;

  Builder& builder_;
  const Signature& signature_;
  std::vector<Value> arguments_;
};

}  // namespace epifuse::tracer
