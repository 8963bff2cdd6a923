// Names for the memory of a call.
#pragma once

#include <compare>
#include <cstdint>

namespace epifuse {

struct Buffer {
  enum class Kind : std::uint8_t { Input, Output, Workspace };

  Kind kind = Kind::Input;
  /// Which input or output. In Cells it also tells apart the temporaries that a Plan packs into the one workspace.
  int index = 0;

  auto operator<=>(const Buffer&) const = default;
};

struct Address {
  Buffer buffer;
  std::int64_t byte_offset = 0;
};

}  // namespace epifuse
