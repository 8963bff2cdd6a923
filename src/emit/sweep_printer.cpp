#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "emit/cell_printer.h"
#include "emit/kernel_frame.h"
#include "emit/kernel_printers.h"
#include "ir/types.h"

namespace epifuse {
namespace {

/// As in kernels/sweep.cuh.
constexpr int kThreads = 256;
/// On an SM. That leaves a thread the registers for a round of reads.
constexpr int kReducingBlocks = 4;

bool reduces(const Sweep& sweep) { return std::ranges::count(sweep.body.cells, CellKind::Loop, &Cell::kind) > 0; }

}  // namespace

KernelLaunch print_sweeps(const Plan& plan, const std::vector<Sweep>& sweeps, const std::string& name) {
  KernelLaunch launch{.name = name, .threads = kThreads, .shared_bytes = kThreads * 8};
  Parameters parameters;
  Code code;
  for (std::size_t i = 0; i < sweeps.size(); ++i) {
    const Sweep& sweep = sweeps[i];
    const Store& store = sweep.body.stores[0];
    const std::string prefix = fmt::format("sweep{}_", i);
    const int helpers = sweep_helpers(plan, sweep);
    open_job(code, parameters, launch, prefix, ceil_div(sweep.elements, kThreads / helpers));
    const std::string elements = parameters.wide(prefix + "elements", sweep.elements);
    code.line("const SweepThread thread(block, {}, {});", elements, parameters.count(prefix + "helpers", helpers));

    CellPrinter cells(plan, sweep.body, parameters, prefix);
    std::vector<CellId> roots = CellPrinter::variables(store.address);
    for (const Store& own : sweep.body.stores) roots.push_back(own.value);
    const std::vector<std::string> values = cells.print(code, roots);
    std::vector<std::string> run;
    for (const std::string& value : std::span(values).last(sweep.body.stores.size()))
      run.push_back(fmt::format("convert<{}>({})", cuda_type(store.dtype), value));
    // Several stores are neighbours, and aligned.
    code.line("if (thread.stores) *reinterpret_cast<Packed<{}, {}>*>({}) = {{{{{}}}}};", cuda_type(store.dtype),
              run.size(), cells.address(cells.store_label(0), store.buffer, store.dtype, store.address, Steps::Wide),
              fmt::join(run, ", "));
    code.close();
  }
  assemble_jobs(launch, *plan.analysis, parameters, "sweep.cuh", code,
                std::ranges::any_of(sweeps, reduces) ? kReducingBlocks : 0);
  return launch;
}

}  // namespace epifuse
