// Loops over all cores. Threads last for one loop only, so a forked child misses none.
#pragma once

#include <cstdint>
#include <functional>

namespace epifuse::cpu {

/// Calls `body(begin, end)` on pieces of [0, count), each of `grain` items but for the last. The pieces do not depend
/// on the number of cores, and a single one starts no thread. Rethrows the first exception of any piece.
void parallel_for(std::int64_t count, std::int64_t grain, const std::function<void(std::int64_t, std::int64_t)>& body);

}  // namespace epifuse::cpu
