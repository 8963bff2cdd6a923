// Checked access to shared and global memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "machine.h"

namespace twin {

/// Kernels may touch only the host memory that has been declared to be the device's.
void add_device_memory(const void* start, std::size_t bytes, bool writable);
void remove_device_memory(const void* start);

/// Fails unless the bytes are the device's.
void check_device_memory(const void* start, std::size_t bytes, bool write);
/// Fails unless this thread has waited for the previous kernel, or need not.
void check_follows_previous_kernel();

void check_shared_range(const Block& block, u32 address, int bytes, int alignment, const char* what);

// TMA, wgmma and cp.async hold their shared memory from issue to completion, and no one else may disturb it.
void begin_async_read(Block& block, u32 address, int bytes, const char* what);
void end_async_read(Block& block, u32 address, int bytes);
void begin_async_write(Block& block, u32 address, int bytes, const char* what);
void end_async_write(Block& block, u32 address, int bytes);

/// Where byte `address` of a tile lies when its rows of `span` bytes are swizzled. A span of 16 is no swizzle.
constexpr u32 swizzled(u32 address, u32 span) { return address ^ (address >> 3 & (span - 16)); }

}  // namespace twin
