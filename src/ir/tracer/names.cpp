#include "ir/tracer/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "ir/convert.h"
#include "ir/tracer/functions.h"
#include "ir/types.h"
#include "lang/arithmetic.h"
#include "lang/unicode.h"

namespace epifuse::tracer {
namespace {

struct Family {
  std::string_view title;
  std::span<const FunctionRow> (*rows)();
};

constexpr auto kFamilies = std::to_array<Family>({
    {"Matrix products", product_functions},
    {"Sparse weights", sparse_functions},
    {"Arithmetic and logic", arithmetic_functions},
    {"Activations", activation_functions},
    {"Casts, sizes and new tensors", tensor_functions},
    {"Reductions", reduction_functions},
    {"Norms, losses and other functions that are made of those above", composite_functions},
    {"Views", view_functions},
    {"Column groups", group_functions},
    {"Indexing", index_functions},
    {"Dropout", dropout_functions},
    {"Python numbers and tuples", number_functions},
});

// Each of these holds every plain function and every type.
constexpr auto kLibraries =
    std::to_array<std::string_view>({"torch", "torch.nn.functional", "torch.special", "torch.ops.aten", "epifuse.ops"});
constexpr auto kOtherModules =
    std::to_array<std::string_view>({"math", "torch.nn", "torch.linalg", "torch.ops", "epifuse"});
constexpr auto kProperties = std::to_array<std::string_view>(
    {"T", "mT", "shape", "ndim", "dtype", "device", "values", "indices", "eps", "tiny", "smallest_normal"});

// Names that are no misspellings, but that the language does not have. A space stands on each side of each.
constexpr std::string_view kOtherLibraries = " np numpy cp cupy jnp jax scipy einops ";
constexpr std::string_view kOtherFunctions =
    " topk sort argsort kthvalue median mode quantile cumsum cumprod cummax cummin prod nonzero unique scatter"
    " scatter_add index_add index_put take einsum dot conv1d conv2d conv3d pad flip repeat tile diag"
    " diagonal trace tan asin acos atan atan2 asinh acosh atanh sinc erfc erfinv fmod embedding one_hot"
    " nll_loss batch_norm group_norm scaled_dot_product_attention rand randn item tolist cpu cuda ";

using Table = std::map<std::string, Callable, std::less<>>;

std::vector<std::string_view> names_of(const FunctionRow& row) {
  std::vector<std::string_view> names;
  for (std::size_t start = 0; start < row.names.size(); start += names.back().size() + 1) {
    names.push_back(row.names.substr(start, row.names.find(' ', start) - start));
  }
  return names;
}

// "torch.nn" and "functional" for "torch.nn.functional"; the first is empty for a bare name.
std::pair<std::string_view, std::string_view> split_path(std::string_view path) {
  const std::size_t dot = path.rfind('.');
  if (dot == std::string_view::npos) return {{}, path};
  return {path.substr(0, dot), path.substr(dot + 1)};
}

const Table& table() {
  static const Table functions = [] {
    Table all;
    for (const Family& family : kFamilies) {
      for (const FunctionRow& row : family.rows()) {
        for (const std::string_view name : names_of(row)) {
          all.emplace(name, Callable{Signature(split_path(name).second, row.parameters), row.run,
                                     family.rows == product_functions});
        }
      }
    }
    return all;
  }();
  return functions;
}

bool is_library(std::string_view path) { return std::ranges::count(kLibraries, path) > 0; }

std::optional<Value> resolve(std::string path) {
  if (const std::optional<Number> number = find_constant(path)) return Scalar{*number};
  const bool is_module = is_library(path) || std::ranges::count(kOtherModules, path) > 0;
  if (is_module || find_function(path) != nullptr || find_dtype(path) || is_scaling_type(path))
    return Symbol{std::move(path)};
  return std::nullopt;
}

// A property of `torch.finfo(dtype)` or `torch.iinfo(dtype)`, which both stand for the type itself.
std::optional<Number> type_limit(DType dtype, std::string_view name) {
  if (!is_floating(dtype)) {
    if (name != "max" && name != "min") return std::nullopt;
    return cast(std::numeric_limits<double>::infinity() * (name == "max" ? 1 : -1), dtype);
  }
  struct Limits {
    double max;
    double eps;
    double tiny;
  };
  // In the order of DType.
  constexpr auto kLimits = std::to_array<Limits>({{448, 0x1p-3, 0x1p-6},
                                                  {57344, 0x1p-2, 0x1p-14},
                                                  {65504, 0x1p-10, 0x1p-14},
                                                  {0x1.FEp127, 0x1p-7, 0x1p-126},
                                                  {0x1.FFFFFEp127, 0x1p-23, 0x1p-126},
                                                  {0x1.FFFFFFFFFFFFFp1023, 0x1p-52, 0x1p-1022}});
  const Limits& limits = kLimits.at(static_cast<std::size_t>(dtype) - static_cast<std::size_t>(DType::Float8E4M3));
  if (name == "max" || name == "min") return name == "max" ? limits.max : -limits.max;
  if (name == "tiny" || name == "smallest_normal") return limits.tiny;
  return name == "eps" ? std::optional<Number>(limits.eps) : std::nullopt;
}

std::optional<Value> tensor_attribute(Builder& builder, const Traced& x, std::string_view name) {
  if (name == "shape") return shape_of(builder, x);
  if (name == "ndim") return Scalar{std::int64_t{x.rank()}};
  if (name == "dtype") return symbol_of(x.nominal);
  if (name == "device") return None{};
  if (name == "T" || name == "mT") {
    if (name == "mT" && x.rank() < 2)
      builder.fail(fmt::format(".mT needs two dims, but the shape is {}", describe(x.shape)));
    std::vector<int> dims = all_dims(x.rank());
    std::reverse(name == "T" ? dims.begin() : dims.end() - 2, dims.end());
    return builder.permute(x, dims);
  }
  Symbol method{fmt::format("Tensor.{}", name), x};
  return find_function(method.path) != nullptr ? std::optional<Value>(std::move(method)) : std::nullopt;
}

// How many insertions, deletions and changes turn one into the other.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

std::string suggestion(std::string_view name, std::vector<std::string_view> candidates) {
  constexpr std::size_t kLongestCompared = 40;
  if (name.ends_with('_') && find_function(name.substr(0, name.size() - 1)) != nullptr) {
    return fmt::format("Nothing is changed in place: assign the result of {}().", name.substr(0, name.size() - 1));
  }
  for (const auto& [path, callable] : table()) candidates.push_back(callable.signature.function());
  for (int dtype = 0; dtype < static_cast<int>(DType::Float64); ++dtype)
    candidates.push_back(name_of(static_cast<DType>(dtype)));
  candidates.insert(candidates.end(), kProperties.begin(), kProperties.end());
  std::string_view best;
  // One slip is allowed in a name of three to five letters, and two in a longer one.
  std::size_t least = name.size() > kLongestCompared || name.size() < 3 ? 0 : name.size() < 6 ? 2 : 3;
  for (const std::string_view candidate : candidates) {
    if (least == 0 || candidate == name || candidate.size() > name.size() + least) continue;
    const std::size_t distance = std::ranges::is_permutation(name, candidate) ? 1 : edit_distance(name, candidate);
    if (distance >= least || distance >= name.size()) continue;
    least = distance;
    best = candidate;
  }
  return best.empty() ? "" : fmt::format("Did you mean {}?", in_quotes(best));
}

}  // namespace

const Callable* find_function(std::string_view path) {
  const auto [module, name] = split_path(path);
  auto found = table().find(module.empty() ? fmt::format("builtins.{}", name) : std::string(path));
  if (found == table().end() && (module.empty() || module == "Tensor" || is_library(module)))
    found = table().find(name);
  return found == table().end() ? nullptr : &found->second;
}

std::optional<DType> find_dtype(std::string_view path) {
  const auto [module, name] = split_path(path);
  if (!module.empty() && !is_library(module)) return std::nullopt;
  for (int index = 0; index <= static_cast<int>(DType::Float64); ++index) {
    if (name_of(static_cast<DType>(index)) == name) return static_cast<DType>(index);
  }
  // Python's own `int` and `float` have 64 bits.
  if (name == "int") return module.empty() ? DType::Int64 : DType::Int32;
  if (name == "float") return module.empty() ? DType::Float64 : DType::Float32;
  if (name == "half") return DType::Float16;
  if (name == "double") return DType::Float64;
  if (name == "short") return DType::Int16;
  return name == "long" ? std::optional(DType::Int64) : std::nullopt;
}

Symbol symbol_of(DType dtype) { return {fmt::format("torch.{}", name_of(dtype))}; }

std::optional<Value> find_global(const Function& function, std::string_view name) {
  if (const auto imported = function.imports.find(name); imported != function.imports.end()) name = imported->second;
  if (name == "F") return Symbol{"torch.nn.functional"};
  if (name == "nn") return Symbol{"torch.nn"};
  if (name == "aten") return Symbol{"torch.ops.aten"};
  return resolve(std::string(name));
}

std::optional<Value> find_member(const Symbol& module, std::string_view name) {
  const bool is_overload = name == "default" || name == "Tensor" || name == "Scalar";
  if (is_overload && module.path.starts_with("torch.ops.aten.")) return module;
  return resolve(fmt::format("{}.{}", module.path, name));
}

bool is_attribute(std::string_view name) {
  return std::ranges::count(kProperties, name) > 0 || find_function(fmt::format("Tensor.{}", name)) != nullptr;
}

Value attribute(Builder& builder, const Value& value, std::string_view name) {
  std::optional<Value> found;
  if (const auto* tensor = value.as<Traced>()) {
    found = tensor_attribute(builder, *tensor, name);
  } else if (const auto* scalar = value.as<Scalar>()) {
    // An input may be a tensor in one call and a number in the next.
    found = tensor_attribute(builder, builder.tensor(*scalar), name);
  } else if (const auto* symbol = value.as<Symbol>()) {
    const std::optional<DType> dtype = find_dtype(symbol->path);
    const std::optional<Number> limit = dtype ? type_limit(*dtype, name) : std::nullopt;
    found = limit ? Scalar{*limit} : find_member(*symbol, name);
  } else if (const auto* tuple = value.as<Tuple>();
             tuple != nullptr && tuple->kind == Tuple::Kind::Extrema && (name == "values" || name == "indices")) {
    found = name == "values" ? tuple->items->front() : tuple->items->back();
  }
  if (!found)
    builder.fail(fmt::format("{} has no attribute {}", describe(value), in_quotes(name)), suggestion(name, {}));
  return *found;
}

void refuse_unknown(const Source& source, const Expr& expr, std::vector<std::string_view> variables) {
  const std::string name = in_quotes(expr.text);
  const auto is_in = [&](std::string_view list) { return list.find(fmt::format(" {} ", expr.text)) != list.npos; };
  if (expr.kind == ExprKind::Name && is_in(kOtherLibraries)) {
    source.fail(expr.location, name + " is another library, whose functions cannot be fused",
                "Write PyTorch's, such as torch.exp(x), or math's for numbers.");
  }
  if (is_in(kOtherFunctions)) {
    source.fail(expr.location, name + " is PyTorch's, and cannot be fused",
                fmt::format("Return the tensor that it takes, and call {} outside the fused function.", expr.text));
  }
  std::string remedy = suggestion(expr.text, std::move(variables));
  if (expr.kind != ExprKind::Name) source.fail(expr.location, name + " is not part of the language", remedy);
  if (remedy.empty()) {
    remedy = "Text sees only its own parameters and constants. For your own functions, give fuse a Python function.";
  }
  source.fail(expr.location, name + " is not defined", remedy);
}

void refuse_no_product(const Function& function) {
  function.source->fail(function.location, "the function has no matrix product, and no parameter named 'accum'",
                        "Write a product such as x @ w, or give that name to the parameter that receives A @ B.");
}

std::string function_table() {
  std::string text;
  for (const Family& family : kFamilies) {
    text += fmt::format("\n### {}\n\n| Function | Parameters |\n|---|---|\n", family.title);
    for (const FunctionRow& row : family.rows()) {
      text += '|';
      for (const std::string_view name : names_of(row)) text += fmt::format(" `{}`", name);
      text += " | `";
      for (const char letter : row.parameters) text += letter == '|' ? std::string("\\|") : std::string(1, letter);
      text += "` |\n";
    }
  }
  return text;
}

}  // namespace epifuse::tracer
