// nvcc and CUTLASS's headers, which only the CUTLASS back end needs.
#pragma once

#include <filesystem>
#include <string>

namespace epifuse {

/// Looks for cutlass/cutlass.h in `folder` before the system's folders. `CUTLASS_PATH` still comes first.
void add_cutlass_folder(const std::filesystem::path& folder);

// These throw a DeviceError that says how to get what is missing.
std::filesystem::path find_cutlass_headers();
std::filesystem::path find_nvcc();

/// The bytes of a shared library made from a CUTLASS source: from the disk cache, or else by nvcc, in about a minute.
std::string build_cutlass_library(const std::string& source);

}  // namespace epifuse
