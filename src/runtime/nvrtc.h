// NVRTC, found and opened at run time. Compile through runtime/kernel_cache.h, which comes here only on a miss.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/nvrtc_search.h"

namespace epifuse {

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
  X(arch_count, nvrtcGetNumSupportedArchs, (int* count))                                                       \
  X(archs, nvrtcGetSupportedArchs, (int* capabilities))                                                        \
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

// These all throw a DeviceError, with a reason for each library found, if none can serve. A later call looks again.

/// Differs between any two builds of the best library. It does not open that.
std::string identity();

/// The library that compiles for `arch`: the best that opens and knows it. An empty `arch` asks for none.
std::filesystem::path library_path(std::string_view arch = {});
/// Its version: "13.0".
std::string version(std::string_view arch = {});

/// Throws if every library is of a later major version than the driver. It opens none otherwise.
void check_loadable(int driver_version);

/// What `compile` passes for `arch`: "-arch=sm_90a", "-std=c++20", "--ptxas-options=-v", "-default-device", and
/// "-DEPIFUSE_WATCHDOG=1" when the environment has `EPIFUSE_WATCHDOG=1`.
std::vector<std::string> options_for(std::string_view arch);

/// Throws a DeviceError that holds the log if `source` does not compile. From 12.9 on it adds "--no-cache", since
/// NVRTC's own cache would drop the log and start the driver.
CompiledCode compile(const std::string& source, std::string_view arch, CodeFormat format);

}  // namespace nvrtc
}  // namespace epifuse
