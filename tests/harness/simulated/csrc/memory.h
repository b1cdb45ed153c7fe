// Device memory is host memory that remembers who touched it.
#pragma once

#include <ATen/core/Tensor.h>

namespace sim {

c10::Allocator* device_allocator();
void resize_storage(const c10::Storage& storage, size_t bytes);

int64_t bytes_used();
int64_t take_peak();
int64_t read_peak();
void set_limit(int64_t bytes);  // an allocation past it fails

// Reports a race unless `op`, on the current stream, follows every access that it conflicts with.
// A storage counts as a whole, whichever part of it the tensor views.
void note_access(const at::Tensor& tensor, const std::string& op, bool writes);

// `record_stream`: the allocator itself will wait before it reuses this block.
void delay_reuse(const void* data);

// A CPU tensor on the same memory, for CPU kernels and gloo. Asking to write clears a
// copy-on-write mark, as a real kernel's request for the pointer does.
at::Tensor host_alias(const at::Tensor& tensor, bool writes);

}  // namespace sim
