#include "module.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string_view>

#include "fault.h"

namespace twin {
namespace {

struct ImageHeader {
  std::array<char, 8> magic{'\x7F', 'E', 'L', 'F', 't', 'w', 'i', 'n'};
  std::size_t library_bytes = 0;
  std::size_t source_bytes = 0;
};

/// Unoptimised code is the quickest to build and run once. Every access through a pointer calls a hook in memory.cpp,
/// and variables start as garbage.
constexpr const char* kFlags =
    "-x c++ -std=c++20 -O0 -g1 -gdwarf-4 -pipe -w -fPIC -shared -nostdlib -fvisibility=hidden -fno-exceptions -fno-rtti"
    " -fno-asynchronous-unwind-tables -fno-stack-protector -fno-strict-aliasing -fwrapv -ffp-contract=off"
    " -ftrivial-auto-var-init=pattern -fsanitize=kernel-address,bounds-strict,integer-divide-by-zero"
    " --param asan-instrumentation-with-call-threshold=0 --param asan-stack=0 --param asan-globals=0"
    " -fmax-errors=5 -include device.h";

/// Exports where the library's last byte is.
constexpr const char* kEndMarker = R"(
extern "C" [[gnu::visibility("hidden")]] char _end[];
extern "C" [[gnu::visibility("default")]] char* const twin_end = _end;
)";

class ScratchFolder {
 public:
  ScratchFolder() : path_(std::filesystem::temp_directory_path() / "epifuse-twin-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) fail("could not create %s", path_.c_str());
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string write(const char* name, const std::string& bytes) const {
    std::string file = path_ + "/" + name;
    std::ofstream(file, std::ios::binary) << bytes;
    return file;
  }

  [[nodiscard]] std::string read(const char* name) const {
    std::ostringstream bytes;
    bytes << std::ifstream(path_ + "/" + name, std::ios::binary).rdbuf();
    return bytes.str();
  }

  /// Runs a program in the folder, and gives what it printed.
  [[nodiscard]] std::string run(std::vector<std::string> command) const {
    std::vector<char*> words(command.size() + 1);
    std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addchdir_np(&actions, path_.c_str());
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "log", O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    pid_t child = 0;
    const int error = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) fail("could not run %s: %s", words[0], std::strerror(error));
    TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
    return read("log");
  }

 private:
  std::string path_;
};

/// What stands in the parentheses that open at `open`.
std::string parenthesised(const std::string& code, std::size_t open) {
  std::size_t close = open;
  for (int depth = 1; depth > 0 && ++close < code.size();)
    depth += code[close] == '(' ? 1 : code[close] == ')' ? -1 : 0;
  return code.substr(open + 1, close - open - 1);
}

std::string attribute(const std::string& head, std::string_view name, const char* otherwise) {
  const std::size_t at = head.find(name);
  return at == std::string::npos ? otherwise : parenthesised(head, at + name.size());
}

std::size_t start_of_last_word(const std::string& code) { return code.find_last_of(" \n)") + 1; }

/// Makes each kernel take its parameters by reference, as `__grid_constant__` does, and puts its KernelInfo before it.
/// No line moves.
std::string export_kernels(std::string source) {
  constexpr std::string_view kOpening = "extern \"C\" __global__";
  for (std::size_t at = source.rfind(kOpening); at != std::string::npos;
       at = at == 0 ? std::string::npos : source.rfind(kOpening, at - 1)) {
    const std::size_t qualifier = source.find("__grid_constant__", at);
    if (qualifier == std::string::npos) fail("a kernel must take one __grid_constant__ struct");
    const std::size_t open = source.rfind('(', qualifier);
    const std::string head = source.substr(at, open - at);
    const std::string name = head.substr(start_of_last_word(head));
    const std::string parameter = parenthesised(source, open);
    const std::string type = parameter.substr(0, start_of_last_word(parameter));
    std::string info = text(
        R"(extern "C" void %s(%s&); extern "C" [[gnu::visibility("default")]] const twin::KernelInfo twin_kernel_%s = )"
        "{reinterpret_cast<void (*)(const void*)>(%s), sizeof(%s), {%s}, {%s}}; ",
        name.c_str(), type.c_str(), name.c_str(), name.c_str(), type.c_str(),
        attribute(head, "__launch_bounds__", "1024").c_str(), attribute(head, "__cluster_dims__", "").c_str());
    std::ranges::replace(info, '\n', ' ');
    source.insert(open + 1 + type.size(), "&");
    source.insert(at, info);
  }
  return source;
}

std::string own_path() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(own_path), &info);
  return std::filesystem::absolute(info.dli_fname);
}

std::string line_of(const std::string& source, int number) {
  std::istringstream lines(source);
  std::string line;
  while (number-- > 0) std::getline(lines, line);
  return line.erase(0, line.find_first_not_of(' '));
}

}  // namespace

Compiled compile(const std::string& source, const std::vector<std::string>& options) {
  std::vector<std::string> command{TWIN_COMPILER, "-I" TWIN_FOLDER, "-I" TWIN_FOLDER "/../../src"};
  std::istringstream flags(kFlags);
  for (std::string flag; flags >> flag;) command.push_back(flag);
  for (const std::string& option : options) {
    int capability = 0;
    if (std::istringstream(option.substr(option.find('_') + 1)) >> capability && option.starts_with("-arch=")) {
      command.push_back(text("-D__CUDA_ARCH__=%d0", capability));
    }
    if (option.starts_with("-D")) command.push_back(option);
  }
  const ScratchFolder folder;
  folder.write("kernel.cu", export_kernels(source) + kEndMarker);
  command.insert(command.end(), {"kernel.cu", "-x", "none", own_path(), "-o", "kernel.so"});
  Compiled result{.log = folder.run(command)};
  const std::string library = folder.read("kernel.so");
  if (library.empty()) return result;
  const ImageHeader header{.library_bytes = library.size(), .source_bytes = source.size()};
  result.image = std::string(reinterpret_cast<const char*>(&header), sizeof header) + library + source;
  return result;
}

Module::Module(const char* image) {
  ImageHeader header;
  if (std::memcmp(image, header.magic.data(), header.magic.size()) != 0) fail("the image is not the twin's");
  std::memcpy(&header, image, sizeof header);
  library_.assign(image + sizeof header, header.library_bytes);
  source_.assign(image + sizeof header + header.library_bytes, header.source_bytes);

  handle_ = dlopen(ScratchFolder().write("kernel.so", library_).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ == nullptr) fail("%s", dlerror());
  void* end = dlsym(handle_, "twin_end");
  Dl_info info{};
  dladdr(end, &info);
  start_ = reinterpret_cast<std::uintptr_t>(info.dli_fbase);
  end_ = *static_cast<std::uintptr_t*>(end);
}

Kernel& Module::kernel(const std::string& name) {
  const auto* info = static_cast<const KernelInfo*>(dlsym(handle_, ("twin_kernel_" + name).c_str()));
  if (info == nullptr) fail("the image has no kernel named %s", name.c_str());
  return kernels_.try_emplace(name, Kernel{this, info, name, {}}).first->second;
}

std::string Module::quote(const std::vector<const void*>& return_addresses) const {
  std::vector<std::string> command{"addr2line", "-s", "-e", "kernel.so", "0"};
  for (const void* pointer : return_addresses) {
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    if (holds(address)) command.push_back(text("%zx", address - start_ - 1));
  }
  const ScratchFolder folder;
  folder.write("kernel.so", library_);
  std::istringstream places(folder.run(command));
  std::string quoted;
  constexpr std::string_view kFile = "kernel.cu:";
  for (std::string place; std::getline(places, place);) {
    int number = 0;
    if (place.starts_with(kFile) && std::istringstream(place.substr(kFile.size())) >> number) {
      quoted += text("\n    line %d: ", number) + line_of(source_, number);
    }
  }
  return quoted;
}

}  // namespace twin
