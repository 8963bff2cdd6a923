// `epifuse emit`.
#include <unistd.h>

#include <cstdio>

#include "api/cutlass.h"
#include "cli/commands.h"
#include "cli/input_error.h"
#include "cli/output_file.h"
#include "export/c_symbol.h"

namespace epifuse::cli {
namespace {

evt::Kernel cutlass_kernel(const Call& call, const Problem& problem, const std::string& arch,
                           std::string_view choices) {
  try {
    return make_cutlass_kernel(problem, call.options(), arch, choices);
  } catch (const ProgramError&) {
    throw;
  } catch (const Error& error) {
    throw InputError(error.what());
  }
}

std::string cutlass_source(const Call& call, const EmitSettings& settings, const std::string& arch) {
  const std::string symbol = settings.symbol.empty() ? std::string(evt::kDefaultSymbol) : settings.symbol;
  aot::check_symbol(symbol, aot::SourceKind::Cutlass);
  const Problem problem = call.problem(call.layouts());
  const evt::Kernel kernel = cutlass_kernel(call, problem, arch, settings.choices);
  return (settings.visitors_only ? kernel.visitors(symbol) : kernel.source(symbol)) +
         kernel.example(evaluate(problem.graph.numbers, problem.inputs), symbol);
}

std::string code_of(const Call& call, const EmitSettings& settings, const std::string& arch) {
  if (settings.target == Target::Cutlass) return cutlass_source(call, settings, arch);
  if (!settings.choices.empty() || !settings.symbol.empty() || settings.visitors_only ||
      call.options().backend == Backend::Cutlass) {
    refuse("the CUTLASS options and --backend cutlass go with --target cutlass");
  }
  return call.program().emit(call.layouts(), settings.target, arch);
}

}  // namespace

void emit_command(const Call& call, const EmitSettings& settings, const std::string& arch, const std::string& output) {
  const bool to_standard_output = output.empty() || output == "-";
  if (to_standard_output && settings.target == Target::Cubin && isatty(STDOUT_FILENO) != 0) {
    refuse("a cubin is not text: name a file with -o, or redirect the output");
  }
  if (to_standard_output) {
    const std::string code = code_of(call, settings, arch);
    std::fwrite(code.data(), 1, code.size(), stdout);
    return;
  }
  const OutputFiles files({output}, call.input_paths());
  const std::string code = code_of(call, settings, arch);
  files.write([&](std::size_t, OutputFile& file) { file.write(code); });
}

}  // namespace epifuse::cli
