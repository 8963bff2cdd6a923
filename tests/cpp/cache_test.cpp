#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <functional>
#include <iterator>
#include <thread>

#include "epifuse/error.h"
#include "runtime/digest.h"
#include "runtime/disk_cache.h"
#include "runtime/kernel_cache.h"

namespace epifuse {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::uint64_t kRoomy = 1 << 24;

CacheKey key(std::string_view name) { return {"kernel", digest({name})}; }

std::string contents_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

/// The child's exit status is whether `body` failed.
pid_t start_process(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    _exit(body() ? 0 : 1);
  } catch (...) {
    _exit(2);
  }
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

bool passes_in_a_process(const std::function<bool()>& body) { return status_of(start_process(body)) == 0; }

void limit_files_to(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  const rlimit none{0, 0};
  setrlimit(RLIMIT_FSIZE, &limit);
  setrlimit(RLIMIT_CORE, &none);
}

class Cache : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "epifuse_cache_XXXXXX";
    root_ = mkdtemp(name.data());
    folder_ = root_ / "deep" / "cache";
    setenv("EPIFUSE_CACHE_DIR", folder_.c_str(), 1);
  }
  void TearDown() override { fs::remove_all(root_); }

  [[nodiscard]] DiskCache cache(std::uint64_t most_bytes = kRoomy) const { return {folder_, most_bytes}; }
  [[nodiscard]] fs::path only_entry() const { return cache().list().at(0).path; }

  fs::path root_;
  fs::path folder_;
};

TEST_F(Cache, GivesBackWhatWasWrittenAndListsIt) {
  const std::string bytes("one\ntwo\0three", 13);
  EXPECT_EQ(cache().read(key("a")), std::nullopt);
  cache().write(key("a"), "first line\nsecond", bytes);
  EXPECT_EQ(cache().read(key("a")), bytes);
  EXPECT_EQ(cache().read({"tuning", key("a").digest}), std::nullopt);
  ASSERT_EQ(cache().list().size(), 1);
  EXPECT_EQ(cache().list()[0].kind, "kernel");
  EXPECT_EQ(cache().list()[0].description, "first line");
}

TEST_F(Cache, PartsOfAKeyDoNotRunTogether) { EXPECT_NE(digest({"ab", "c"}), digest({"a", "bc"})); }

TEST_F(Cache, RefusesEveryTruncationAndEveryAlteredByte) {
  cache().write(key("a"), "what", "contents");
  const fs::path path = only_entry();
  const std::string whole = contents_of(path);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string altered = whole;
    altered[at] ^= 1;
    for (const std::string& damaged : {whole.substr(0, at), altered}) {
      std::ofstream(path, std::ios::binary) << damaged;
      EXPECT_EQ(cache().read(key("a")), std::nullopt) << at;
    }
  }
  cache().write(key("a"), "what", "mended");
  EXPECT_EQ(cache().read(key("a")), "mended");
}

TEST_F(Cache, RefusesAnEntryUnderAnothersName) {
  cache().write(key("a"), "", "of a");
  fs::rename(only_entry(), only_entry().parent_path() / (key("b").digest + ".kernel"));
  EXPECT_EQ(cache().read(key("b")), std::nullopt);
}

TEST_F(Cache, IsPrivateWhateverTheUmask) {
  const mode_t old = umask(0);
  cache().write(key("a"), "", "a");
  umask(old);
  const fs::perms others = fs::perms::group_all | fs::perms::others_all;
  for (const fs::path& path : {folder_, folder_ / "entries", only_entry()}) {
    EXPECT_EQ(fs::status(path).permissions() & others, fs::perms::none) << path;
  }
  fs::permissions(only_entry(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(cache().read(key("a")), std::nullopt);
}

TEST_F(Cache, DropsWhatWasUsedLongestAgo) {
  const DiskCache small = cache(3500);
  auto time = fs::file_time_type::clock::now() - std::chrono::minutes(10);
  for (const char* name : {"a", "b", "c"}) {
    small.write(key(name), "", std::string(1000, 'x'));
    fs::last_write_time(small.list()[0].path, time += std::chrono::minutes(1));
  }
  EXPECT_TRUE(small.read(key("a")));
  small.write(key("d"), "", std::string(1000, 'x'));
  small.write(key("too large"), "", std::string(4000, 'x'));
  EXPECT_EQ(small.list().size(), 3);
  EXPECT_FALSE(small.read(key("b")));
  EXPECT_TRUE(small.read(key("a")) && small.read(key("c")) && small.read(key("d")));
}

TEST_F(Cache, ClearsOnlyItsOwnFiles) {
  cache().write(key("a"), "", "a");
  std::ofstream(folder_ / "notes.txt") << "mine";
  std::ofstream(folder_ / "entries" / "notes.txt") << "mine";
  EXPECT_EQ(cache().clear(), 1);
  EXPECT_TRUE(cache().list().empty());
  EXPECT_TRUE(fs::exists(folder_ / "notes.txt") && fs::exists(folder_ / "entries" / "notes.txt"));
}

TEST_F(Cache, AWriterKilledMidwayLeavesTheOldEntryAndIsSweptUp) {
  cache().write(key("a"), "", "old");
  const int status = status_of(start_process([&] {
    limit_files_to(5000);  // the write past it raises SIGXFSZ
    cache().write(key("a"), "", std::string(100000, 'x'));
    return true;
  }));
  ASSERT_TRUE(WIFSIGNALED(status));
  EXPECT_EQ(cache().read(key("a")), "old");
  ASSERT_EQ(cache().list().size(), 2);
  for (const CacheEntry& entry : cache().list())
    fs::last_write_time(entry.path, entry.last_used - std::chrono::hours(2));
  cache().write(key("b"), "", "b");
  EXPECT_THAT(cache().list(), testing::Each(testing::Field(&CacheEntry::kind, "kernel")));
}

TEST_F(Cache, ReadersSeeAWholeEntryWhileWritersRace) {
  cache().write(key("a"), "", std::string(50000, 'a'));
  std::vector<pid_t> children;
  children.reserve(8);
  for (char letter = 'b'; letter < 'j'; ++letter) {
    children.push_back(start_process([&] {
      for (int round = 0; round < 25; ++round) {
        cache().write(key("a"), "", std::string(50000, letter));
        const std::string seen = cache().read(key("a")).value_or("?");
        if (seen != std::string(50000, seen[0])) return false;
      }
      return true;
    }));
  }
  for (const pid_t child : children) EXPECT_EQ(status_of(child), 0);
  EXPECT_EQ(cache().list().size(), 1);
}

TEST_F(Cache, FollowsTheEnvironment) {
  EXPECT_TRUE(passes_in_a_process([] {
    unsetenv("EPIFUSE_CACHE_DIR");
    setenv("XDG_CACHE_HOME", "/xdg", 1);
    setenv("HOME", "/home/me", 1);
    const bool by_xdg = DiskCache::from_environment().folder() == "/xdg/epifuse";
    unsetenv("XDG_CACHE_HOME");
    return by_xdg && DiskCache::from_environment().folder() == "/home/me/.cache/epifuse";
  }));
  setenv("EPIFUSE_CACHE_MAX_MB", "3", 1);
  EXPECT_EQ(DiskCache::from_environment().most_bytes(), 3 << 20);
  setenv("EPIFUSE_CACHE_MAX_MB", "3G", 1);
  EXPECT_THAT(DiskCache::from_environment, ThrowsMessage<Error>(HasSubstr("EPIFUSE_CACHE_MAX_MB")));
  unsetenv("EPIFUSE_CACHE_MAX_MB");
}

/// Every test has a kernel of its own, since the cache in memory lasts as long as the process.
class KernelCache : public Cache {
 protected:
  void SetUp() override {
    Cache::SetUp();
    const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
    kernel_ = {.name = name, .source = "extern \"C\" __global__ void " + name + "(int* x) { *x = 1; }"};
    try {
      nvrtc::identity();
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  /// Whether the right cubin came, after so many runs of NVRTC.
  [[nodiscard]] bool compiles(int times) const {
    const std::int64_t before = compile_count();
    const CompiledCode& compiled = compile_kernel(kernel_, "sm_90a");
    return compiled.code.starts_with("\177ELF") && compiled.code.find(kernel_.name) != std::string::npos &&
           compiled.log.find("spill stores") != std::string::npos && (times < 0 || compile_count() == before + times);
  }

  KernelLaunch kernel_;
};

TEST_F(KernelCache, ASecondProcessNeitherCompilesNorOpensNvrtc) {
  ASSERT_TRUE(passes_in_a_process([&] { return compiles(1) && compiles(0); }));
  const auto has_nvrtc = [] { return contents_of("/proc/self/maps").find("libnvrtc") != std::string::npos; };
  const bool had_nvrtc = has_nvrtc();
  EXPECT_TRUE(compiles(0));
  EXPECT_EQ(has_nvrtc(), had_nvrtc);
}

TEST_F(KernelCache, SixteenProcessesShareOneEmptyFolder) {
  std::vector<pid_t> children(16);
  for (pid_t& child : children) child = start_process([&] { return compiles(-1); });
  for (const pid_t child : children) EXPECT_EQ(status_of(child), 0);
  EXPECT_EQ(cache().list().size(), 1);
  EXPECT_TRUE(compiles(0));
}

TEST_F(KernelCache, ADamagedEntryIsCompiledAgain) {
  ASSERT_TRUE(passes_in_a_process([&] { return compiles(1); }));
  fs::resize_file(only_entry(), fs::file_size(only_entry()) / 2);
  EXPECT_TRUE(passes_in_a_process([&] { return compiles(1); }));
  EXPECT_TRUE(compiles(0));
}

TEST_F(KernelCache, AFullDiskOnlyLosesTheCaching) {
  EXPECT_TRUE(passes_in_a_process([&] {
    std::signal(SIGXFSZ, SIG_IGN);
    limit_files_to(100);
    return compiles(1) && compiles(0);
  }));
  EXPECT_TRUE(cache().list().empty());
}

TEST_F(KernelCache, AFolderThatCannotBeWrittenOnlyLosesTheCaching) {
  fs::create_directories(folder_);
  fs::permissions(folder_, fs::perms::owner_read | fs::perms::owner_exec);
  EXPECT_TRUE(passes_in_a_process([&] {
    nvrtc::version();  // opens NVRTC while its folder can still be read
    constexpr uid_t kNobody = 65534;
    return (geteuid() != 0 || seteuid(kNobody) == 0) && compiles(1) && compiles(0);
  }));
  EXPECT_TRUE(fs::is_empty(folder_));
  fs::permissions(folder_, fs::perms::owner_all);
}

TEST_F(KernelCache, EightThreadsCompileOnce) {
  const std::int64_t before = compile_count();
  {
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) thread = std::jthread([&] { EXPECT_TRUE(compiles(-1)); });
  }
  EXPECT_EQ(compile_count(), before + 1);
}

TEST_F(KernelCache, TheKeyHoldsArchitectureFormatAndOptions) {
  const std::int64_t before = compile_count();
  kernel_.source += "\n#ifdef EPIFUSE_WATCHDOG\nextern \"C\" __global__ void watched() {}\n#endif\n";
  EXPECT_NE(compile_kernel(kernel_, "sm_90a").code, compile_kernel(kernel_, "sm_80").code);
  const std::string& ptx = compile_kernel(kernel_, "sm_90a", CodeFormat::Ptx).code;
  EXPECT_THAT(ptx, HasSubstr(".target sm_90a"));
  EXPECT_EQ(ptx.find('\0'), std::string::npos);
  EXPECT_EQ(ptx.find("watched"), std::string::npos);
  setenv("EPIFUSE_WATCHDOG", "1", 1);
  EXPECT_THAT(compile_kernel(kernel_, "sm_90a", CodeFormat::Ptx).code, HasSubstr("watched"));
  unsetenv("EPIFUSE_WATCHDOG");
  EXPECT_EQ(compile_count(), before + 4);
}

TEST_F(KernelCache, AFailureShowsTheLogAndSparesTheOthers) {
  const Executable both{.launches = {kernel_, {.name = "bad", .source = "not_a_type x;"}}};
  precompile({&both, 1}, "sm_90a");
  EXPECT_TRUE(compiles(0));
  EXPECT_THAT([&] { compile_kernel(both.launches[1], "sm_90a"); }, ThrowsMessage<DeviceError>(HasSubstr("not_a_type")));
  EXPECT_EQ(cache().list().size(), 1);
}

TEST(Spills, AreReadFromTheLog) {
  EXPECT_EQ(spilled_bytes("ptxas info : Used 168 registers"), 0);
  EXPECT_EQ(spilled_bytes("  96 bytes stack frame, 120 bytes spill stores, 136 bytes spill loads\n"
                          "  0 bytes stack frame, 8 bytes spill stores, 4 bytes spill loads\n"),
            128);
}

}  // namespace
}  // namespace epifuse
