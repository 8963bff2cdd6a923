#include <fmt/ranges.h>

#include <array>

#include "emit/box_printer.h"
#include "emit/cell_printer.h"
#include "emit/device_headers.h"
#include "emit/kernel_printers.h"
#include "ir/types.h"

namespace epifuse {
namespace {

/// As in kernels/sweep.cuh and kernels/repack.cuh.
constexpr int kThreads = 256;
constexpr int kRepackSide = 64;

/// Opens the part of a kernel that the next `blocks` of its blocks run, in which `block` counts from 0.
void open_job(Code& code, Parameters& parameters, KernelLaunch& launch, const std::string& prefix,
              std::int64_t blocks) {
  const std::string first = parameters.count(prefix + "first_block", launch.blocks);
  code.line("if (const u32 block = blockIdx.x - {}; block < {}) {{", first,
            parameters.count(prefix + "blocks", blocks));
  launch.blocks += static_cast<int>(blocks);
}

void finish(KernelLaunch& launch, const Parameters& parameters, std::string_view header, const Code& jobs) {
  Code declarations;
  parameters.finish(declarations, launch);
  Code body;
  body.line("wait_for_previous_kernel();");
  body.add(jobs);
  assemble(launch, fmt::format("#include \"{}\"\n", header), declarations,
           fmt::format("__launch_bounds__({})", kThreads), body);
}

}  // namespace

void assemble(KernelLaunch& launch, const std::string& preamble, const Code& declarations,
              const std::string& attributes, const Code& body) {
  Code code;
  code.line("\n// The program's own part.\nnamespace epifuse::device::{}_parts {{\n", launch.name);
  code.add(declarations);
  code.line("\nEPIFUSE_DEVICE void run(const Params& p) {{");
  code.add(body);
  code.line("}}\n\n}}  // namespace epifuse::device::{}_parts\n", launch.name);
  code.line("extern \"C\" __global__ void {0} {1}(const __grid_constant__ epifuse::device::{1}_parts::Params p) {{",
            attributes, launch.name);
  code.line("epifuse::device::{}_parts::run(p);", launch.name);
  code.close();
  launch.source = inline_device_headers(preamble) + code.indented();
}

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
    roots.push_back(store.value);
    const std::string value = cells.print(code, roots).back();
    code.line("if (thread.stores) *({}) = convert<{}>({});",
              cells.address(store_label(sweep.body, 0), store.buffer, store.dtype, store.address, Steps::Wide),
              cuda_type(store.dtype), value);
    code.close();
  }
  finish(launch, parameters, "sweep.cuh", code);
  return launch;
}

KernelLaunch print_repacks(const Plan& plan, const OperandPlan& operand, const std::string& name) {
  const Product& product = plan.survey->problem->product;
  const std::int64_t pitch = repacked_pitch(product, operand.dtype);
  KernelLaunch launch{
      .name = name, .threads = kThreads, .shared_bytes = kRepackSide * (kRepackSide * bytes_of(operand.dtype) + 12)};
  Parameters parameters;
  Code code;
  for (std::size_t i = 0; i < operand.repacks.size(); ++i) {
    const Repack& repack = operand.repacks[i];
    const std::string prefix = fmt::format("copy{}_", i);
    const std::int64_t lines = element_count(repack.sizes);
    const DType from = repack.source.buffer.kind == Buffer::Kind::A ? product.a.dtype : product.b.dtype;
    open_job(code, parameters, launch, prefix, ceil_div(lines, kRepackSide) * ceil_div(pitch, kRepackSide));
    const auto field = [&](const std::string& label, std::int64_t value) {
      return parameters.wide(prefix + label, value);
    };
    const std::array shape = {field("lines", lines), field("k", product.k()), field("padded_k", pitch),
                              field("k_stride", repack.k_stride)};
    const std::string source = parameters.pointer(prefix + "from", cuda_type(from), repack.source);
    const std::string destination =
        parameters.pointer(prefix + "to", cuda_type(operand.dtype), plan.locate(repack.destination, operand.dtype, 0));
    code.line("repack({}, {}, {{{}}}, block, [&](i64 line) {{", source, destination, fmt::join(shape, ", "));
    code.line("i64 offset = 0;");
    for (std::size_t digit = repack.sizes.size(); digit-- > 1;) {
      const std::string size = field(fmt::format("size{}", digit), repack.sizes[digit]);
      code.line("offset += line % {0} * {1};\nline /= {0};", size,
                field(fmt::format("stride{}", digit), repack.strides[digit]));
    }
    code.line("return offset + line * {};", field("stride0", repack.strides.empty() ? 0 : repack.strides[0]));
    code.line("}});");
    code.close();
  }
  finish(launch, parameters, "repack.cuh", code);
  return launch;
}

}  // namespace epifuse
