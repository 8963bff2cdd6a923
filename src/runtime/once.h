// Values that are costly to make, and that many threads may want at once.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

namespace epifuse {

/// The first thread makes the value and the others wait. If that throws, the next one tries again, which
/// std::call_once does not manage on every C library.
template <class Value>
class Once {
 public:
  template <class Make>
  const Value& get(const Make& make) {
    if (const Value* value = peek()) return *value;
    const std::lock_guard lock(mutex_);
    if (!value_) ready_.store(&value_.emplace(make()), std::memory_order_release);
    return *ready_.load(std::memory_order_relaxed);
  }

  /// Null until the value is made.
  [[nodiscard]] const Value* peek() const { return ready_.load(std::memory_order_acquire); }

 private:
  std::atomic<const Value*> ready_ = nullptr;
  std::mutex mutex_;
  std::optional<Value> value_;
};

/// A Once for each key. Values of different keys are made at the same time.
template <class Key, class Value>
class OncePerKey {
 public:
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    return slot(key).get(make);
  }

  [[nodiscard]] bool has(const Key& key) { return slot(key).peek() != nullptr; }

 private:
  Once<Value>& slot(const Key& key) {
    const std::lock_guard lock(mutex_);
    return slots_[key];
  }

  std::mutex mutex_;
  std::map<Key, Once<Value>> slots_;
};

/// The process's one `T`. It is never destroyed, since other threads may still be at work during exit.
template <class T>
T& process_wide() {
  static T* const instance = new T();
  return *instance;
}

}  // namespace epifuse
