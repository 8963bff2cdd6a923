// Timing work on the GPU without the host's share in it. All of this runs within a DeviceScope.
#pragma once

#include <functional>

#include "runtime/device.h"

namespace epifuse {

/// The seconds that the GPU takes for what `queue` puts on `stream`.
double seconds_on_device(cu::Stream stream, const std::function<void()>& queue);

/// Calls that are captured once in a CUDA graph, to be run again and again.
class Replay {
 public:
  /// Captures `queue(0)` to `queue(calls - 1)`, which put their work on `stream`, one from `create_stream`.
  Replay(cu::Stream stream, int calls, const std::function<void(int)>& queue);

  /// Replays back to back for about `seconds`, and once at least. Returns the mean seconds of one call.
  double sustain(double seconds);

 private:
  double seconds_per_replay(int replays);

  cu::Stream stream_;
  int calls_;
  Owned graph_;
  double last_replay_seconds_ = 0;
};

}  // namespace epifuse
