// Stacks that take turns on one thread. A switch makes no system call: a kernel makes millions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace twin {

class Fibre {
 public:
  /// Takes the `index`th stack of a pool that lasts as long as the process. `entry` must never return.
  void start(std::size_t index, void (*entry)());

  /// Runs the fibre until it calls `suspend`.
  void resume();
  void suspend();

  [[nodiscard]] bool owns(std::uintptr_t address) const { return address - stack_ < kStackBytes; }

 private:
  static constexpr std::size_t kStackBytes = std::size_t{512} << 10;

  std::uintptr_t stack_ = 0;
  void* saved_ = nullptr;
  void* caller_ = nullptr;
};

}  // namespace twin
