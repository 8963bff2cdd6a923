#include "emit/kernel_frame.h"

#include <algorithm>

#include "emit/device_headers.h"
#include "ir/types.h"

namespace epifuse {

void assemble(KernelLaunch& launch, const std::string& preamble, const Code& declarations,
              const std::string& attributes, const Code& body) {
  Code code;
  code.line("\n// The program's own code.\nnamespace epifuse::device::{}_code {{\n", launch.name);
  code.add(declarations);
  code.line("\nEPIFUSE_DEVICE void run(const Params& p) {{");
  code.add(body);
  code.line("}}\n\n}}  // namespace epifuse::device::{}_code\n", launch.name);
  code.line("extern \"C\" __global__ void {0} {1}(const __grid_constant__ epifuse::device::{1}_code::Params p) {{",
            attributes, launch.name);
  code.line("epifuse::device::{}_code::run(p);", launch.name);
  code.close();
  launch.source = inline_device_headers(preamble) + code.indented();
}

Code begin_body(const Problem& problem, Parameters& parameters) {
  Code body;
  if (const std::optional<int> flag = only_if_input(problem)) {
    body.line("wait_for_previous_kernel(false);");
    body.line("if (!*{}) return;", parameters.pointer("only_if", "bool", {{Buffer::Kind::Input, *flag}}));
  }
  return body;
}

void open_job(Code& code, Parameters& parameters, KernelLaunch& launch, const std::string& prefix,
              std::int64_t blocks) {
  const std::string first = parameters.count(prefix + "first_block", launch.blocks);
  code.line("if (const u32 block = job_block - {}; block < {}) {{", first, parameters.count(prefix + "blocks", blocks));
  launch.blocks += static_cast<int>(blocks);
}

void assemble_jobs(KernelLaunch& launch, const Analysis& analysis, Parameters& parameters, std::string_view header,
                   const Code& jobs, int blocks_per_sm) {
  Code body = begin_body(*analysis.problem, parameters);
  body.line("wait_for_previous_kernel({});", !analysis.leaves_sms_free());
  if (analysis.leaves_sms_free()) {
    body.line("for (u32 job_block = blockIdx.x; job_block < {}; job_block += gridDim.x) {{",
              parameters.count("job_blocks", launch.blocks));
    body.add(jobs);
    body.close();
    launch.blocks = std::min(launch.blocks, analysis.sms);
  } else {
    body.line("const u32 job_block = blockIdx.x;");
    body.add(jobs);
  }
  Code declarations;
  parameters.finish(declarations, launch);
  assemble(launch, fmt::format("#include \"{}\"\n", header), declarations,
           fmt::format("__launch_bounds__({}{})", launch.threads,
                       blocks_per_sm > 0 ? fmt::format(", {}", blocks_per_sm) : ""),
           body);
}

}  // namespace epifuse
