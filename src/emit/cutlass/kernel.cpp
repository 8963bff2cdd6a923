#include "emit/cutlass/kernel.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "emit/cutlass/finish.h"
#include "emit/cutlass/nesting.h"
#include "emit/cutlass/templates.h"
#include "emit/device_headers.h"
#include "ir/convert.h"
#include "ir/types.h"

namespace epifuse::evt {
namespace {

using fmt::arg;

// In the order of Route.
constexpr std::array<std::string_view, 6> kRouteNames = {"by TMA, as C or D", "by TMA",          "by plain accesses",
                                                         "a row vector",      "a column vector", "a scalar"};

std::string_view layout_tag(bool row_major) {
  return row_major ? "cutlass::layout::RowMajor" : "cutlass::layout::ColumnMajor";
}

/// CUTLASS's names would mislead here: a B whose rows are contiguous is ColumnMajor along N and K.
std::string_view stride_pattern(std::string_view stride_type) {
  static const std::map<std::string_view, std::string_view> patterns = {
      {"RowMajor", "{*, 1, *}"},     {"ColumnMajor", "{1, *, *}"}, {"RowVector", "{0, 1, *}"},
      {"ColumnVector", "{1, 0, *}"}, {"Scalar", "{0, 0, *}"},      {"AnyStrides", "{*, *, *}"}};
  return patterns.at(stride_type);
}

std::string tensor_field(const Access& access, const Path& path, std::string_view layout = {}) {
  return fmt::format("  epifuse_tensor {};  // {}{}, {}{}\n", access.field, name_of(access.dtype), layout,
                     stride_pattern(path.stride_type), path.is_tma() ? ", in multiples of 16 bytes" : "");
}

std::string number_field(const NumberField& number) {
  return fmt::format("  {} {}{};\n", is_floating(number.dtype) ? "double" : "int64_t", number.field,
                     number.is_computed ? " = 0" : "");
}

std::string fits(const Access& access, const Path& path, std::string_view sizes) {
  return fmt::format("fits<{}, {}, {}>(args.{}, {})", element_type(access.dtype), path.stride_type, path.is_tma(),
                     access.field, sizes);
}

/// C or D, as the collective takes it.
struct Matrix {
  std::string_view element = "void";
  std::string_view layout = layout_tag(true);
  /// Its two members of the collective's arguments.
  std::string arguments = "nullptr, {}";
};

Matrix matrix_of(const Epilogue& epilogue, const Routes& routes, std::optional<int> index) {
  if (!index) return {};
  const Access& access = epilogue.accesses[*index];
  const std::string_view stride_type = routes.paths[*index].stride_type;
  return {element_type(access.dtype), layout_tag(stride_type == "RowMajor"),
          fmt::format("pointer<{1}>(args.{0}), strides<{2}>(args.{0})", access.field, element_type(access.dtype),
                      stride_type)};
}

std::string print_configuration(const Epilogue& epilogue, const Config& config, const Routes& routes) {
  const Matrix c = matrix_of(epilogue, routes, routes.c);
  const Matrix d = matrix_of(epilogue, routes, routes.d);
  // B is [N, K] here, but its tag speaks of [K, N].
  return fmt::format(
      kConfiguration, arg("a", element_type(epilogue.a.dtype)), arg("b", element_type(epilogue.b.dtype)),
      arg("layout_a", layout_tag(routes.a.stride_type == "RowMajor")),
      arg("layout_b", layout_tag(routes.b.stride_type != "RowMajor")), arg("c", c.element), arg("layout_c", c.layout),
      arg("d", d.element), arg("layout_d", d.layout), arg("staged_d", routes.d ? "ElementD" : "float"),
      arg("sum", is_floating(epilogue.a.dtype) ? "float" : "i32"), arg("tile_m", config.tile_m),
      arg("tile_n", config.tile_n), arg("tile_k", 128 / bytes_of(epilogue.a.dtype)), arg("cluster_m", config.cluster_m),
      arg("cluster_n", config.cluster_n), arg("subtile_m", config.subtile_m()), arg("subtile_n", Config::kSubtileN),
      arg("teams", config.is_cooperative() ? "Cooperative" : "Pingpong"),
      arg("fast", config.fast_accum ? "FP8FastAccum" : ""),
      arg("epilogue_teams", config.is_cooperative() ? "Cooperative" : ""),
      arg("scheduler", config.schedule == Schedule::StreamK ? "StreamKScheduler" : "PersistentScheduler"));
}

std::string print_gemm(const Epilogue& epilogue, const Routes& routes) {
  std::vector<std::string> checks = {fits(epilogue.a, routes.a, "args.m, args.k"),
                                     fits(epilogue.b, routes.b, "args.n, args.k")};
  for (std::size_t index = 0; index < epilogue.accesses.size(); ++index) {
    checks.push_back(fits(epilogue.accesses[index], routes.paths[index], "args.m, args.n"));
  }
  // An example with a size of 1 cannot show whether the program reduces that axis.
  for (const Store& store : epilogue.stores) {
    for (const auto& [axis, size] : {std::pair(kM, "m"), std::pair(kN, "n"), std::pair(kBatch, "batch")}) {
      checks.push_back(fmt::format("spans(args.{}.strides[{}], args.{}, {})", epilogue.accesses[store.access].field,
                                   static_cast<int>(axis), size, reduces(store.reduced, axis)));
    }
  }
  return fmt::format(kGemm, arg("checks", fmt::to_string(fmt::join(checks, " &&\n         "))),
                     arg("c", matrix_of(epilogue, routes, routes.c).arguments),
                     arg("d", matrix_of(epilogue, routes, routes.d).arguments),
                     arg("finish", routes.finished.empty() ? "" : "  finish(args, scratch, stream);\n"));
}

}  // namespace

Kernel::Kernel(const Problem& problem, std::span<const std::string> parameters, const Config& config)
    : epilogue_(flatten(problem, parameters)), config_(config), routes_(plan_routes(epilogue_, config)) {}

std::string Kernel::source(std::string_view symbol) const { return print(kSource, symbol); }

std::string Kernel::visitors(std::string_view symbol) const { return print(kVisitorsAlone, symbol); }

std::string Kernel::example(std::span<const Number> numbers, std::string_view symbol) const {
  std::string text = fmt::format(
      "\n// For the operands that this was made from:\n//\n//   {}_arguments args = {{\n"
      "//       .m = {}, .n = {}, .k = {}, .batch = {},\n",
      symbol, epilogue_.sizes[kM], epilogue_.sizes[kN], epilogue_.k, epilogue_.sizes[kBatch]);
  std::vector<Access> tensors = {epilogue_.a, epilogue_.b};
  tensors.insert(tensors.end(), epilogue_.accesses.begin(), epilogue_.accesses.end());
  for (const Access& tensor : tensors) {
    text += fmt::format("//       .{0} = {{{0}{1}, {{{2}}}}},\n", tensor.field,
                        tensor.offset == 0 ? "" : fmt::format(" + {}", tensor.offset), fmt::join(tensor.strides, ", "));
  }
  std::string computed;
  for (const NumberField& number : epilogue_.numbers) {
    const Number value = cast(numbers[number.index], number.dtype);
    const std::string digits = std::visit([](auto held) { return fmt::to_string(held); }, value);
    (number.is_computed ? computed : text) += fmt::format("//       .{} = {},\n", number.field, digits);
  }
  return text + "//   };\n" + (computed.empty() ? "" : "//\n// The entry then computes:\n//\n" + computed);
}

std::string Kernel::explain(ExplainFormat format) const {
  const std::string configuration = describe(config_) + (config_.fast_accum ? ", fast accumulation" : "");
  std::vector<std::string> accesses;
  for (std::size_t index = 0; index < epilogue_.accesses.size(); ++index) {
    const Access& access = epilogue_.accesses[index];
    accesses.push_back(fmt::format("{}: {}, {}", access.field, name_of(access.dtype),
                                   kRouteNames.at(static_cast<std::size_t>(routes_.paths[index].route))));
  }
  for (const Store& store : routes_.finished) {
    accesses.push_back("a small second kernel finishes " + epilogue_.accesses[store.access].field);
  }
  if (format == ExplainFormat::Text) {
    return fmt::format("CUTLASS EVT for sm_90a: {}\n  {}\n", configuration, fmt::join(accesses, "\n  "));
  }
  using Json = nlohmann::ordered_json;
  const Json epilogue = {{"accesses", accesses}};
  const Json gemm = {{"backend", "cutlass"}, {"configuration", configuration}, {"epilogues", Json::array({epilogue})}};
  return Json{{"arch", "sm_90a"}, {"gemms", Json::array({gemm})}, {"predicted_us", nullptr}}.dump(2) + "\n";
}

std::string Kernel::print(std::string_view layout, std::string_view symbol) const {
  Functors functors;
  const Nesting nesting = nest(make_visitors(epilogue_, routes_, functors));
  const std::string finish = routes_.finished.empty() ? "" : print_finish(epilogue_, routes_, functors);
  const std::string fusion =
      fmt::format(kFusion, arg("root", routes_.d ? "" : kRootWithoutD), arg("vectors", routes_.scratch.size()),
                  arg("arguments", nesting.arguments), arg("finish", finish));
  const auto role = [&](std::optional<int> index) {
    if (!index) return std::string("void");
    const Matrix matrix = matrix_of(epilogue_, routes_, index);
    return fmt::format("{}, a {} of {}", epilogue_.accesses[*index].field, matrix.layout, matrix.element);
  };
  return fmt::format(fmt::runtime(layout), arg("symbol", symbol), arg("preamble", preamble(symbol)),
                     arg("vocabulary", inline_device_headers("#include \"cutlass_names.cuh\"")),
                     arg("support", inline_device_headers("#include \"cutlass_support.cuh\"")),
                     arg("arguments", completed_arguments(symbol)),
                     arg("configuration", print_configuration(epilogue_, config_, routes_)), arg("staging", kStaging),
                     arg("declarations", functors.declarations()), arg("functors", functors.definitions()),
                     arg("types", nesting.types + (routes_.d ? "using Fusion = Root;\n" : "struct Fusion;\n")),
                     arg("fusion", fusion), arg("gemm", print_gemm(epilogue_, routes_)), arg("c", role(routes_.c)),
                     arg("d", role(routes_.d)));
}

std::string Kernel::preamble(std::string_view symbol) const {
  const auto order = [](bool is_row_major) { return is_row_major ? "row-major" : "column-major"; };
  std::string fields =
      tensor_field(epilogue_.a, routes_.a, fmt::format(", {} [M, K]", order(routes_.a.stride_type == "RowMajor"))) +
      tensor_field(epilogue_.b, routes_.b, fmt::format(", {} [K, N]", order(routes_.b.stride_type != "RowMajor")));
  for (std::size_t index = 0; index < epilogue_.accesses.size(); ++index) {
    fields += tensor_field(epilogue_.accesses[index], routes_.paths[index]);
  }
  for (const NumberField& number : epilogue_.numbers) {
    if (!number.is_computed) fields += number_field(number);
  }
  return fmt::format(kPreamble, arg("symbol", symbol), arg("fields", fields));
}

std::string Kernel::completed_arguments(std::string_view symbol) const {
  std::string fields;
  for (const NumberField& number : epilogue_.numbers) {
    if (number.is_computed) fields += number_field(number);
  }
  return fmt::format(kArguments, arg("symbol", symbol), arg("fields", fields),
                     arg("computation", epilogue_.computation));
}

}  // namespace epifuse::evt
