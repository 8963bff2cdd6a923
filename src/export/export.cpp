#include "export/export.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "emit/host_numbers.h"
#include "export/c_interface.h"
#include "export/c_support.h"
#include "export/c_symbol.h"
#include "export/launch_sketch.h"
#include "export/survey.h"
#include "runtime/kernel_cache.h"

namespace epifuse::aot {
namespace {

constexpr std::string_view kPreamble = R"c(/* Written by epifuse. {name}.h says how to use it. */
#include "{name}.h"

#include <string.h>

#define EFX_SLOTS {slots}
#define EFX_CAPABILITY {capability}
#define EFX_MOST_SHARED_BYTES {shared_bytes}
#define EFX_ERROR_NULL {NAME}_ERROR_NULL
#define EFX_ERROR_ALIGNMENT {NAME}_ERROR_ALIGNMENT
#define EFX_ERROR_OVERLAP {NAME}_ERROR_OVERLAP
#define EFX_ERROR_GPU {NAME}_ERROR_GPU
#define EFX_ERROR_NUMBER {NAME}_ERROR_NUMBER
)c";

constexpr std::string_view kEntries = R"c(
static int (*const efx_variants[])(const efx_call*) = {{{variants}}};

/* Starts `call`, and finds the variant and the buffers for `m`. */
static int efx_plan(int64_t m, efx_call* call, int* variant, efx_buffer* buffers) {{
  memset(call, 0, sizeof *call);
  if (m < {NAME}_M_LOW || m > {NAME}_M_HIGH || (m - {NAME}_M_LOW) % {NAME}_M_STEP != 0) return {NAME}_ERROR_M;
  call->row = (m - {NAME}_M_LOW) / {NAME}_M_STEP;
  *variant = (int){variant};
  if (*variant < 0) return {NAME}_ERROR_M;
{buffers}  return 0;
}}

int {name}_workspace_bytes(int64_t m, size_t* bytes) {{
  efx_call call;
  efx_buffer buffers[EFX_SLOTS];
  int variant;
  if (bytes == NULL) return {NAME}_ERROR_NULL;
  EFX_TRY(efx_plan(m, &call, &variant, buffers));
  *bytes = (size_t)buffers[EFX_SLOTS - 1].bytes;
  return 0;
}}

{signature} {{
  efx_call call;
  efx_buffer buffers[EFX_SLOTS];
  int variant;
  EFX_TRY(efx_plan(m, &call, &variant, buffers));
{arguments}  call.pointers[EFX_SLOTS - 1] = workspace;
  call.stream = stream;
  if (workspace_bytes < (size_t)buffers[EFX_SLOTS - 1].bytes) return {NAME}_ERROR_WORKSPACE;
  EFX_TRY(efx_check(&call, buffers, {first_output}));
  EFX_TRY(cuCtxGetDevice(&call.device));
  return efx_variants[variant](&call);
}}
)c";

std::string print_kernels(const Survey& survey, const std::string& arch) {
  Executable all;
  for (const auto& [symbol, kernel] : survey.kernels) all.launches.push_back(kernel);
  precompile({&all, 1}, arch);

  std::string text;
  for (const auto& [symbol, kernel] : survey.kernels) {
    const std::string& cubin = compile_kernel(kernel, arch).code;
    text += fmt::format("\nstatic const unsigned char {}_cubin[] EFX_ALIGNED = {{", symbol);
    for (std::size_t i = 0; i < cubin.size(); ++i) {
      fmt::format_to(std::back_inserter(text), "{}{},", i % 32 == 0 ? "\n" : "", static_cast<unsigned char>(cubin[i]));
    }
    text += fmt::format("\n}};\nstatic efx_kernel {0} = {{{0}_cubin, \"{1}\", {2}, {3}, {4}, NULL, {{0}}}};\n", symbol,
                        kernel.name, kernel.threads, kernel.shared_bytes, kernel.cluster);
  }
  return text;
}

std::string print_variants(const Survey& survey, RunTables& tables) {
  std::vector<SketchFamily> families(survey.variants.size());
  for (const PlannedRows& planned : survey.rows) families[planned.variant].add(planned.row, planned.integers);
  std::string text;
  for (std::size_t id = 0; id < families.size(); ++id) {
    text += fmt::format("\n/* {} */\nstatic int efx_variant_{}(const efx_call* call) {{\n{}}}\n",
                        survey.variants[id].label, id, families[id].print(survey.variants[id].text, tables));
  }
  return text;
}

/// -1 for an M that is refused.
std::string print_variant_choice(const Survey& survey, RunTables& tables) {
  Runs choice;
  auto planned = survey.rows.begin();
  for (std::int64_t row = 0; row < survey.range.count(); ++row) {
    const bool served = planned != survey.rows.end() && planned->row == row;
    choice.add(row, served ? static_cast<std::int64_t>((planned++)->variant) : -1);
  }
  return tables.expression(choice);
}

std::string print_buffers(const Survey& survey, RunTables& tables) {
  std::string text;
  for (std::size_t slot = 0; slot < survey.rows[0].bytes.size(); ++slot) {
    SketchFamily family;
    for (const PlannedRows& planned : survey.rows) family.add(planned.row, {planned.bytes[slot], planned.may_be[slot]});
    text +=
        family.print(fmt::format("  buffers[{0}].bytes = $;\n  buffers[{0}].may_be = (uint64_t)$;\n", slot), tables);
  }
  return text;
}

std::string print_entries(const Survey& survey, const CInterface& interface, RunTables& tables) {
  std::string variants;
  for (std::size_t id = 0; id < survey.variants.size(); ++id) variants += fmt::format("\n  efx_variant_{},", id);
  std::string arguments;
  for (const CParameter& parameter : interface.parameters()) {
    arguments +=
        fmt::format("  call.{} = {}{};\n", parameter.field, parameter.name, parameter.type == "int" ? " != 0" : "");
  }
  const std::string choice = print_variant_choice(survey, tables);
  const std::string buffers = print_buffers(survey, tables);
  using fmt::arg;
  return fmt::format(kEntries, arg("name", interface.name()), arg("NAME", interface.prefix()),
                     arg("variants", variants + "\n"), arg("variant", choice), arg("buffers", buffers),
                     arg("signature", interface.signature()), arg("arguments", arguments),
                     arg("first_output", slot_of({Buffer::Kind::Output, 0}, *survey.example)));
}

}  // namespace

ExportedFiles export_program(const Function& function, const ExportRequest& request) {
  check_symbol(request.name, SourceKind::Export);
  if (request.options.backend == Backend::Cpu || request.options.backend == Backend::Cutlass) {
    throw OperandError("an export holds epifuse's own GPU kernels: choose the back end auto, hopper or portable");
  }
  const Survey plans = survey(function, request);
  const CInterface interface(function, request, plans);

  RunTables tables;
  const std::string variants = print_variants(plans, tables);
  const std::string entries = print_entries(plans, interface, tables);
  int shared_bytes = 0;
  for (const auto& [symbol, kernel] : plans.kernels) shared_bytes = std::max(shared_bytes, kernel.shared_bytes);
  std::string source =
      fmt::format(kPreamble, fmt::arg("name", request.name), fmt::arg("NAME", interface.prefix()),
                  fmt::arg("slots", plans.rows[0].bytes.size()), fmt::arg("capability", request.gpu.capability),
                  fmt::arg("shared_bytes", shared_bytes));
  source += fmt::format("{}{}\n{}{}{}", c_support(), print_kernels(plans, request.gpu.arch()), tables.definitions(),
                        variants, entries);
  return {.header = interface.header(HostNumberPrinter::needs_libm(variants)),
          .source = std::move(source),
          .row_counts = std::ssize(plans.rows),
          .refused_row_counts = plans.range.count() - std::ssize(plans.rows),
          .kernels = std::ssize(plans.kernels)};
}

}  // namespace epifuse::aot
