// The tensor memory accelerator.
#include "tma.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "machine.h"
#include "memory.h"

namespace twin {
namespace {

struct Transfer {
  TensorMap map;
  std::array<std::int64_t, 3> origin;
  u32 shared;

  [[nodiscard]] int row_bytes() const { return static_cast<int>(map.box[0] * map.element_bytes); }
  [[nodiscard]] int bytes() const { return row_bytes() * static_cast<int>(map.box[1] * map.box[2]); }

  /// Calls `visit(shared address, global address, bytes in bounds)` for every 16 bytes of the box.
  template <class Visit>
  void for_each_unit(Visit visit) const {
    const auto width = static_cast<std::int64_t>(map.sizes[0] * map.element_bytes);
    u32 address = shared;
    for (u32 row = 0; row < map.box[1] * map.box[2]; ++row) {
      const auto y = static_cast<std::uint64_t>(origin[1] + row % map.box[1]);
      const auto z = static_cast<std::uint64_t>(origin[2] + row / map.box[1]);
      for (int offset = 0; offset < row_bytes(); offset += 16, address += 16) {
        const std::int64_t x = origin[0] * map.element_bytes + offset;
        const bool inside = x >= 0 && x < width && y < map.sizes[1] && z < map.sizes[2];
        char* global = inside ? map.base + x + y * map.byte_strides[0] + z * map.byte_strides[1] : nullptr;
        visit(swizzled(address, map.swizzle_bytes), global, inside ? std::min<std::size_t>(16, width - x) : 0);
      }
    }
  }
};

Transfer describe(const Box& box, u32 shared) {
  check_map(box.map);
  Transfer transfer{.origin = {box.origin[0], box.origin[1], box.origin[2]}, .shared = shared};
  std::memcpy(&transfer.map, box.map, sizeof transfer.map);
  if (transfer.origin[0] * transfer.map.element_bytes % 16 != 0) {
    fail("a TMA box begins at column %d, which is no multiple of 16 bytes", box.origin[0]);
  }
  return transfer;
}

Transfer begin_transfer(const Box& box, u32 shared, bool store) {
  check_follows_previous_kernel();
  const Transfer transfer = describe(box, shared);
  const int period = static_cast<int>(8 * transfer.map.swizzle_bytes);
  check_shared_range(*self->block, shared, transfer.bytes(), period, "a TMA box");
  transfer.for_each_unit([&](u32 /*address*/, const char* global, std::size_t bytes) {
    if (bytes != 0) check_device_memory(global, bytes, store);
    if (store && bytes % 16 != 0) fail("a TMA store ends within 16 bytes, all of which the GPU may write");
  });
  return transfer;
}

/// To nearest, ties to even.
void round_to_tf32(char* unit) {
  std::array<u32, 4> words{};
  std::memcpy(words.data(), unit, 16);
  for (u32& word : words) {
    const bool nan = (word & 0x7FFFFFFFU) > 0x7F800000U;
    word = (nan ? 0x7FFFFFFFU : word + 0xFFF + (word >> 13 & 1)) & ~0x1FFFU;
  }
  std::memcpy(unit, words.data(), 16);
}

void begin_load(const Transfer& transfer, Block& to, u32 barrier) {
  Block& from = *self->block;
  complete_bytes(to, barrier, 0);
  begin_async_write(to, transfer.shared, transfer.bytes(), "a TMA load");
  ++from.loads_in_flight;
  ++to.loads_in_flight;
  cluster->loads.emplace_back([transfer, &from, &to, barrier] {
    transfer.for_each_unit([&](u32 address, const char* global, std::size_t bytes) {
      std::memset(&to.shared[address], 0, 16);
      if (bytes != 0) std::memcpy(&to.shared[address], global, bytes);
      if (transfer.map.tf32) round_to_tf32(&to.shared[address]);
    });
    end_async_write(to, transfer.shared, transfer.bytes());
    --from.loads_in_flight;
    --to.loads_in_flight;
    complete_bytes(to, barrier, transfer.bytes());
  });
}

}  // namespace

void validate(const TensorMap& map) {
  if (map.base == nullptr || reinterpret_cast<std::uintptr_t>(map.base) % 16 != 0) {
    fail("a tensor map's address, %p, must be a multiple of 16", static_cast<void*>(map.base));
  }
  for (const std::uint64_t size : map.sizes) {
    if (size == 0 || size > 1ULL << 32) fail("a tensor map cannot have a size of %" PRIu64, size);
  }
  for (const std::uint64_t stride : map.byte_strides) {
    if (stride % 16 != 0 || stride >= 1ULL << 40)
      fail("a tensor map cannot have a stride of %" PRIu64 " bytes", stride);
  }
  for (const u32 size : map.box) {
    if (size == 0 || size > 256) fail("a tensor map's box cannot have a size of %u", size);
  }
  const u32 row_bytes = map.box[0] * map.element_bytes;
  if (row_bytes % 16 != 0) fail("a tensor map's box has rows of %u bytes, no multiple of 16", row_bytes);
  // The driver also takes rows shorter than the swizzle, but does not document how they lie in shared memory.
  if (map.swizzle_bytes != 16 && row_bytes != map.swizzle_bytes) {
    fail("a tensor map's box has rows of %u bytes, and a swizzle of %u", row_bytes, map.swizzle_bytes);
  }
}

void check_map(const void* map) {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(map) - reinterpret_cast<std::uintptr_t>(cluster->parameters);
  if (offset >= cluster->launch->parameters.size()) fail("a tensor map has been copied out of the kernel's parameters");
  if (offset % 64 != 0 || std::memcmp(map, &TensorMap::kMagic, sizeof TensorMap::kMagic) != 0) {
    fail("the parameters hold no tensor map at offset %zu", offset);
  }
}

void tma_load(u32 destination, const Box& box, u32 barrier, int blocks) {
  const Transfer transfer = begin_transfer(box, destination, false);
  if (blocks == -1) return begin_load(transfer, *self->block, barrier);
  if (blocks == 0) fail("a multicast to no block");
  for (int rank = 0; blocks >> rank != 0; ++rank) {
    if ((blocks >> rank & 1) != 0) begin_load(transfer, peer(rank), barrier);
  }
}

// L2 is coherent, so a prefetch need not wait for the previous kernel.
void tma_prefetch(const Box& box) { describe(box, 0); }

void tma_store(const Box& box, u32 source) {
  if (std::ranges::min(box.origin) < 0)
    fail("a TMA store to (%d, %d, %d)", box.origin[0], box.origin[1], box.origin[2]);
  const Transfer transfer = begin_transfer(box, source, true);
  Block& block = *self->block;
  begin_async_read(block, source, transfer.bytes(), "a TMA store");
  self->stores.open.emplace_back([transfer, &block] {
    transfer.for_each_unit([&](u32 address, char* global, std::size_t bytes) {
      if (bytes != 0) std::memcpy(global, &block.shared[address], bytes);
    });
    end_async_read(block, transfer.shared, transfer.bytes());
  });
}

void tma_store_commit() { self->stores.commit(); }

void tma_store_wait(int pending) {
  yield();
  self->stores.wait(pending);
}

}  // namespace twin
