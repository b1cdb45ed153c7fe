// Kernels run at once, so streams order nothing. They record what a real device would guarantee:
// each has a vector clock, which says how much of every stream's work is sure to be done.
#pragma once

#include <array>
#include <string>

namespace sim {

constexpr int kStreams = 128;  // handed out in turn, as from CUDA's pool; 0 is the compute stream

// One kernel's read or write of one block of memory.
struct Access {
  int stream;
  int64_t tick;
  std::string op;

  std::string describe() const { return op + " on stream " + std::to_string(stream); }
};

int current_stream();

// Queues `op` on the current stream. Needs `state_mutex`.
Access launch(const std::string& op);

// Whether work that is queued on `stream` now is sure to follow `access`. Needs `state_mutex`.
bool is_ordered_after(int stream, const Access& access);

// The host waits for the current stream.
void sync_host(const std::string& why);

}  // namespace sim
