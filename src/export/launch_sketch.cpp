#include "export/launch_sketch.h"

#include <fmt/core.h>

#include <algorithm>

#include "export/number_sketch.h"
#include "runtime/digest.h"
#include "runtime/tensor_map.h"

namespace epifuse::aot {
namespace {

constexpr std::size_t kSymbolDigits = 16;

class LaunchPrinter {
 public:
  LaunchPrinter(const Problem& problem, Sketch& sketch) : problem_(problem), numbers_(problem), sketch_(sketch) {}

  void compute_numbers(const KernelLaunch& launch) {
    for (const KernelParameter& parameter : launch.parameters) {
      if (const auto* spec = std::get_if<NumberSpec>(&parameter.value)) numbers_.compute(*spec, sketch_);
    }
  }

  void print(const KernelLaunch& launch, const std::string& symbol) {
    sketch_.add("\n  memset(p, 0, sizeof p);\n");
    for (const KernelParameter& parameter : launch.parameters) {
      std::visit([&](const auto& value) { put(parameter.offset, value); }, parameter.value);
    }
    sketch_.add(fmt::format("  EFX_TRY(efx_launch(&{}, call, $, p));\n", symbol), {launch.blocks});
  }

 private:
  [[nodiscard]] std::string pointer(const Address& address) const {
    return fmt::format("efx_address(call, {}, $)", slot_of(address.buffer, problem_));
  }

  template <std::integral T>
  void put(int offset, T value) {
    sketch_.add(fmt::format("  EFX_PUT({}, int{}_t, $);\n", offset, 8 * sizeof(T)), {value});
  }

  void put(int offset, const Address& address) {
    sketch_.add(fmt::format("  EFX_PUT({}, void*, {});\n", offset, pointer(address)), {address.byte_offset});
  }

  void put(int offset, const NumberSpec& spec) { numbers_.put(offset, spec, sketch_); }

  void put(int offset, const TensorMapSpec& map) {
    const TensorMapModes modes = modes_of(map);
    sketch_.add(fmt::format("  EFX_TRY(efx_map(p + {}, {}, $, $, $, $, $, $, $, {}, {}, {}));\n", offset,
                            pointer(map.base), modes.type, modes.swizzle, modes.l2_promotion),
                {map.base.byte_offset, map.sizes[0], map.sizes[1], map.sizes[2], map.byte_strides[0],
                 map.byte_strides[1], map.box[0], map.box[1]});
  }

  const Problem& problem_;
  NumberPrinter numbers_;
  Sketch& sketch_;
};

}  // namespace

std::string kernel_symbol(const KernelLaunch& launch) {
  const std::string shape = fmt::format("{} {} {}", launch.threads, launch.shared_bytes, launch.cluster);
  return "efx_kernel_" + digest({launch.source, launch.name, shape}).substr(0, kSymbolDigits);
}

int slot_of(const Buffer& buffer, const Problem& problem) {
  const int first_output = static_cast<int>(problem.inputs.size());
  switch (buffer.kind) {
    case Buffer::Kind::Input:
      return buffer.index;
    case Buffer::Kind::Output:
      return first_output + buffer.index;
    case Buffer::Kind::Workspace:
      break;
  }
  return first_output + static_cast<int>(problem.outputs.size());
}

Sketch sketch_launches(const Problem& problem, const Executable& executable) {
  Sketch sketch;
  std::vector<std::pair<const KernelLaunch*, std::string>> launches;
  int parameter_bytes = 1;
  for (const KernelLaunch& launch : executable.launches) {
    if (launch.blocks > 0) launches.emplace_back(&launch, kernel_symbol(launch));
    parameter_bytes = std::max(parameter_bytes, launch.parameter_bytes);
  }
  if (launches.empty()) return {"  (void)call;\n  return 0;\n"};

  sketch.add(fmt::format("  unsigned char p[{}] EFX_ALIGNED;\n", parameter_bytes));
  LaunchPrinter printer(problem, sketch);
  // All that can fail comes before any kernel runs, so that a failure writes nothing.
  for (const auto& [launch, symbol] : launches) printer.compute_numbers(*launch);
  for (const auto& [launch, symbol] : launches) sketch.add(fmt::format("  EFX_TRY(efx_load(&{}, call));\n", symbol));
  for (const auto& [launch, symbol] : launches) printer.print(*launch, symbol);
  sketch.add("  return 0;\n");
  return sketch;
}

}  // namespace epifuse::aot
