#include "pinned.h"

#include <map>

#include "device.h"

namespace sim {
namespace {

// As with CUDA's, the deleter's context is not the data pointer. That is why torch cannot mark
// pinned memory copy-on-write.
constexpr size_t kHeader = 64;

std::map<const char*, size_t> pinned_sizes;

void free_pinned(void* context) {
  Lock lock(state_mutex);
  pinned_sizes.erase(static_cast<char*>(context) + kHeader);
  free(context);
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto* context = static_cast<char*>(aligned_alloc(kHeader, (bytes / kHeader + 2) * kHeader));
    Lock lock(state_mutex);
    pinned_sizes[context + kHeader] = bytes;
    return {context + kHeader, context, free_pinned, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};

}  // namespace

c10::Allocator* pinned_allocator() {
  static PinnedAllocator allocator;
  return &allocator;
}

bool is_pinned(const void* data) {
  Lock lock(state_mutex);
  const auto* address = static_cast<const char*>(data);
  const auto next = pinned_sizes.upper_bound(address);
  if (next == pinned_sizes.begin()) return false;
  const auto& [start, bytes] = *std::prev(next);
  return address <= start + bytes;
}

}  // namespace sim
