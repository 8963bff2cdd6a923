// The calls that a program has prepared, by their layouts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "api/prepared_call.h"

namespace epifuse {

/// Any number of threads may use it at once. When it is full, the call that has gone unused the longest is dropped.
class CallTable {
 public:
  using Call = std::shared_ptr<const PreparedCall>;

  explicit CallTable(std::size_t capacity) : capacity_(capacity) {}

  /// The call that serves these operands, or null.
  Call find(const Operands& operands);

  /// Keeps `call` and returns it, unless another thread has prepared its like in the meantime.
  Call insert(const Operands& operands, Call call);

 private:
  struct Entry {
    std::vector<std::int64_t> key;
    Call call;
  };
  using Entries = std::list<Entry>;

  Call find_locked(std::string_view key, const Operands& operands);

  std::size_t capacity_;
  std::mutex mutex_;
  /// The latest used comes first.
  Entries entries_;
  /// By the bytes of the entry's key. Entries that share one differ in their pinned numbers.
  std::unordered_multimap<std::string_view, Entries::iterator> index_;
};

}  // namespace epifuse
