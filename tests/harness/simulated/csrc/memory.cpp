#include "memory.h"

#include <ATen/ops/from_blob.h>

#include <map>

#include "device.h"
#include "streams.h"

namespace sim {
namespace {

constexpr size_t kAlignment = 64;
constexpr int kPoison = 0xff;  // NaN in every float type, so stale or unset memory shows

struct Block {
  size_t bytes;
  int stream;  // as in CUDA's caching allocator, a freed block returns to this stream's pool
  std::optional<Access> last_write;
  std::map<int, Access> reads;  // each stream's latest since that write
  bool reuse_delayed = false;
};

std::map<const void*, Block> blocks;
int64_t used = 0, peak = 0, limit = INT64_MAX;

// Work on other streams that may still be using memory which is back in this stream's pool.
std::vector<Access> unfinished_in_pool[kStreams];

void free_block(void* data) {
  if (!data) return;
  Lock lock(state_mutex);
  const Block block = std::move(blocks.extract(data).mapped());
  used -= block.bytes;
  const auto keep_if_unfinished = [&](const Access& access) {
    if (!block.reuse_delayed && !is_ordered_after(block.stream, access)) {
      unfinished_in_pool[block.stream].push_back(access);
    }
  };
  if (block.last_write) keep_if_unfinished(*block.last_write);
  for (const auto& [stream, read] : block.reads) keep_if_unfinished(read);
  memset(data, kPoison, block.bytes);
  free(data);
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, nullptr, free_block, kDevice};
    TORCH_CHECK_WITH(OutOfMemoryError, bytes_used() + int64_t(bytes) <= limit, "sim: out of memory.");
    void* data = aligned_alloc(kAlignment, (bytes + kAlignment - 1) / kAlignment * kAlignment);
    memset(data, kPoison, bytes);
    const int stream = current_stream();
    std::vector<Access> unfinished;
    {
      Lock lock(state_mutex);
      blocks[data] = Block{bytes, stream};
      peak = std::max(peak, used += bytes);
      // A real allocator could hand out any block of the pool here.
      unfinished.swap(unfinished_in_pool[stream]);
      std::erase_if(unfinished, [&](const Access& old) { return is_ordered_after(stream, old); });
    }
    for (const Access& access : unfinished) {
      report("reuse", c10::str("stream ", stream, " may reuse memory before ", access.describe()));
    }
    return {data, data, free_block, kDevice};
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_block; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};

// A storage may be a slice of another, and so begin inside a block.
Block* block_around(const void* data) {
  auto found = blocks.upper_bound(data);
  if (found == blocks.begin()) return nullptr;
  --found;
  return data < static_cast<const char*>(found->first) + found->second.bytes ? &found->second : nullptr;
}

// Adds the access to the block's history, and describes each race that it is part of.
std::vector<std::string> add_access(Block& block, const Access& now, bool writes) {
  std::vector<std::string> races;
  if (block.last_write && !is_ordered_after(now.stream, *block.last_write)) {
    races.push_back(now.describe() + " is not ordered after the write by " +
                    block.last_write->describe());
  }
  if (!writes) {
    block.reads[now.stream] = now;
    return races;
  }
  for (const auto& [stream, read] : block.reads) {
    if (!is_ordered_after(now.stream, read)) {
      races.push_back(now.describe() + " writes before the read by " + read.describe());
    }
  }
  block.reads.clear();
  block.last_write = now;
  return races;
}

}  // namespace

c10::Allocator* device_allocator() {
  static DeviceAllocator allocator;
  return &allocator;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DataPtr data = device_allocator()->allocate(bytes);
  if (bytes && storage.nbytes() && storage.data()) {
    memcpy(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

int64_t bytes_used() {
  Lock lock(state_mutex);
  return used;
}

int64_t take_peak() {
  Lock lock(state_mutex);
  return std::exchange(peak, used);
}

int64_t read_peak() {
  Lock lock(state_mutex);
  return peak;
}

void set_limit(int64_t bytes) { limit = bytes; }

void note_access(const at::Tensor& tensor, const std::string& op, bool writes) {
  if (!tensor.defined() || tensor.device().type() != kDeviceType || !tensor.numel()) return;
  const void* data = tensor.storage().data();
  TORCH_CHECK(data && tensor.storage().nbytes(), "sim: ", op, " uses freed storage");
  std::vector<std::string> races;
  {
    Lock lock(state_mutex);
    if (Block* block = block_around(data)) races = add_access(*block, launch(op), writes);
  }
  for (const std::string& race : races) report("race", race);
}

void delay_reuse(const void* data) {
  Lock lock(state_mutex);
  if (Block* block = block_around(data)) block->reuse_delayed = true;
}

at::Tensor host_alias(const at::Tensor& tensor, bool writes) {
  if (tensor.device().type() != kDeviceType) return tensor;
  void* data = writes ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  return at::from_blob(data, tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()));
}

}  // namespace sim
