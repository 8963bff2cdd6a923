// Finds races on shared memory whether or not the order of this run makes them matter.
//
// Each warp counts epochs, which end wherever its lanes gather, and keeps a vector clock: the epochs of other warps
// that barriers have put in its past. What one lane learns counts for its warp, so some races pass; none is invented.
#pragma once

#include <array>
#include <vector>

#include "calls.h"

namespace twin {

struct Thread;

/// For each warp of the cluster, the first epoch that is not in the past.
using Clock = std::vector<u32>;

struct Touch {
  const Thread* thread = nullptr;
  u32 epoch = 0;
};

/// The last write of each of 16 bytes, and one of the reads since.
struct History {
  std::array<Touch, 16> writes;
  std::array<Touch, 16> reads;
};

/// Puts all that this thread has done or learnt into the past of whoever acquires `barrier` later.
void release(Clock& barrier);
void acquire(const Thread& thread, const Clock& barrier);

/// Fails unless the accesses that conflict with this thread's, of `bytes` from `first` on, are in its past.
void check_order(const History& history, u32 first, u32 bytes, bool write, const char* what);
void record(History& history, u32 first, u32 bytes, bool write);

}  // namespace twin
