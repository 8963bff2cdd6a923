#include "runtime/timing.h"

#include <algorithm>
#include <cmath>

namespace epifuse {
namespace {

constexpr double kMostReplays = 1e6;
/// About what two events can tell apart.
constexpr double kResolution = 5e-7;

Owned create_event() {
  cu::Event event = nullptr;
  cu::check(cu::driver().event_create(&event, 0), "create an event");
  return {event, cu::driver().event_destroy};
}

Owned capture(cu::Stream stream, int calls, const std::function<void(int)>& queue) {
  const cu::Driver& driver = cu::driver();
  cu::check(driver.begin_capture(stream, cu::kCaptureRelaxed), "begin a capture");
  std::exception_ptr failure;
  try {
    for (int call = 0; call < calls; ++call) queue(call);
  } catch (...) {
    failure = std::current_exception();
  }
  cu::Graph handle = nullptr;
  const cu::Result ended = driver.end_capture(stream, &handle);
  const Owned graph(handle, driver.graph_destroy);
  if (failure) std::rethrow_exception(failure);
  cu::check(ended, "end a capture");

  cu::GraphExec replayable = nullptr;
  cu::check(driver.graph_instantiate(&replayable, graph.get(), 0), "instantiate a graph");
  return {replayable, driver.graph_exec_destroy};
}

}  // namespace

double seconds_on_device(cu::Stream stream, const std::function<void()>& queue) {
  const cu::Driver& driver = cu::driver();
  const Owned start = create_event();
  const Owned end = create_event();
  cu::check(driver.event_record(start.get(), stream), "record an event");
  queue();
  cu::check(driver.event_record(end.get(), stream), "record an event");
  cu::check(driver.event_synchronize(end.get()), "wait for the GPU");
  float milliseconds = 0;
  cu::check(driver.event_elapsed(&milliseconds, start.get(), end.get()), "read an event");
  return std::max(milliseconds * 1e-3, kResolution);
}

Replay::Replay(cu::Stream stream, int calls, const std::function<void(int)>& queue)
    : stream_(stream), calls_(calls), graph_(capture(stream, calls, queue)) {
  seconds_per_replay(1);  // the first replay uploads the graph
}

double Replay::sustain(double seconds) {
  const double replays = std::clamp(std::round(seconds / last_replay_seconds_), 1.0, kMostReplays);
  return seconds_per_replay(static_cast<int>(replays)) / calls_;
}

double Replay::seconds_per_replay(int replays) {
  const double seconds = seconds_on_device(stream_, [&] {
    for (int i = 0; i < replays; ++i) cu::check(cu::driver().graph_launch(graph_.get(), stream_), "replay a graph");
  });
  last_replay_seconds_ = seconds / replays;
  return last_replay_seconds_;
}

}  // namespace epifuse
