#include "export/c_interface.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "export/c_symbol.h"
#include "export/launch_sketch.h"
#include "export/number_sketch.h"
#include "ir/types.h"

namespace epifuse::aot {
namespace {

constexpr std::string_view kHeader =
    R"c(/* Written by epifuse {version} for {arch}. Compile {name}.c with your program, and link with {libraries}. */
#ifndef {NAME}_EPIFUSE_H
#define {NAME}_EPIFUSE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

struct CUstream_st;

/* {values} */
#define {NAME}_M_LOW {low}
#define {NAME}_M_HIGH {high}
#define {NAME}_M_STEP {step}

/* Every function returns 0, one of these, or the driver's CUresult, which is positive. After one of these nothing has
   been written. */
enum {{
  {NAME}_ERROR_M = -1,         /* m is not a value that this export serves */
  {NAME}_ERROR_NULL = -2,      /* a pointer is null */
  {NAME}_ERROR_ALIGNMENT = -3, /* a pointer is not a multiple of 16 */
  {NAME}_ERROR_OVERLAP = -4,   /* an output or the workspace shares memory with another operand */
  {NAME}_ERROR_WORKSPACE = -5, /* the workspace is too small */
  {NAME}_ERROR_GPU = -6,       /* the context's GPU cannot run code for {arch}, or has too little shared memory */
  {NAME}_ERROR_NUMBER = -7     /* arithmetic on the number arguments fails, as it would in Python: 1 / 0, log(-1) */
}};

/* The scratch memory that a call needs, which may be 0 bytes. It needs no initial contents. */
int {name}_workspace_bytes(int64_t m, size_t* bytes);

/* Queues the work on `stream`, in the current context. Any thread may call it, during a stream capture too.
   Tensors are device memory with no gaps, in row-major order unless strides are given, which count elements:

{operands}
   An output may be an input that the program reads at exactly the positions written. */
{signature};

#ifdef __cplusplus
}}
#endif

#endif
)c";

/// No plain name begins with a digit, so positions cannot collide with them.
std::string parameter_name(std::string_view prefix, std::string_view name, int position) {
  const bool is_named = is_plain_name(name) && name != fmt::format("{}{}", prefix, position);
  return is_named ? fmt::format("{}_{}", prefix, name) : fmt::format("{}_{}", prefix, position);
}

/// Sizes in terms of M, from their values at two Ms.
class SizePrinter {
 public:
  SizePrinter(std::int64_t m, std::int64_t other_m) : m_(m), other_m_(other_m) {}

  [[nodiscard]] std::string describe(const Tensor& tensor, const Tensor& other) const {
    std::string text = fmt::format("{} {}", name_of(tensor.dtype), sizes(tensor.shape, other.shape));
    if (tensor.strides == contiguous_strides(tensor.shape)) return text;
    return fmt::format("{} with strides {}", text, sizes(tensor.strides, other.strides));
  }

 private:
  [[nodiscard]] std::string sizes(const Shape& values, const Shape& others) const {
    std::vector<std::string> texts;
    texts.reserve(values.size());
    for (std::size_t dim = 0; dim < values.size(); ++dim) texts.push_back(size(values[dim], others[dim]));
    return fmt::format("[{}]", fmt::join(texts, ", "));
  }

  [[nodiscard]] std::string size(std::int64_t value, std::int64_t other) const {
    if (value == other) return std::to_string(value);
    const std::int64_t common = std::gcd(value, m_);
    const std::int64_t other_common = std::gcd(other, other_m_);
    const std::int64_t times = value / common;
    const std::int64_t over = m_ / common;
    if (times != other / other_common || over != other_m_ / other_common) {
      return fmt::format("{} at M = {} and {} at M = {}", value, m_, other, other_m_);
    }
    return fmt::format("{}M{}", times == 1 ? "" : fmt::format("{} * ", times),
                       over == 1 ? "" : fmt::format(" / {}", over));
  }

  std::int64_t m_;
  std::int64_t other_m_;
};

CParameter number_parameter(const Number& example, std::string name, int slot) {
  const bool floating = std::holds_alternative<double>(example);
  const bool flag = std::holds_alternative<bool>(example);
  return {floating ? "double"
          : flag   ? "int"
                   : "int64_t",
          std::move(name), fmt::format("{}[{}]", floating ? "floats" : "integers", slot), flag ? "0 or 1" : "a number"};
}

}  // namespace

CInterface::CInterface(const Function& function, const ExportRequest& request, const Survey& survey)
    : survey_(survey), name_(request.name), arch_(request.gpu.arch()) {
  const Problem& example = *survey.example;
  const Problem& other = survey.other ? *survey.other : example;
  const SizePrinter sizes(example.product.m(), other.product.m());
  const auto add_tensor = [&](Buffer buffer, std::string name, const Tensor& tensor, const Tensor& at_other) {
    parameters_.push_back({buffer.kind == Buffer::Kind::Output ? "void*" : "const void*", std::move(name),
                           fmt::format("pointers[{}]", slot_of(buffer, example)), sizes.describe(tensor, at_other)});
  };

  for (int index = 0; index < example.inputs.size(); ++index) {
    const Buffer buffer{Buffer::Kind::Input, index};
    const int position = index - function.implicit_parameters;
    const std::string& written = function.parameters[index].name;
    const std::string name = position < 0 ? written : parameter_name("in", written, position);
    if (const auto* tensor = std::get_if<Tensor>(&example.inputs[index])) {
      add_tensor(buffer, name, *tensor, std::get<Tensor>(other.inputs[index]));
    } else if (is_run_time_number(example, index)) {
      parameters_.push_back(number_parameter(std::get<Number>(example.inputs[index]), name, slot_of(buffer, example)));
    }
  }
  for (int index = 0; index < example.outputs.size(); ++index) {
    add_tensor({Buffer::Kind::Output, index}, parameter_name("out", example.graph.outputs[index].name, index),
               example.outputs[index], other.outputs[index]);
  }
}

std::string CInterface::prefix() const { return in_capitals(name_); }

std::string CInterface::signature() const {
  std::string text = fmt::format("int {}(\n    int64_t m,\n", name_);
  for (const CParameter& parameter : parameters_) text += fmt::format("    {} {},\n", parameter.type, parameter.name);
  return text + "    void* workspace,\n    size_t workspace_bytes,\n    struct CUstream_st* stream)";
}

std::string CInterface::header(bool needs_libm) const {
  std::size_t width = 0;
  for (const CParameter& parameter : parameters_) width = std::max(width, parameter.name.size());
  std::string operands;
  for (const CParameter& parameter : parameters_) {
    operands += fmt::format("     {:<{}}  {}\n", parameter.name, width, parameter.description);
  }
  const RowRange& range = survey_.range;
  const std::string values =
      std::ssize(survey_.rows) == range.count()
          ? "M is the number of rows of the product."
          : fmt::format(
                "M is the number of rows of the product. The operands fit the program at only {} of these {} values.",
                survey_.rows.size(), range.count());
  using fmt::arg;
  return fmt::format(kHeader, arg("version", EPIFUSE_VERSION), arg("arch", arch_), arg("name", name_),
                     arg("NAME", prefix()), arg("libraries", needs_libm ? "-lcuda -lm" : "-lcuda"),
                     arg("values", values), arg("low", range.low), arg("high", range.at(range.count() - 1)),
                     arg("step", range.step), arg("operands", operands), arg("signature", signature()));
}

}  // namespace epifuse::aot
