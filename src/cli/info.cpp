// `epifuse info` and `epifuse cache`.
#include <fmt/format.h>

#include <array>
#include <chrono>
#include <functional>

#include "cli/commands.h"
#include "runtime/device.h"
#include "runtime/disk_cache.h"
#include "runtime/nvcc.h"
#include "runtime/nvrtc.h"

namespace epifuse::cli {
namespace {

/// What is missing is a fact to report too, and no failure.
void print_fact(std::string_view name, const std::function<std::string()>& find) {
  std::string fact;
  try {
    fact = find();
  } catch (const DeviceError& error) {
    fact = fmt::format("not available: {}", error.what());
  }
  fmt::print("{:9}{}\n", name, fact);
}

std::string describe_gpu(int index) {
  const GpuFacts& facts = gpu_at(index).facts;
  return fmt::format("{}, {}, {} SMs, {} of shared memory a block, {} of L2", facts.name, facts.arch(), facts.sms,
                     format_bytes(facts.shared_bytes), format_bytes(facts.l2_bytes));
}

std::string describe_cache(const DiskCache& cache, const std::vector<CacheEntry>& entries) {
  if (cache.folder().empty()) return "none: set EPIFUSE_CACHE_DIR";
  std::uint64_t bytes = 0;
  for (const CacheEntry& entry : entries) bytes += entry.bytes;
  return fmt::format("{}: {} {}, {} of at most {}", cache.folder().string(), entries.size(),
                     entries.size() == 1 ? "entry" : "entries", format_bytes(bytes), format_bytes(cache.most_bytes()));
}

std::string age_of(std::filesystem::file_time_type time) {
  const auto minutes = std::chrono::floor<std::chrono::minutes>(decltype(time)::clock::now() - time).count();
  if (minutes < 120) return fmt::format("{} min", std::max<std::int64_t>(minutes, 0));
  return minutes / 60 < 48 ? fmt::format("{} hours", minutes / 60) : fmt::format("{} days", minutes / 60 / 24);
}

}  // namespace

void info_command() {
  int gpus = 0;
  print_fact("epifuse", [] { return EPIFUSE_VERSION; });
  print_fact("driver", [&] {
    gpus = gpu_count();
    return fmt::format("CUDA {}.{}", cu::driver().version / 1000, cu::driver().version % 1000 / 10);
  });
  for (int index = 0; index < gpus; ++index) {
    print_fact(fmt::format("GPU {}", index), [&] { return describe_gpu(index); });
  }
  if (gpus == 0) print_fact("GPU", [] { return "none, so programs run on the CPU"; });
  print_fact("NVRTC", [] { return fmt::format("{}, {}", nvrtc::version(), nvrtc::library_path().string()); });
  print_fact("nvcc", [] { return find_nvcc().string(); });
  print_fact("CUTLASS", [] { return find_cutlass_headers().string(); });
  const DiskCache cache = DiskCache::from_environment();
  print_fact("cache", [&] { return describe_cache(cache, cache.list()); });
}

void list_cache_command() {
  const DiskCache cache = DiskCache::from_environment();
  const std::vector<CacheEntry> entries = cache.list();
  fmt::print("{}\n", describe_cache(cache, entries));
  for (const CacheEntry& entry : entries) {
    fmt::print("  {:8}{:>11}  used {:>8} ago  {}\n", entry.kind, format_bytes(entry.bytes), age_of(entry.last_used),
               entry.description.empty() ? "(damaged, or of another version)" : entry.description);
  }
}

void clear_cache_command() {
  const DiskCache cache = DiskCache::from_environment();
  const std::size_t count = cache.clear();
  fmt::print("removed {} {} from {}\n", count, count == 1 ? "entry" : "entries", cache.folder().string());
}

std::string format_bytes(std::uint64_t bytes) {
  constexpr std::array<std::string_view, 4> kUnits = {"B", "KiB", "MiB", "GiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.{}f} {}", amount, unit == 0 ? 0 : 1, kUnits[unit]);
}

}  // namespace epifuse::cli
