#include "memory.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace twin {
namespace {

struct Region {
  std::uintptr_t start;
  std::size_t bytes;
  bool writable;
};

std::vector<Region>& regions() {
  static std::vector<Region> all;
  return all;
}

int from_base(u32 address) { return static_cast<int>(address - kSharedBase); }

std::span<SharedUnit> units(Block& block, u32 address, int bytes) {
  return {&block.units[address / 16], (address + bytes + 15) / 16 - address / 16};
}

/// A bit for each byte that an aligned access touches in each of its units.
unsigned bytes_in_unit(u32 address, int bytes) { return ((1U << std::min(bytes, 16)) - 1) << address % 16; }

void check_undisturbed(Block& block, u32 address, int bytes, bool write, const char* what) {
  for (const SharedUnit& unit : units(block, address, bytes)) {
    const int at = from_base(std::max(address, static_cast<u32>(&unit - block.units.data()) * 16));
    if ((unit.being_written & bytes_in_unit(address, bytes)) != 0) {
      fail("%s touches base + %d of block %d, where a load is still in flight", what, at, block.index);
    }
    if (write && unit.readers != 0) {
      fail("%s overwrites base + %d of block %d, which a wgmma or a TMA store has yet to read", what, at, block.index);
    }
    if (unit.history) check_order(*unit.history, address % 16, std::min(bytes, 16), write, what);
    if (!unit.holds_barrier) continue;
    const auto next = block.barriers.upper_bound(address - 8);
    if (next != block.barriers.end() && next->first < address + bytes) {
      fail("%s overlaps the barrier at base + %d", what, from_base(next->first));
    }
  }
}

void record_access(Block& block, u32 address, int bytes, bool write) {
  for (SharedUnit& unit : units(block, address, bytes)) {
    if (!unit.history) unit.history = std::make_unique<History>();
    record(*unit.history, address % 16, std::min(bytes, 16), write);
  }
}

/// One aligned access.
char* access_shared(u32 address, int bytes, bool write, const char* what) {
  Block& block = *self->block;
  check_shared_range(block, address, bytes, bytes, what);
  check_undisturbed(block, address, bytes, write, what);
  record_access(block, address, bytes, write);
  if (write) {
    for (SharedUnit& unit : units(block, address, bytes)) {
      unit.writer = self;
      unit.written_at = ++cluster->clock;
    }
  }
  return &block.shared[address];
}

struct Matrices {
  std::uint16_t* halves;
  u32 address;
  bool transposed;
};

template <bool kStore>
void move_matrices(Warp& warp) {
  require_whole(warp);
  for (int giver = 0; giver < kLanes; ++giver) {
    const auto& given = warp.operands<Matrices>(giver);
    char* row = access_shared(given.address, 16, kStore, kStore ? "stmatrix" : "ldmatrix");
    if (kStore) self->block->units[given.address / 16].writer = &warp.lanes[giver];
    for (std::ptrdiff_t column = 0; column < 8; ++column) {
      const int across = given.transposed ? giver % 8 : static_cast<int>(column);
      const int down = given.transposed ? static_cast<int>(column) : giver % 8;
      std::uint16_t* half = &warp.operands<Matrices>(4 * down + across / 2).halves[giver / 8 * 2 + across % 2];
      kStore ? std::memcpy(row + 2 * column, half, 2) : std::memcpy(half, row + 2 * column, 2);
    }
  }
}

/// Every access through a pointer in a kernel comes here.
void check_access(const void* pointer, std::size_t bytes, std::size_t alignment, bool write) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  if (self == nullptr || self->fibre.owns(address)) return;
  const auto parameters = reinterpret_cast<std::uintptr_t>(cluster->parameters);
  if (!write && address - parameters < cluster->launch->parameters.size()) return;
  if (!write && cluster->launch->kernel->module->holds(address)) return;
  check_follows_previous_kernel();
  if (address % alignment != 0) fail("a misaligned access to %zu bytes at %p", bytes, pointer);
  check_device_memory(pointer, bytes, write);
}

}  // namespace

void add_device_memory(const void* start, std::size_t bytes, bool writable) {
  regions().push_back({reinterpret_cast<std::uintptr_t>(start), bytes, writable});
}

void remove_device_memory(const void* start) {
  std::erase_if(regions(),
                [&](const Region& region) { return region.start == reinterpret_cast<std::uintptr_t>(start); });
}

void check_device_memory(const void* start, std::size_t bytes, bool write) {
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  for (const Region& region : regions()) {
    const std::size_t offset = address - region.start;
    if (offset < region.bytes && bytes <= region.bytes - offset && (region.writable || !write)) return;
  }
  const char* verb = write ? "writes" : "reads";
  const auto distance = [&](const Region& region) {
    return address < region.start ? region.start - address
                                  : std::max(address - region.start, region.bytes) - region.bytes;
  };
  const auto nearest = std::ranges::min_element(regions(), {}, distance);
  if (nearest == regions().end()) fail("%s at %p, but the device has no memory", verb, start);
  fail("%s %zu bytes out of bounds, at offset %td of a %s buffer of %zu bytes", verb, bytes,
       static_cast<std::ptrdiff_t>(address - nearest->start), nearest->writable ? "writable" : "read-only",
       nearest->bytes);
}

void check_follows_previous_kernel() {
  if (!self->follows_previous_kernel) fail("touches global memory before wait_for_previous_kernel");
}

void check_shared_range(const Block& block, u32 address, int bytes, int alignment, const char* what) {
  if (address < kSharedBase || std::size_t{address} + bytes > block.shared.size()) {
    fail("%s of %d bytes at base + %d is outside the %zu of shared memory", what, bytes, from_base(address),
         block.shared.size() - kSharedBase);
  }
  if (address % alignment != 0) fail("%s at base + %d is not aligned to %d bytes", what, from_base(address), alignment);
}

void begin_async_read(Block& block, u32 address, int bytes, const char* what) {
  check_shared_range(block, address, bytes, 16, what);
  check_undisturbed(block, address, bytes, false, what);
  for (SharedUnit& unit : units(block, address, bytes)) {
    ++unit.readers;
    if (unit.writer == nullptr) continue;
    if (std::max(unit.writer->last_proxy_fence, self->last_proxy_fence) < unit.written_at) {
      fail("%s reads what thread %d stored, with no fence_async_shared since", what, unit.writer->index);
    }
  }
}

void end_async_read(Block& block, u32 address, int bytes) {
  for (SharedUnit& unit : units(block, address, bytes)) --unit.readers;
}

void begin_async_write(Block& block, u32 address, int bytes, const char* what) {
  check_shared_range(block, address, bytes, std::min(bytes, 16), what);
  check_undisturbed(block, address, bytes, true, what);
  std::memset(&block.shared[address], 0xFF, bytes);
  for (SharedUnit& unit : units(block, address, bytes)) {
    unit.being_written |= bytes_in_unit(address, bytes);
    unit.writer = nullptr;
    if (bytes >= 16) unit.history.reset();
  }
}

void end_async_write(Block& block, u32 address, int bytes) {
  for (SharedUnit& unit : units(block, address, bytes)) unit.being_written &= ~bytes_in_unit(address, bytes);
}

void fence_async_shared() { self->last_proxy_fence = ++cluster->clock; }

u32 shared_base() { return kSharedBase; }

void load_shared(void* value, u32 address, int bytes, int alignment) {
  for (int done = 0; done < bytes; done += alignment) {
    const char* from = access_shared(address + done, alignment, false, "a shared load");
    std::memcpy(static_cast<char*>(value) + done, from, alignment);
  }
}

void store_shared(u32 address, const void* value, int bytes, int alignment) {
  for (int done = 0; done < bytes; done += alignment) {
    char* to = access_shared(address + done, alignment, true, "a shared store");
    std::memcpy(to, static_cast<const char*>(value) + done, alignment);
  }
}

void load_matrices(u32* registers, u32 address, bool transposed) {
  std::array<std::uint16_t, 8> halves{};
  Matrices operands{halves.data(), address, transposed};
  gather("ldmatrix", &operands, move_matrices<false>);
  std::memcpy(registers, halves.data(), sizeof halves);
}

void store_matrices(u32 address, const u32* registers, bool transposed) {
  std::array<std::uint16_t, 8> halves{};
  std::memcpy(halves.data(), registers, sizeof halves);
  Matrices operands{halves.data(), address, transposed};
  gather("stmatrix", &operands, move_matrices<true>);
}

void copy_async(u32 destination, const void* source, int bytes, int size) {
  if (bytes < 0 || bytes > size) fail("cp.async cannot read %d bytes", bytes);
  if (reinterpret_cast<std::uintptr_t>(source) % size != 0) fail("cp.async from %p, which is misaligned", source);
  if (bytes != 0) check_access(source, bytes, size, false);
  Block& block = *self->block;
  begin_async_write(block, destination, size, "cp.async");
  self->copies.open.emplace_back([&block, destination, source, bytes, size] {
    std::memset(&block.shared[destination], 0, size);
    if (bytes != 0) std::memcpy(&block.shared[destination], source, bytes);
    end_async_write(block, destination, size);
    access_shared(destination, size, true, "cp.async");
  });
}

void copy_async_commit() { self->copies.commit(); }
void copy_async_wait(int pending) { self->copies.wait(pending); }

}  // namespace twin

// The hooks that g++'s sanitizers call, here in place of their own libraries.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
#define TWIN_ACCESS_HOOKS(bytes)                                                               \
  void __asan_load##bytes##_noabort(void* at) { twin::check_access(at, bytes, bytes, false); } \
  void __asan_store##bytes##_noabort(void* at) { twin::check_access(at, bytes, bytes, true); }
TWIN_ACCESS_HOOKS(1)
TWIN_ACCESS_HOOKS(2)
TWIN_ACCESS_HOOKS(4)
TWIN_ACCESS_HOOKS(8)
TWIN_ACCESS_HOOKS(16)

void __asan_loadN_noabort(void* at, std::size_t bytes) { twin::check_access(at, bytes, bytes % 16 ? 1 : 16, false); }
void __asan_storeN_noabort(void* at, std::size_t bytes) { twin::check_access(at, bytes, bytes % 16 ? 1 : 16, true); }
void __asan_handle_no_return() {}
void __ubsan_handle_out_of_bounds(void* /*site*/, std::ptrdiff_t index) {
  twin::fail("index %td is outside its array", index);
}
void __ubsan_handle_divrem_overflow(void* /*site*/, void* /*a*/, void* /*b*/) {
  twin::fail("an integer division by zero");
}
}
// NOLINTEND(bugprone-reserved-identifier)
