// Shuffles, barriers of every kind, and the register pool.
#include <algorithm>
#include <bit>
#include <utility>

#include "machine.h"
#include "memory.h"

namespace twin {
namespace {

/// Counts the warp, and if `wait` holds it until the barrier is full.
void arrive(WarpBarrier& barrier, Warp& warp, bool wait, const char* name, u32 number) {
  for (u32 rest = wait ? warp.alive : 0; rest != 0; rest &= rest - 1) {
    Thread& thread = warp.lanes[std::countr_zero(rest)];
    thread.waits_for = name;
    thread.waits_on = number;
    barrier.waiters.push_back(&thread);
    warp.runnable = 0;
  }
  ++barrier.arrived;
  release(barrier.clock);
}

void open_at(WarpBarrier& barrier, int warps) {
  if (barrier.arrived != warps) return;
  barrier.arrived = 0;
  for (const Thread* thread : barrier.waiters) acquire(*thread, barrier.clock);
  barrier.clock.clear();
  wake(barrier.waiters);
}

int live_warps_of_cluster() {
  int warps = 0;
  for (const Block& block : cluster->blocks) warps += block.live_warps;
  return warps;
}

/// The operands of an instruction in which all lanes must agree.
template <class T>
const T& uniform_operands(Warp& warp) {
  const T& first = warp.operands<T>(std::countr_zero(warp.alive));
  for (u32 rest = warp.alive; rest != 0; rest &= rest - 1) {
    if (warp.operands<T>(std::countr_zero(rest)) != first) fail("lanes disagree on %s", warp.gathering_at);
  }
  return first;
}

TransactionBarrier& find_barrier(Block& block, u32 address) {
  const auto found = block.barriers.find(address);
  if (found == block.barriers.end()) {
    fail("no barrier has been initialised at base + %d of block %d", static_cast<int>(address - kSharedBase),
         block.index);
  }
  return found->second;
}

void flip_if_complete(TransactionBarrier& barrier) {
  if (barrier.pending != 0 || barrier.bytes != 0) return;
  barrier.pending = barrier.arrivals;
  ++barrier.phase;
  barrier.finished = barrier.arrived;
  wake(barrier.waiters);
}

void count_arrival(Block& block, u32 barrier, int expected_bytes) {
  TransactionBarrier& state = find_barrier(block, barrier);
  if (state.pending == 0) {
    fail("the barrier at base + %u has had its %d arrivals, and still awaits %d bytes", barrier - kSharedBase,
         state.arrivals, state.bytes);
  }
  state.bytes += expected_bytes;
  if (expected_bytes < 0 || state.bytes >= 1 << 20) fail("a barrier cannot expect %d bytes", state.bytes);
  --state.pending;
  release(state.arrived);
  flip_if_complete(state);
}

}  // namespace

u64 shuffle(u64 bits, int lane) {
  struct Operands {
    u64 bits;
    int source;
    u64 result;
  } operands{bits, lane & (kLanes - 1), 0};
  gather("a shuffle", &operands, [](Warp& warp) {
    require_whole(warp);
    for (int to = 0; to < kLanes; ++to) {
      auto& mine = warp.operands<Operands>(to);
      mine.result = warp.operands<Operands>(mine.source).bits;
    }
  });
  return operands.result;
}

void sync_warp() {
  gather("sync_warp", nullptr, [](Warp&) {});
}

void sync_block() {
  gather("sync_block", nullptr, [](Warp& warp) {
    Block& block = *self->block;
    arrive(block.named[0], warp, true, "other warps at sync_block", 0);
    open_at(block.named[0], block.live_warps);
  });
}

void sync_named(int barrier, int threads, bool wait) {
  if (barrier < 1 || barrier > 15) fail("there is no named barrier %d", barrier);
  if (threads <= 0 || threads % kLanes != 0) fail("a named barrier cannot count %d threads", threads);
  std::array operands{barrier, threads / kLanes, static_cast<int>(wait)};
  gather("a named barrier", &operands, [](Warp& warp) {
    const auto [number, warps, waits] = uniform_operands<std::array<int, 3>>(warp);
    WarpBarrier& named = self->block->named[number];
    if (named.arrived != 0 && named.expected != warps) {
      fail("named barrier %d counts %d threads here, and %d elsewhere", number, warps * kLanes,
           named.expected * kLanes);
    }
    named.expected = warps;
    arrive(named, warp, waits != 0, "named barrier", number);
    open_at(named, warps);
  });
}

void sync_cluster() {
  gather("sync_cluster", nullptr, [](Warp& warp) {
    arrive(cluster->barrier, warp, true, "other warps at sync_cluster", 0);
    open_at(cluster->barrier, live_warps_of_cluster());
  });
}

void leave_barriers(Block& block) {
  open_at(block.named[0], block.live_warps);
  open_at(cluster->barrier, live_warps_of_cluster());
}

void wait_for_previous_kernel() { self->follows_previous_kernel = true; }

void trap_if(bool condition) {
  if (condition) fail("the kernel trapped");
}

void set_registers(int count, bool grow) {
  if (count < 24 || count > 256 || count % 8 != 0) fail("setmaxnreg cannot set %d registers", count);
  Warp& warp = *self->warp;
  Block& block = *self->block;
  if (grow ? count < warp.registers : count > warp.registers) {
    fail("setmaxnreg cannot %s from %d registers to %d", grow ? "grow" : "shrink", warp.registers, count);
  }
  gather("setmaxnreg", nullptr, [](Warp& whole) { require_whole(whole); });
  if (self->lane() == 0) {
    while (block.spare_registers < count - warp.registers) {
      block.register_waiters.push_back(self);
      sleep("registers that no warp gives up");
    }
    block.spare_registers -= count - warp.registers;
    warp.registers = count;
    if (!grow) wake(block.register_waiters);
  }
  sync_warp();
}

Block& peer(int rank) {
  if (rank < 0 || rank >= std::ssize(cluster->blocks)) fail("the cluster has no block of rank %d", rank);
  Block& block = cluster->blocks[rank];
  if (block.live_warps == 0) fail("reaches into block %d, which has exited", block.index);
  return block;
}

void barrier_init(u32 barrier, int arrivals) {
  Block& block = *self->block;
  check_shared_range(block, barrier, 8, 8, "a barrier");
  if (arrivals < 1 || arrivals >= 1 << 20) fail("a barrier cannot count %d arrivals", arrivals);
  if (!block.barriers.try_emplace(barrier, TransactionBarrier{arrivals, arrivals}).second) {
    fail("the barrier at base + %u is initialised twice", barrier - kSharedBase);
  }
  block.units[barrier / 16].holds_barrier = true;
}

void barrier_arrive(u32 barrier, int rank, int expected_bytes) {
  yield();
  count_arrival(rank == -1 ? *self->block : peer(rank), barrier, expected_bytes);
  yield();
}

void copy_async_arrive(u32 barrier) {
  ++self->block->loads_in_flight;
  cluster->loads.emplace_back([thread = self, copies = std::exchange(self->copies.open, {}), barrier] {
    Thread* const running = std::exchange(self, thread);
    for (const Action& copy : copies) copy();
    count_arrival(*thread->block, barrier, 0);
    --thread->block->loads_in_flight;
    self = running;
  });
}

void complete_bytes(Block& block, u32 barrier, int bytes) {
  TransactionBarrier& state = find_barrier(block, barrier);
  state.bytes -= bytes;
  flip_if_complete(state);
}

void barrier_wait(u32 barrier, u32 parity) {
  if (parity > 1) fail("%u is no parity", parity);
  TransactionBarrier& state = find_barrier(*self->block, barrier);
  // As on the GPU, a thread that looks again only two phases later has missed its turn.
  while (state.phase % 2 == parity) {
    state.waiters.push_back(self);
    sleep("the barrier", barrier);
  }
  acquire(*self, state.finished);
}

}  // namespace twin
