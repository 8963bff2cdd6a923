#include "race.h"

#include <algorithm>

#include "machine.h"

namespace twin {
namespace {

void merge(Clock& into, const Clock& from) {
  into.resize(std::max(into.size(), from.size()));
  for (std::size_t warp = 0; warp < from.size(); ++warp) into[warp] = std::max(into[warp], from[warp]);
}

bool is_past(const Touch& touch) {
  return touch.thread == nullptr || touch.thread == self || touch.epoch < self->warp->clock[touch.thread->warp->number];
}

[[noreturn]] void report(const Touch& touch, const char* what, const char* other) {
  fail("%s races with a %s by warp %d, lane %d: no barrier lies between them", what, other,
       touch.thread->index / kLanes, touch.thread->lane());
}

}  // namespace

void release(Clock& barrier) {
  ++self->warp->epoch();
  merge(barrier, self->warp->clock);
}

void acquire(const Thread& thread, const Clock& barrier) { merge(thread.warp->clock, barrier); }

void check_order(const History& history, u32 first, u32 bytes, bool write, const char* what) {
  for (u32 byte = first; byte < first + bytes; ++byte) {
    if (!is_past(history.writes[byte])) report(history.writes[byte], what, "write");
    if (write && !is_past(history.reads[byte])) report(history.reads[byte], what, "read");
  }
}

void record(History& history, u32 first, u32 bytes, bool write) {
  const Touch touch{self, self->warp->epoch()};
  // Of reads that are not ordered, either may be the one that a write will race with.
  if (!write && !is_past(history.reads[first]) && chance() % 2 == 0) return;
  std::fill_n((write ? history.writes : history.reads).begin() + first, bytes, touch);
}

}  // namespace twin
