// What Python calls, through ctypes.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/csrc/autograd/engine.h>

#include "device.h"
#include "memory.h"
#include "pinned.h"

namespace sim {
namespace {

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  at::Device getDeviceFromPtr(void*) const override { return kDevice; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// Autograd looks for devices once, at the first backward. If that ran before this device was there,
// even in the process that this one was forked from, it must look again. Deriving from the engine
// gives access to its protected members.
struct Autograd : torch::autograd::Engine {
  static void start_device_thread() {
    Engine& engine = get_default_engine();
    engine.initialize_device_threads_pool();
    if ((engine.*&Autograd::device_ready_queues_).empty()) {
      (engine.*&Autograd::start_device_threads)();
    }
  }
};

}  // namespace
}  // namespace sim

extern "C" {

void sim_start(sim::Reporter reporter) {
  sim::reporter = reporter;
  c10::SetAllocator(sim::kDeviceType, sim::device_allocator());
  at::RegisterPrivateUse1HooksInterface(new sim::Hooks);
  sim::Autograd::start_device_thread();
}

int64_t sim_used() { return sim::bytes_used(); }
int64_t sim_read_peak() { return sim::read_peak(); }
void sim_set_limit(int64_t bytes) { sim::set_limit(bytes); }
int64_t sim_peak() { return sim::take_peak(); }
}
