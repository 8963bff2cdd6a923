#include <fmt/ranges.h>

#include <array>

#include "emit/cell_printer.h"
#include "emit/kernel_frame.h"
#include "emit/kernel_printers.h"
#include "ir/types.h"

namespace epifuse {
namespace {

/// As in kernels/repack.cuh.
constexpr int kThreads = 256;
constexpr int kRepackSide = 64;

}  // namespace

KernelLaunch print_repacks(const Plan& plan, const OperandPlan& operand, const std::string& name) {
  KernelLaunch launch{
      .name = name, .threads = kThreads, .shared_bytes = kRepackSide * (kRepackSide * bytes_of(operand.dtype) + 12)};
  Parameters parameters;
  Code code;
  for (std::size_t i = 0; i < operand.repacks.size(); ++i) {
    const Repack& repack = operand.repacks[i];
    const std::string prefix = fmt::format("copy{}_", i);
    const std::int64_t rows = element_count(repack.sizes);
    open_job(code, parameters, launch, prefix, ceil_div(rows, kRepackSide) * ceil_div(repack.pitch, kRepackSide));
    const auto field = [&](const std::string& label, std::int64_t value) {
      return parameters.wide(prefix + label, value);
    };
    const std::array shape = {field("rows", rows), field("k", repack.k), field("k_stride", repack.k_stride),
                              field("pitch", repack.pitch)};
    const std::string source = parameters.pointer(prefix + "from", cuda_type(repack.source_type),
                                                  plan.locate(repack.source, repack.source_type, repack.offset));
    const std::string destination =
        parameters.pointer(prefix + "to", cuda_type(operand.dtype), plan.locate(repack.destination, operand.dtype, 0));
    code.line("repack({}, {}, {{{}}}, block, [&](i64 row) {{", source, destination, fmt::join(shape, ", "));
    code.line("i64 offset = 0;");
    for (std::size_t digit = repack.sizes.size(); digit-- > 1;) {
      const std::string size = field(fmt::format("size{}", digit), repack.sizes[digit]);
      code.line("offset += row % {0} * {1};\nrow /= {0};", size,
                field(fmt::format("stride{}", digit), repack.strides[digit]));
    }
    code.line("return offset + row * {};", field("stride0", repack.strides.empty() ? 0 : repack.strides[0]));
    code.line("}});");
    code.close();
  }
  assemble_jobs(launch, *plan.analysis, parameters, "repack.cuh", code);
  return launch;
}

}  // namespace epifuse
