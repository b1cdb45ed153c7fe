// Pinned host memory, for CPU offload. Accesses to it are not checked.
#pragma once

#include <c10/core/Allocator.h>

namespace sim {

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

}  // namespace sim
