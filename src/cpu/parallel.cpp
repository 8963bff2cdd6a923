#include "cpu/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "ir/types.h"

namespace epifuse::cpu {
namespace {

std::int64_t usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::thread::hardware_concurrency();
}

}  // namespace

void parallel_for(std::int64_t count, std::int64_t grain, const std::function<void(std::int64_t, std::int64_t)>& body) {
  std::atomic<std::int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (std::int64_t begin = next.fetch_add(grain); begin < count && !failed; begin = next.fetch_add(grain)) {
        body(begin, std::min(begin + grain, count));
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };

  const std::int64_t workers = count > grain ? std::min(ceil_div(count, grain), usable_cores()) : 1;
  std::vector<std::jthread> threads;
  for (std::int64_t worker = 1; worker < workers; ++worker) {
    try {
      threads.emplace_back(work);
    } catch (const std::system_error&) {
      break;  // The process may start no more; those that did start share the work.
    }
  }
  work();
  threads.clear();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace epifuse::cpu
