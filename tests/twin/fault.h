// How the twin says that something would go wrong on a GPU.
#pragma once

#include <stdexcept>
#include <string>

namespace twin {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);

/// Ends the launch, or the driver call, with a Fault. In a kernel's thread it adds who is at fault, and on which line.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

}  // namespace twin
