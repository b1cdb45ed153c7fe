#include "streams.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device.h"
#include "memory.h"

namespace sim {
namespace {

using Clock = std::array<int64_t, kStreams>;

Clock stream_clocks[kStreams];
Clock host_clock;  // what the host has waited for, and so what all later work follows
int streams_made = 0;
thread_local int this_threads_stream = 0;

void advance(Clock& clock, const Clock& to) {
  for (int i = 0; i < kStreams; i++) clock[i] = std::max(clock[i], to[i]);
}

void sync_host_with(const Clock& clock, const std::string& why) {
  {
    Lock lock(state_mutex);
    advance(host_clock, clock);
  }
  report("sync", why);
}

c10::Stream stream_with_id(int id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

// torch's interface to streams and events. An event is a copy of its stream's clock.
struct Streams : c10::impl::DeviceGuardImplInterface {
  // Each process sees one device.
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return stream_with_id(current_stream()); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream_with_id(0); }
  c10::Stream getNewStream(c10::Device, int /*priority*/) const override {
    Lock lock(state_mutex);
    return stream_with_id(1 + streams_made++ % (kStreams - 1));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_with_id(std::exchange(this_threads_stream, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    Lock lock(state_mutex);
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = stream_clocks[stream.id()];
  }
  void block(void* event, const c10::Stream& stream) const override {
    Lock lock(state_mutex);
    if (event) advance(stream_clocks[stream.id()], *static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }

  void synchronizeStream(const c10::Stream& stream) const override {
    sync_host_with(stream_clocks[stream.id()], "stream");
  }
  void synchronizeEvent(void* event) const override {
    if (event) sync_host_with(*static_cast<Clock*>(event), "event");
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Clock all{};
    {
      Lock lock(state_mutex);
      for (const Clock& clock : stream_clocks) advance(all, clock);
    }
    sync_host_with(all, "device");
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream&) const override {
    delay_reuse(data.get());
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Streams);

}  // namespace

int current_stream() { return this_threads_stream; }

Access launch(const std::string& op) {
  const int stream = current_stream();
  advance(stream_clocks[stream], host_clock);
  return {stream, ++stream_clocks[stream][stream], op};
}

bool is_ordered_after(int stream, const Access& access) {
  return std::max(stream_clocks[stream][access.stream], host_clock[access.stream]) >= access.tick;
}

void sync_host(const std::string& why) { sync_host_with(stream_clocks[current_stream()], why); }

}  // namespace sim
