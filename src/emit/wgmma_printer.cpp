#include "emit/wgmma_printer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "emit/code.h"
#include "ir/types.h"

namespace epifuse {
namespace {

/// What differs between the kinds of A. `places` is where the instruction has its `inputs`.
struct Form {
  /// The macro, with its parameters between the sums and `accumulate`.
  std::string_view macro;
  std::string_view opcode;
  int k_bytes;
  std::string_view inputs;
  int input_count;
  std::string_view places;
};

/// In the order of WgmmaA.
constexpr auto kForms = std::to_array<Form>({
    {"EPIFUSE_WGMMA(d, a, b", "mma_async", 32, R"("l"(a), "l"(b))", 2, "%{}, %{}"},
    {"EPIFUSE_WGMMA_FROM_REGISTERS(d, a, b", "mma_async", 32, R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))",
     5, "{{%{}, %{}, %{}, %{}}}, %{}"},
    {"EPIFUSE_WGMMA_SPARSE(d, a, b, metadata, selector", "mma_async.sp", 64,
     R"("l"(a), "l"(b), "r"(metadata), "n"(selector))", 4, "%{}, %{}, %{}, %{}"},
});

}  // namespace

int wgmma_columns(const Plan& plan) {
  const Config& config = plan.config;
  const MainLoop& main_loop = *plan.analysis->main_loop;
  if (main_loop.swaps()) return std::min(config.loaded_rows, config.team_rows());
  return config.columns / (config.columns > main_loop.widest_wgmma ? 2 : 1);
}

std::string_view operand_type(const Analysis& analysis, const OperandPlan& operand) {
  return analysis.is_tf32 ? "tf32" : cuda_type(operand.dtype);
}

std::string wgmma_macro(const Plan& plan, const GemmLayout& layout) {
  const MainLoop& main_loop = *plan.analysis->main_loop;
  const Form& form = kForms.at(static_cast<std::size_t>(main_loop.wgmma_a));
  // Weights are decoded to the type of the product's A.
  const OperandPlan& a = main_loop.wgmma_a == WgmmaA::Sparse ? layout.b : layout.a;
  const OperandPlan& b = main_loop.swaps() ? layout.a : layout.b;
  const int count = wgmma_columns(plan) / 2;
  const bool is_integer = layout.a.dtype == DType::Int8;
  const int bytes = bytes_of(layout.a.dtype);
  const std::string types =
      is_integer ? "s32.s8.s8"
                 : fmt::format("f32.{}.{}", operand_type(*plan.analysis, a), operand_type(*plan.analysis, b));
  std::string modifiers = is_integer ? "" : ", 1, 1";
  if (bytes == 2 && main_loop.wgmma_a != WgmmaA::Registers) modifiers += fmt::format(", {:d}", !a.is_k_major);
  if (bytes == 2) modifiers += fmt::format(", {:d}", !b.is_k_major);
  std::string registers;
  std::string operands;
  for (int i = 0; i < count; ++i) {
    registers += fmt::format("{}%{}", i == 0 ? "" : i % 16 == 0 ? ", \" \\\n      \"" : ", ", i);
    operands += fmt::format("{}\"+{}\"(d[{}])",
                            i == 0       ? ""
                            : i % 8 == 0 ? ", \\\n        "
                                         : ", ",
                            is_integer ? 'r' : 'f', i);
  }
  const std::string places = fmt::format(fmt::runtime(form.places), count, count + 1, count + 2, count + 3, count + 4);
  return fmt::format(
      "#define {}, accumulate) \\\n"
      "  asm volatile( \\\n"
      "      \"{{.reg .pred p; setp.ne.b32 p, %{}, 0; wgmma.{}.sync.aligned.m64n{}k{}.{} {{\" \\\n"
      "      \"{}}}, {}, p{};}}\" \\\n"
      "      : {} \\\n"
      "      : {}, \"r\"(accumulate))\n",
      form.macro, count + form.input_count, form.opcode, 2 * count, form.k_bytes / bytes, types, registers, places,
      modifiers, operands, form.inputs);
}

}  // namespace epifuse
