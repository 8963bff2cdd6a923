// In PyTorch `x += y` writes into x's memory, while here it only rebinds x. The two agree unless the old value is read
// later under another name, so tensors remember which memory they would share, and such a read is refused.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "ir/graph.h"

namespace epifuse::tracer {

/// The indices that a slice keeps along one dim of a node.
struct Cut {
  NodeId of = 0;
  int dim = 0;
  std::int64_t start = 0;
  std::int64_t step = 1;
  std::int64_t count = 0;
};

struct Memory {
  /// Equal for a tensor and its views.
  int owner = 0;
  /// Slices that it lies within.
  std::vector<Cut> cuts;

  void narrow(const Cut& cut);
};

class Aliases {
 public:
  Memory fresh() { return {next_owner_++}; }
  void overwrite(const Memory& memory, Location where);
  [[nodiscard]] std::size_t writes_to_owner(const Memory& memory) const { return writes_.count(memory.owner); }
  /// Where some of `memory` was overwritten, if it was.
  [[nodiscard]] std::optional<Location> overwritten(const Memory& memory) const;

 private:
  struct Write {
    std::vector<Cut> cuts;
    Location where;
  };

  int next_owner_ = 0;
  std::multimap<int, Write> writes_;
};

}  // namespace epifuse::tracer
