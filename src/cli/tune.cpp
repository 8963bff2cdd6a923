// `epifuse tune`.
#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "cli/commands.h"
#include "cli/device_memory.h"
#include "cli/input_error.h"
#include "runtime/tuner.h"
#include "runtime/tuning_record.h"

namespace epifuse::cli {
namespace {

/// One line on a terminal, which is gone afterwards. A log file gets nothing.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { replace_line(""); }

  void show(std::string_view stage, std::size_t done, std::size_t total) const {
    constexpr std::size_t kWidth = 24;
    const std::string filled(total > 0 ? kWidth * done / total : 0, '#');
    replace_line(fmt::format("[{:.<{}}] {} {}/{}", filled, kWidth, stage, done, total).c_str());
  }

 private:
  void replace_line(const char* text) const {
    if (on_terminal_) std::fprintf(stderr, "\r\x1b[K%s", text);
  }

  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
};

TuneReport tune_with_progress(const Compiler& compiler, const Gpu& gpu, TuneSettings settings) {
  const Problem& problem = compiler.problem();
  const std::vector<Number> numbers = evaluate(problem.graph.numbers, problem.inputs);
  const Bindings bindings{problem.inputs, problem.outputs, numbers};
  const Owned stream = create_stream();
  const ProgressBar bar;
  settings.progress = [&](auto... step) { bar.show(step...); };
  return tune(compiler, gpu, bindings, stream.get(), settings);
}

}  // namespace

void tune_command(const Call& call, const TuneSettings& settings) {
  const Backend backend = call.options().backend;
  if (backend == Backend::Cpu || backend == Backend::Cutlass) refuse("only hopper and portable kernels can be tuned");
  const Gpu& gpu = gpu_at(0);
  const DeviceScope scope(gpu);
  const DeviceArguments device = upload(call.load().arguments);
  const Compiler compiler(call.problem(device.arguments), call.options());

  const TuneReport report = tune_with_progress(compiler, gpu, settings);
  fmt::print("{}: {}\n{}", call.program().name(), describe(compiler, gpu.facts), format_table(report));
  fmt::print("recorded {}, which calls with --tune or tune=True now use\n", report.label());
}

}  // namespace epifuse::cli
