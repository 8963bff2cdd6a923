// What the names that a program does not define stand for: functions, types, modules and properties.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/tracer/call.h"
#include "ir/tracer/signature.h"
#include "ir/tracer/value.h"
#include "lang/syntax.h"

namespace epifuse::tracer {

struct Callable {
  Signature signature;
  Value (*run)(const Call& call);
  bool is_product = false;
};

/// By a dotted name such as "relu", "torch.relu" or, for a method, "Tensor.relu"; null if there is none.
const Callable* find_function(std::string_view path);
std::optional<DType> find_dtype(std::string_view path);
Symbol symbol_of(DType dtype);

/// The value of a Name that is no variable.
std::optional<Value> find_global(const Function& function, std::string_view name);
/// The value of `module.name`.
std::optional<Value> find_member(const Symbol& module, std::string_view name);
/// Whether some value has such a property or method.
bool is_attribute(std::string_view name);
/// `value.name`.
Value attribute(Builder& builder, const Value& value, std::string_view name);

/// Fails for an unknown Name or Attribute, suggesting the nearest function or one of `variables`.
[[noreturn]] void refuse_unknown(const Source& source, const Expr& expr, std::vector<std::string_view> variables = {});
[[noreturn]] void refuse_no_product(const Function& function);

}  // namespace epifuse::tracer
