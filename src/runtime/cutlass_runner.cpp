#include "runtime/cutlass_runner.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <numeric>

#include "ir/convert.h"
#include "ir/types.h"
#include "runtime/digest.h"
#include "runtime/nvcc.h"
#include "runtime/once.h"
#include "runtime/shared_library.h"

namespace epifuse {
namespace {

/// From memory, so that what runs is what the cache has checked. The descriptor stays open: the loader knows a library
/// by its path, and would take the next one with that number for this one.
SharedLibrary open_bytes(const std::string& bytes) {
  const std::string path = fmt::format("/proc/self/fd/{}", memfd_create("epifuse-cutlass", MFD_CLOEXEC));
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush)) {
    throw DeviceError("could not hold the CUTLASS kernel's library in memory");
  }
  SharedLibrary library(path);
  if (!library.is_open()) throw DeviceError("could not load the CUTLASS kernel's library: " + library.error());
  return library;
}

void* base_of(const Buffer& buffer, const Bindings& call) {
  if (buffer.kind == Buffer::Kind::Input) return std::get<Tensor>(call.inputs[buffer.index]).data;
  return call.outputs[buffer.index].data;
}

/// CUTLASS pads the grid to whole supertiles and runs the padding too, so a supertile must divide it.
std::int64_t widest_swizzle(const evt::Kernel& kernel) {
  const evt::Config& config = kernel.config();
  const evt::PerAxis& sizes = kernel.epilogue().sizes;
  const std::int64_t rows = ceil_div(sizes[evt::kM], std::int64_t{config.tile_m} * config.cluster_m);
  const std::int64_t columns = ceil_div(sizes[evt::kN], std::int64_t{config.tile_n} * config.cluster_n);
  return std::gcd(std::gcd(rows, columns), 8);
}

}  // namespace

CutlassRunner::CutlassRunner(evt::Kernel kernel, const Gpu& gpu, int max_sms)
    : kernel_(std::move(kernel)), gpu_(gpu), max_sms_(max_sms), entries_(load(kernel_, gpu)) {}

void CutlassRunner::run(Bindings call, Allocator& allocator, cu::Stream stream) const {
  const DeviceScope scope(gpu_);
  const RelaxedCaptureScope relaxed;  // the library's first call starts its CUDA runtime
  const std::vector<std::int64_t> arguments = pack(call, stream);
  std::size_t bytes = 0;
  check(entries_.workspace_bytes(arguments.data(), &bytes));
  check(entries_.launch(arguments.data(), bytes > 0 ? allocator.workspace(bytes) : nullptr, bytes, stream));
}

const CutlassRunner::Entries& CutlassRunner::load(const evt::Kernel& kernel, const Gpu& gpu) {
  if (gpu.facts.capability != 90) {
    throw DeviceError(fmt::format("the cutlass back end is for Hopper (sm_90a), not {} ({}): use \"auto\"",
                                  gpu.facts.name, gpu.facts.arch()));
  }
  const std::string source = kernel.source();
  return process_wide<OncePerKey<std::string, Entries>>().get(digest({source}), [&] {
    const SharedLibrary library = open_bytes(build_cutlass_library(source));
    const std::string symbol(evt::kDefaultSymbol);
    Entries entries;
    if (!library.find(symbol.c_str(), entries.launch) || !library.find((symbol + "_error").c_str(), entries.error) ||
        !library.find((symbol + "_workspace_bytes").c_str(), entries.workspace_bytes)) {
      throw DeviceError("the CUTLASS kernel's library lacks its entries");
    }
    return entries;
  });
}

/// The struct that the source declares, a field to a word.
std::vector<std::int64_t> CutlassRunner::pack(const Bindings& call, cu::Stream stream) const {
  const evt::Epilogue& epilogue = kernel_.epilogue();
  std::vector<std::int64_t> words = {epilogue.sizes[evt::kM], epilogue.sizes[evt::kN], epilogue.k,
                                     epilogue.sizes[evt::kBatch]};
  const auto add_tensor = [&](const evt::Access& access) {
    words.push_back(std::bit_cast<std::int64_t>(base_of(access.buffer, call)) + access.offset * bytes_of(access.dtype));
    words.insert(words.end(), access.strides.begin(), access.strides.end());
  };
  add_tensor(epilogue.a);
  add_tensor(epilogue.b);
  for (const evt::Access& access : epilogue.accesses) add_tensor(access);
  for (const evt::NumberField& field : epilogue.numbers) {
    if (!field.is_computed) store_number(&words.emplace_back(), field.dtype, call.numbers[field.index]);
  }
  const int sms = green_context_sms(stream).value_or(max_sms_);
  words.insert(words.end(), {widest_swizzle(kernel_), max_sms_ > 0 ? std::min(max_sms_, sms) : sms});
  return words;
}

void CutlassRunner::check(int status) const {
  if (status == 0) return;
  throw DeviceError(fmt::format(
      "the CUTLASS kernel could not run: {}. Check that the driver is as new as nvcc, or use the default back end.",
      entries_.error(status)));
}

}  // namespace epifuse
