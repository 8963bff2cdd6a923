// Any text is refused with one of our errors, or else gives a well-formed Graph.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "../cpp/graph_rules.h"
#include "epifuse/error.h"
#include "ir/join/join.h"
#include "ir/trace.h"
#include "ir/types.h"
#include "lang/parser.h"

namespace epifuse {
namespace {

Tensor layout(DType dtype, const Shape& shape) { return {nullptr, dtype, shape, contiguous_strides(shape)}; }

// The kind of an input follows from its name, so that the fuzzer can steer it.
Input input_for(const Parameter& parameter, const Shape& shape) {
  if (parameter.default_value) return *parameter.default_value;
  const std::array<Input, 8> kinds = {layout(DType::Float16, shape),
                                      layout(DType::BFloat16, {shape.back()}),
                                      layout(DType::Bool, shape),
                                      layout(DType::Int64, {}),
                                      layout(DType::UInt8, {shape.back()}),
                                      layout(DType::Float8E5M2, {1, 1}),
                                      Number(0.5),
                                      Number(std::int64_t{2})};
  return kinds.at(static_cast<unsigned char>(parameter.name.front()) % kinds.size());
}

/// The first two parameters are `a` and `b`, whose product has `shape`.
void trace_at(const Function& function, const Tensor& a, const Tensor& b, const Shape& shape) {
  std::vector<Input> inputs = {a, b};
  for (std::size_t index = 2; index < function.parameters.size(); ++index) {
    inputs.push_back(input_for(function.parameters[index], shape));
  }
  try {
    const Graph graph = trace(function, inputs, std::nullopt);
    if (!broken_rule(graph).empty() || !broken_rule(join_products(graph, inputs).graph).empty()) std::abort();
    evaluate(graph.numbers, inputs);
  } catch (const Error&) {
    return;
  }
}

}  // namespace
}  // namespace epifuse

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace epifuse;
  try {
    const Function function = parse(std::string_view(reinterpret_cast<const char*>(data), size));
    check(function);
    trace_at(function, layout(DType::Float16, {8, 16}), layout(DType::Float16, {16, 256}), {8, 256});
    trace_at(function, layout(DType::Int8, {2, 0, 4}), layout(DType::Int8, {4, 6}), {2, 0, 6});
    trace_at(function, layout(DType::Float32, {4}), layout(DType::Float32, {4, 1}), {1});
  } catch (const ProgramError& error) {
    if (error.line() < 1 || error.column() < 1) std::abort();
  }
  return 0;
}
