#include "api/call_table.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace epifuse {
namespace {

using Key = std::vector<std::int64_t>;

// Each operand begins with a word that says how many follow: negative for one that is no tensor.
constexpr std::int64_t kFreshOutput = -1;
constexpr std::int64_t kFirstNumberKind = -2;

void append(Key& key, const Tensor& tensor) {
  const auto remainder = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(tensor.data) % kAlignment);
  key.push_back(std::ssize(tensor.shape) << 32 | std::ssize(tensor.strides));
  key.push_back(std::int64_t{tensor.device.index} << 32 | static_cast<std::int64_t>(tensor.device.kind) << 16 |
                static_cast<std::int64_t>(tensor.dtype) << 8 | remainder);
  for (const std::int64_t size : tensor.shape) key.push_back(size);
  for (const std::int64_t stride : tensor.strides) key.push_back(stride);
}

/// Valid until this thread asks for the next, so that a repeated call allocates nothing.
const Key& key_of(const Operands& operands) {
  thread_local Key scratch;
  Key& key = scratch;
  key.clear();
  for (const Input& input : operands.inputs) {
    if (const auto* tensor = std::get_if<Tensor>(&input)) {
      append(key, *tensor);
    } else {
      key.push_back(kFirstNumberKind - static_cast<std::int64_t>(std::get<Number>(input).index()));
    }
  }
  for (const std::optional<Tensor>& out : operands.out) {
    if (out) {
      append(key, *out);
    } else {
      key.push_back(kFreshOutput);
    }
  }
  return key;
}

std::string_view bytes_in(const Key& key) {
  return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(std::int64_t)};
}

}  // namespace

CallTable::Call CallTable::find(const Operands& operands) {
  const Key& key = key_of(operands);
  const std::scoped_lock lock(mutex_);
  return find_locked(bytes_in(key), operands);
}

CallTable::Call CallTable::insert(const Operands& operands, Call call) {
  const Key& key = key_of(operands);
  Entries dropped;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  if (Call earlier = find_locked(bytes_in(key), operands)) return earlier;

  entries_.push_front({key, call});
  index_.emplace(bytes_in(entries_.front().key), entries_.begin());
  if (entries_.size() > capacity_) {
    const auto oldest = std::prev(entries_.end());
    const auto [first, last] = index_.equal_range(bytes_in(oldest->key));
    index_.erase(std::find_if(first, last, [&](const auto& indexed) { return indexed.second == oldest; }));
    dropped.splice(dropped.end(), entries_, oldest);
  }
  return call;
}

CallTable::Call CallTable::find_locked(std::string_view key, const Operands& operands) {
  for (auto [at, last] = index_.equal_range(key); at != last; ++at) {
    const Entries::iterator entry = at->second;
    if (!entry->call->serves(operands.inputs)) continue;
    entries_.splice(entries_.begin(), entries_, entry);
    return entry->call;
  }
  return nullptr;
}

}  // namespace epifuse
