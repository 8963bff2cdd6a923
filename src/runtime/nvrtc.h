// NVRTC, found and opened at run time. Compile through runtime/kernel_cache.h, which comes here only on a miss.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace epifuse {

/// Looks in `folder` before the toolkits. `EPIFUSE_NVRTC`, which names a library, still comes first.
void add_nvrtc_folder(const std::filesystem::path& folder);

enum class CodeFormat : std::uint8_t { Cubin, Ptx };

struct CompiledCode {
  std::string code;
  /// With ptxas's account of registers, spills and serialised wgmma.
  std::string log;
};

namespace nvrtc {

using Result = int;
using Program = void*;

// clang-format off
/// X(member, symbol, parameters). Each returns a Result, which is 0 for success. Sizes of text count its final NUL.
#define EPIFUSE_NVRTC_FUNCTIONS(X)                                                                             \
  X(version, nvrtcVersion, (int* major, int* minor))                                                           \
  X(create, nvrtcCreateProgram, (Program* program, const char* source, const char* name, int header_count,     \
                                 const char* const* headers, const char* const* header_names))                 \
  X(destroy, nvrtcDestroyProgram, (Program* program))                                                          \
  X(compile, nvrtcCompileProgram, (Program program, int option_count, const char* const* options))             \
  X(log_size, nvrtcGetProgramLogSize, (Program program, std::size_t* size))                                    \
  X(log, nvrtcGetProgramLog, (Program program, char* log))                                                     \
  X(cubin_size, nvrtcGetCUBINSize, (Program program, std::size_t* size))                                       \
  X(cubin, nvrtcGetCUBIN, (Program program, char* cubin))                                                      \
  X(ptx_size, nvrtcGetPTXSize, (Program program, std::size_t* size))                                           \
  X(ptx, nvrtcGetPTX, (Program program, char* ptx))
// clang-format on

/// The library that compiles. These all throw a DeviceError if there is none, and a later call looks again.
std::filesystem::path library_path();

/// Differs between any two builds of NVRTC. It does not open the library, which is 100 MB.
std::string identity();

/// "13.0".
std::string version();

/// What `compile` needs for `arch`: "-arch=sm_90a", "-std=c++20", "--ptxas-options=-v", "-default-device", and
/// "-DEPIFUSE_WATCHDOG=1" when the environment has `EPIFUSE_WATCHDOG=1`.
std::vector<std::string> options_for(std::string_view arch);

/// Throws a DeviceError that holds the log if `source` does not compile. From 12.9 on it adds "--no-cache", since
/// NVRTC's own cache would drop the log and start the driver.
CompiledCode compile(const std::string& source, const std::vector<std::string>& options, CodeFormat format);

}  // namespace nvrtc
}  // namespace epifuse
