#include "runtime/kernel_cache.h"

#include <fmt/format.h>

#include <atomic>
#include <set>

#include "cpu/parallel.h"
#include "epifuse/error.h"
#include "runtime/digest.h"
#include "runtime/disk_cache.h"
#include "runtime/environment.h"
#include "runtime/once.h"

namespace epifuse {
namespace {

/// Changes with the layout of an entry, which is the log, a NUL, and the code.
constexpr std::string_view kEntryFormat = "1";

using MemoryCache = OncePerKey<std::string, CompiledCode>;

std::atomic<std::int64_t> compiles = 0;

std::string_view name_of(CodeFormat format) { return format == CodeFormat::Cubin ? "cubin" : "ptx"; }

std::string digest_of(const KernelLaunch& kernel, const std::vector<std::string>& options, CodeFormat format) {
  const std::string flags = fmt::format("{}", fmt::join(options, " "));
  return digest({kEntryFormat, kernel.source, flags, name_of(format), nvrtc::identity()});
}

}  // namespace

const CompiledCode& compile_kernel(const KernelLaunch& kernel, std::string_view arch, CodeFormat format) {
  const std::vector<std::string> options = nvrtc::options_for(arch);
  const CacheKey key{"kernel", digest_of(kernel, options, format)};
  return process_wide<MemoryCache>().get(key.digest, [&] {
    const DiskCache disk = DiskCache::from_environment();
    if (const std::optional<std::string> entry = disk.read(key)) {
      const std::size_t end_of_log = entry->find('\0');
      return CompiledCode{.code = entry->substr(end_of_log + 1), .log = entry->substr(0, end_of_log)};
    }
    CompiledCode compiled = nvrtc::compile(kernel.source, arch, format);
    ++compiles;
    disk.write(key, fmt::format("{}, {} {}, NVRTC {}", kernel.name, arch, name_of(format), nvrtc::version(arch)),
               compiled.log + '\0' + compiled.code);
    return compiled;
  });
}

void precompile(std::span<const Executable> executables, std::string_view arch) {
  const std::vector<std::string> options = nvrtc::options_for(arch);
  std::set<std::string> seen;
  std::vector<const KernelLaunch*> missing;
  for (const Executable& executable : executables) {
    for (const KernelLaunch& kernel : executable.launches) {
      const std::string key = digest_of(kernel, options, CodeFormat::Cubin);
      if (seen.insert(key).second && !process_wide<MemoryCache>().has(key)) missing.push_back(&kernel);
    }
  }
  if (missing.size() < 2) return;
  cpu::parallel_for(std::ssize(missing), 1, [&](std::int64_t index, std::int64_t) {
    try {
      compile_kernel(*missing[index], arch);
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): whoever needs this kernel meets the error again.
    }
  });
}

std::int64_t compile_count() { return compiles; }

std::int64_t spilled_bytes(std::string_view log) {
  constexpr std::string_view kWords = " bytes spill stores";
  std::int64_t total = 0;
  for (std::size_t end = log.find(kWords); end != std::string_view::npos; end = log.find(kWords, end + 1)) {
    const std::string_view before = log.substr(0, end);
    total += static_cast<std::int64_t>(parse_count(before.substr(before.find_last_of(' ') + 1)).value_or(0));
  }
  return total;
}

}  // namespace epifuse
