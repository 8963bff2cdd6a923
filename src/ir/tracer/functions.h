// The table of the language's functions. A new function is one row, in the file of its family.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/tracer/call.h"
#include "ir/tracer/value.h"

namespace epifuse::tracer {

struct FunctionRow {
  /// One or more, with spaces between. A plain name has every spelling: `f(x)`, `x.f()`, `torch.f(x)`, `F.f(x)`.
  /// "Tensor.f" is a method, "builtins.f" is bare and "math.f" is as written; these three come before a plain name.
  std::string_view names;
  /// As Signature reads it.
  std::string_view parameters;
  Value (*run)(const Call& call);
};

std::span<const FunctionRow> product_functions();
std::span<const FunctionRow> sparse_functions();
std::span<const FunctionRow> arithmetic_functions();
std::span<const FunctionRow> activation_functions();
std::span<const FunctionRow> tensor_functions();
std::span<const FunctionRow> reduction_functions();
std::span<const FunctionRow> composite_functions();
std::span<const FunctionRow> view_functions();
std::span<const FunctionRow> group_functions();
std::span<const FunctionRow> index_functions();
std::span<const FunctionRow> dropout_functions();
std::span<const FunctionRow> number_functions();

/// The table in Markdown, for the manual.
std::string function_table();

/// A row's `run` for an op on its first `info(op).arity` arguments.
Value apply_to_arguments(Op op, const Call& call);

template <Op op>
Value primitive(const Call& call) {
  return apply_to_arguments(op, call);
}

// What the families share.

Value round_to_decimals(const Call& call);
Tuple shape_of(Builder& builder, const Traced& x);
/// The product of those sizes, as a number that is not part of any kernel's text.
Scalar count_of(Builder& builder, const Traced& x, const std::vector<int>& dims);
/// 0 to `rank - 1`.
std::vector<int> all_dims(int rank);
Traced unsqueeze(Builder& builder, const Traced& x, int dim);
/// `x` without those dims, which have size 1.
Traced drop_dims(Builder& builder, const Traced& x, const std::vector<int>& dims);
/// One position along `dim`, which is dropped.
Traced select(Builder& builder, const Traced& x, int dim, std::int64_t index);
Tuple unbind_along(Builder& builder, const Traced& x, int dim);
/// The size of each group, given their ends.
Traced group_sizes(Builder& builder, const Traced& ends);
/// Whether `path` is F.ScalingType or one of its members.
bool is_scaling_type(std::string_view path);
/// PyTorch's `x.gather(dim, indices)`. The caller has checked the shapes.
Traced gather_elements(Builder& builder, const Traced& x, int dim, const Traced& indices);
/// `value[index]`.
Value subscript(Builder& builder, const Value& value, const Value& index);

}  // namespace epifuse::tracer
