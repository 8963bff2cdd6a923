// The scheduler. It starves some warps and rushes others, so that a missing wait shows.
#include "machine.h"

#include <algorithm>
#include <bit>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>

namespace twin {

Cluster* cluster = nullptr;
Thread* self = nullptr;
std::mt19937 chance;

namespace {

std::string vtext(const char* format, va_list arguments) {
  std::array<char, 1024> buffer{};
  std::vsnprintf(buffer.data(), buffer.size(), format, arguments);
  return buffer.data();
}

std::string trace(const Thread& thread) {
  std::vector<const void*> returns;
  auto* frame = static_cast<const void* const*>(thread.frame);
  for (; thread.fibre.owns(reinterpret_cast<std::uintptr_t>(frame)); frame = static_cast<const void* const*>(*frame)) {
    returns.push_back(frame[1]);
  }
  return cluster->launch->kernel->module->quote(returns);
}

std::string describe_wait(const Thread& thread) {
  const auto found = thread.block->barriers.find(thread.waits_on);
  if (found == thread.block->barriers.end()) {
    return thread.waits_on == 0 ? thread.waits_for : text("%s %u", thread.waits_for, thread.waits_on);
  }
  const TransactionBarrier& barrier = found->second;
  return text("%s at base + %u, whose phase %u lacks %d of %d arrivals and %d bytes", thread.waits_for,
              thread.waits_on - kSharedBase, barrier.phase, barrier.pending, barrier.arrivals, barrier.bytes);
}

[[noreturn]] void report_deadlock() {
  std::map<std::string, std::string> who_by_wait;
  for (const Block& block : cluster->blocks) {
    for (const Warp& warp : block.warps) {
      std::map<std::string, std::pair<const Thread*, u32>> lanes_by_wait;
      for (u32 rest = warp.alive; rest != 0; rest &= rest - 1) {
        const Thread& thread = warp.lanes[std::countr_zero(rest)];
        auto& [example, lanes] = lanes_by_wait[describe_wait(thread)];
        example = &thread;
        lanes |= 1U << thread.lane();
      }
      for (const auto& [wait, who] : lanes_by_wait) {
        std::string& names = who_by_wait[text("in block %d for ", block.index) + wait + trace(*who.first)];
        names += text("warp %d ", who.first->index / kLanes) + (~who.second ? text("(lanes %#x) ", who.second) : "");
      }
    }
  }
  std::string report = "deadlock";
  for (const auto& [wait, who] : who_by_wait) report.append("\n  ").append(who).append("waiting ").append(wait);
  throw Fault(report);
}

void release_if_gathered(Warp& warp) {
  if (warp.gathered == 0 || warp.gathered != warp.alive) return;
  warp.gathered = 0;
  warp.runnable = warp.alive;
  ++warp.epoch();
  warp.execute(warp);
  ++warp.epoch();
}

void exit_thread() {
  Warp& warp = *self->warp;
  Block& block = *self->block;
  if (!self->stores.idle()) fail("exits with TMA stores pending, whose shared memory may be gone when they read it");
  if (!self->copies.idle()) fail("exits with asynchronous copies pending");
  warp.alive &= ~(1U << self->lane());
  warp.runnable &= warp.alive;
  release_if_gathered(warp);
  if (warp.alive != 0) return;
  if (!warp.products.idle()) fail("exits with wgmma pending");
  if (--block.live_warps == 0 && block.loads_in_flight != 0) fail("ends its block with TMA loads in flight");
  leave_barriers(block);
}

[[noreturn]] void thread_main() {
  cluster->launch->kernel->info->entry(cluster->parameters);
  exit_thread();
  self->fibre.suspend();
  __builtin_unreachable();
}

void start_block(Block& block, const Launch& launch) {
  block.threads.resize(launch.threads);
  block.warps.resize((launch.threads + kLanes - 1) / kLanes);
  block.live_warps = static_cast<int>(block.warps.size());
  // Bytes of ones are a NaN in every floating type.
  block.shared.assign(kSharedBase + launch.shared_bytes, '\xFF');
  block.units.resize((block.shared.size() + 15) / 16);
  for (int index = 0; index < launch.threads; ++index) {
    Thread& thread = block.threads[index];
    Warp& warp = block.warps[index / kLanes];
    thread.index = index;
    thread.block = &block;
    thread.warp = &warp;
    thread.follows_previous_kernel = !launch.dependent;
    thread.fibre.start(block.rank * launch.threads + index, thread_main);
    if (thread.lane() == 0) {
      warp.lanes = &thread;
      warp.number = block.rank * block.live_warps + index / kLanes;
      warp.clock.resize(block.warps.size() * launch.cluster);
      warp.priority = chance();
      warp.registers = initial_registers(*launch.kernel->info);
    }
    warp.runnable = warp.alive |= 1U << thread.lane();
  }
}

Warp* most_urgent_warp() {
  Warp* best = nullptr;
  for (Block& block : cluster->blocks) {
    for (Warp& warp : block.warps) {
      if (warp.runnable != 0 && (best == nullptr || warp.priority > best->priority)) best = &warp;
    }
  }
  return best;
}

/// Lanes are as independent as warps: each that can runs, in a random order, until it stops.
void give_turn(Warp& warp) {
  const u32 ready = warp.runnable;
  const u32 order = chance();
  for (u32 step = 0; step < kLanes; ++step) {
    const u32 lane = (step ^ order) % kLanes;
    if ((ready >> lane & 1) == 0) continue;
    self = &warp.lanes[lane];
    self->fibre.resume();
    self = nullptr;
    if (!cluster->fault.empty()) throw Fault(cluster->fault + trace(warp.lanes[lane]));
  }
  if (chance() % 16 == 0) warp.priority = chance();
}

void land_a_load() {
  std::vector<Action>& loads = cluster->loads;
  std::swap(loads[chance() % loads.size()], loads.back());
  const Action load = std::move(loads.back());
  loads.pop_back();
  load();
}

std::uint64_t run_cluster(const Launch& launch, const char* parameters, int index) {
  Cluster state{.launch = &launch, .parameters = parameters, .blocks = std::vector<Block>(launch.cluster)};
  cluster = &state;
  for (int rank = 0; rank < launch.cluster; ++rank) {
    state.blocks[rank].rank = rank;
    state.blocks[rank].index = index * launch.cluster + rank;
    start_block(state.blocks[rank], launch);
  }
  // In half of the clusters a load lands only when nothing else can happen.
  const bool prompt_loads = chance() % 2 == 0;
  for (std::uint64_t turns = 0;; ++turns) {
    Warp* warp = most_urgent_warp();
    if (!state.loads.empty() && (warp == nullptr || (prompt_loads && chance() % 4 == 0))) {
      land_a_load();
    } else if (warp != nullptr) {
      give_turn(*warp);
    } else if (std::ranges::any_of(state.blocks, &Block::live_warps)) {
      report_deadlock();
    } else {
      return turns;
    }
  }
}

}  // namespace

std::string text(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string result = vtext(format, arguments);
  va_end(arguments);
  return result;
}

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const std::string message = vtext(format, arguments);
  va_end(arguments);
  if (self == nullptr) throw Fault(message);
  // An exception could not cross the kernel's frames, so the scheduler throws it.
  cluster->fault =
      text("block %d, warp %d, lane %d: ", self->block->index, self->index / kLanes, self->lane()) + message;
  sleep("nothing");
  __builtin_unreachable();
}

std::uint64_t run(const Launch& launch) {
  struct alignas(128) {
    std::array<char, 32768> bytes;
  } static parameters;
  std::ranges::copy(launch.parameters, parameters.bytes.begin());

  std::vector<int> order(launch.blocks / launch.cluster);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, chance);
  std::uint64_t turns = 0;
  try {
    for (const int index : order) turns += run_cluster(launch, parameters.bytes.data(), index);
  } catch (const Fault& fault) {
    cluster = nullptr;
    throw Fault(launch.kernel->name + ": " + fault.what());
  }
  cluster = nullptr;
  return turns;
}

int initial_registers(const KernelInfo& kernel) {
  const int threads = (kernel.bounds[0] + 127) / 128 * 128 * std::max(kernel.bounds[1], 1);
  return std::min(65536 / threads / 8 * 8, 256);
}

[[gnu::noinline]] void sleep(const char* waits_for, u32 barrier) {
  self->waits_for = waits_for;
  self->waits_on = barrier;
  self->frame = __builtin_frame_address(0);
  self->warp->runnable &= ~(1U << self->lane());
  self->fibre.suspend();
}

void wake(Waiters& waiters) {
  for (const Thread* thread : waiters) thread->warp->runnable |= 1U << thread->lane();
  waiters.clear();
}

void yield() { self->fibre.suspend(); }

void gather(const char* instruction, void* operands, void (*execute)(Warp&)) {
  Warp& warp = *self->warp;
  if (warp.gathered != 0 && warp.execute != execute) {
    fail("is at %s while other lanes of its warp are at %s", instruction, warp.gathering_at);
  }
  warp.gathering_at = instruction;
  warp.execute = execute;
  warp.gathered |= 1U << self->lane();
  self->operands = operands;
  self->frame = __builtin_frame_address(0);
  if (warp.gathered != warp.alive) return sleep(instruction);
  release_if_gathered(warp);
  yield();
}

void require_whole(const Warp& warp) {
  if (~warp.alive != 0) fail("%s needs all 32 lanes, but only %#x are alive", warp.gathering_at, warp.alive);
}

void CommitGroups::commit() {
  closed.push_back(std::move(open));
  open.clear();
}

void CommitGroups::wait(int pending) {
  for (; std::ssize(closed) > pending; closed.pop_front()) {
    for (const Action& action : closed.front()) action();
  }
}

bool CommitGroups::idle() const {
  return open.empty() && std::ranges::all_of(closed, [](const auto& group) { return group.empty(); });
}

Dim thread_index() { return {static_cast<unsigned>(self->index), 0, 0}; }
Dim block_index() { return {static_cast<unsigned>(self->block->index), 0, 0}; }
Dim block_size() { return {static_cast<unsigned>(cluster->launch->threads)}; }
Dim grid_size() { return {static_cast<unsigned>(cluster->launch->blocks)}; }

}  // namespace twin
