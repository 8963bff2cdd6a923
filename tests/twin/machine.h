// The simulated GPU: one cluster at a time, and a fibre for each of its threads.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "calls.h"
#include "fault.h"
#include "fibre.h"
#include "module.h"
#include "race.h"

namespace twin {

constexpr int kLanes = 32;
/// Hopper keeps the first kilobyte of the shared window to itself.
constexpr u32 kSharedBase = 1024;

struct Block;
struct Thread;
struct Warp;

using Waiters = std::vector<Thread*>;
using Action = std::function<void()>;

/// Asynchronous work in commit groups. It is done as late as can be: when a wait demands it.
struct CommitGroups {
  std::vector<Action> open;
  std::deque<std::vector<Action>> closed;

  void commit();
  void wait(int pending);
  [[nodiscard]] bool idle() const;
};

struct Thread {
  Fibre fibre;
  Warp* warp = nullptr;
  Block* block = nullptr;
  int index = 0;
  bool follows_previous_kernel = false;
  std::uint64_t last_proxy_fence = 0;
  CommitGroups stores;
  CommitGroups copies;

  /// What the thread brings to the instruction at which its warp is gathering.
  void* operands = nullptr;
  /// For messages: what it waits for, on which barrier, and its innermost stack frame.
  const char* waits_for = "";
  u32 waits_on = 0;
  const void* frame = nullptr;

  [[nodiscard]] int lane() const { return index % kLanes; }
};

struct Warp {
  Thread* lanes = nullptr;
  /// Within the cluster.
  int number = 0;
  Clock clock;
  /// A bit for each lane.
  u32 alive = 0;
  u32 runnable = 0;
  u32 gathered = 0;
  const char* gathering_at = nullptr;
  /// Runs when the last lane has come.
  void (*execute)(Warp&) = nullptr;
  u32 priority = 0;
  int registers = 0;
  bool wgmma_fenced = false;
  CommitGroups products;

  u32& epoch() { return clock[number]; }

  template <class T>
  T& operands(int lane) {
    return *static_cast<T*>(lanes[lane].operands);
  }
};

struct TransactionBarrier {
  int arrivals = 0;
  int pending = 0;
  int bytes = 0;
  u32 phase = 0;
  Waiters waiters;
  /// Of all arrivals, and of those in finished phases.
  Clock arrived;
  Clock finished;
};

/// A named barrier, the block's or the cluster's. It counts whole warps.
struct WarpBarrier {
  int expected = 0;
  int arrived = 0;
  Waiters waiters;
  Clock clock;
};

/// What is known of 16 bytes of shared memory.
struct SharedUnit {
  /// Asynchronous operations in flight.
  std::uint16_t readers = 0;
  /// A bit for each byte.
  std::uint16_t being_written = 0;
  bool holds_barrier = false;
  /// The last ordinary store, which TMA and wgmma see only after a proxy fence.
  const Thread* writer = nullptr;
  std::uint64_t written_at = 0;
  /// Null until a thread touches it.
  std::unique_ptr<History> history;
};

struct Block {
  int index = 0;
  int rank = 0;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  int live_warps = 0;

  /// Both start at address 0 of the shared window.
  std::vector<char> shared;
  std::vector<SharedUnit> units;
  std::map<u32, TransactionBarrier> barriers;
  /// Number 0 is `sync_block`'s.
  std::array<WarpBarrier, 16> named;

  /// Summed over warps, of registers per thread.
  int spare_registers = 0;
  Waiters register_waiters;
  /// TMA loads from or to this block.
  int loads_in_flight = 0;
};

struct Launch {
  const Kernel* kernel = nullptr;
  std::vector<char> parameters;
  int blocks = 0;
  int threads = 0;
  int cluster = 1;
  int shared_bytes = 0;
  /// It may begin before its predecessor has ended.
  bool dependent = false;
};

struct Cluster {
  const Launch* launch = nullptr;
  const char* parameters = nullptr;
  std::vector<Block> blocks;
  WarpBarrier barrier;
  /// TMA loads, and copies that arrive on a barrier, which land in any order.
  std::vector<Action> loads;
  std::uint64_t clock = 0;
  std::string fault;
};

// The driver's lock guards these three.

/// Null outside a launch.
extern Cluster* cluster;
/// Null outside a kernel's thread.
extern Thread* self;
/// Decides every order that the hardware leaves open.
extern std::mt19937 chance;

/// Runs the whole grid, or throws a Fault. Gives the number of turns that warps took, which stands for time.
std::uint64_t run(const Launch& launch);

/// Registers per thread at launch.
int initial_registers(const KernelInfo& kernel);

/// Stops this thread until another wakes it.
void sleep(const char* waits_for, u32 barrier = 0);
void wake(Waiters& waiters);

/// An instruction that a warp runs as one: when every live lane has come, `execute` runs once and all go on.
void gather(const char* instruction, void* operands, void (*execute)(Warp&));
void require_whole(const Warp& warp);

/// Releases whoever waited only for this warp, which has exited.
void leave_barriers(Block& block);

/// Counts bytes that have landed.
void complete_bytes(Block& block, u32 barrier, int bytes);
/// Block `rank` of the cluster, which must be running.
Block& peer(int rank);

}  // namespace twin
