// Finds the NVRTC libraries that are installed, and ranks them without opening them: each is 100 MB.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace epifuse {

/// Looks in `folder` too. Among libraries of one version, those of such folders come before the toolkits'.
void add_nvrtc_folder(const std::filesystem::path& folder);

namespace nvrtc {

/// 12.4, counted as the driver counts. Earlier ones cannot compile the kernels.
constexpr int kOldestVersion = 12040;

struct Library {
  std::filesystem::path path;
  /// As far as file names tell.
  std::optional<int> major;
  std::optional<int> minor;

  [[nodiscard]] bool is_too_old() const;
  /// A driver loads the cubins of its own major version and of earlier ones. `driver_version` is 0 if there is none.
  [[nodiscard]] bool is_too_new_for(int driver_version) const;
};

/// The library that `EPIFUSE_NVRTC` names, or else all that are found, the best first: the newest whose code the driver
/// can load, then those that serve only to emit code, then those that are too old. Throws a DeviceError if there is
/// none.
std::vector<Library> find_libraries();

/// What to install, as a sentence.
std::string how_to_install();

}  // namespace nvrtc
}  // namespace epifuse
