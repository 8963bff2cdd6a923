#include "export/runs.h"

namespace epifuse::aot {

void Runs::add(std::int64_t x, std::int64_t value) {
  std::int64_t rise = 0;
  if (!runs_.empty() && !__builtin_sub_overflow(value, runs_.back().value, &rise)) {
    Run& last = runs_.back();
    const std::int64_t distance = x - last.first;
    if (rise % distance == 0 && (!last_has_slope_ || rise / distance == last.slope)) {
      last.slope = rise / distance;
      last_has_slope_ = true;
      return;
    }
  }
  runs_.push_back({x, value, 0});
  last_has_slope_ = false;
}

}  // namespace epifuse::aot
