// What every part of the simulated device shares: its name, one lock, and the way to Python.
#pragma once

#include <c10/core/Device.h>

#include <mutex>
#include <string>

namespace sim {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice(kDeviceType, 0);

// The main thread and autograd's share all state.
inline std::recursive_mutex state_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

using Reporter = void (*)(const char* kind, const char* text);
inline Reporter reporter = nullptr;

// Takes the GIL, so never call it under `state_mutex`: a thread that has the GIL may be waiting.
inline void report(const char* kind, const std::string& text) {
  if (reporter) reporter(kind, text.c_str());
}

}  // namespace sim
