#include "ir/tracer/aliases.h"

#include <algorithm>
#include <numeric>

namespace epifuse::tracer {
namespace {

bool disjoint(const Cut& a, const Cut& b) {
  if (a.of != b.of || a.dim != b.dim) return false;
  const auto last = [](const Cut& cut) { return cut.start + (cut.count - 1) * cut.step; };
  return last(a) < b.start || last(b) < a.start || (a.start - b.start) % std::gcd(a.step, b.step) != 0;
}

}  // namespace

void Memory::narrow(const Cut& cut) {
  // Forgetting a cut can only refuse more, and it keeps a long chain of slices linear.
  constexpr std::size_t kMostCuts = 4;
  if (cuts.size() < kMostCuts) cuts.push_back(cut);
}

void Aliases::overwrite(const Memory& memory, Location where) {
  writes_.emplace(memory.owner, Write{memory.cuts, where});
}

std::optional<Location> Aliases::overwritten(const Memory& memory) const {
  for (auto [entry, end] = writes_.equal_range(memory.owner); entry != end; ++entry) {
    const Write& write = entry->second;
    if (std::ranges::find_first_of(write.cuts, memory.cuts, disjoint) == write.cuts.end()) return write.where;
  }
  return std::nullopt;
}

}  // namespace epifuse::tracer
