// Collectives on device tensors. gloo does the sending, on host aliases, and is waited for at once.
// To the checks, a collective is one more kernel on the current stream.
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

#include "arguments.h"
#include "device.h"
#include "memory.h"
#include "streams.h"

namespace sim {
namespace {

// Each writes its first argument and reads the others.
constexpr const char* kCollectives[] = {
    "allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_",
    "allreduce_", "allreduce_coalesced_",
    "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_",
    "barrier", "broadcast_", "gather_", "reduce_", "scatter_",
};

struct FinishedWork : c10d::Work {
  explicit FinishedWork(c10::IValue outputs) : outputs(std::move(outputs)) {}

  bool wait(std::chrono::milliseconds) override { return true; }
  bool isCompleted() override { return true; }

  // DDP reads its buckets from here.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(outputs.type());
    future->markCompleted(outputs);
    return future;
  }

  c10::IValue outputs;
};

void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  // Without a device tensor, the group decides: gloo takes it, and simccl refuses as NCCL does.
  if (!keys.has(c10::DispatchKey::PrivateUse1)) {
    return op.redispatchBoxed(keys.remove(c10::DispatchKey::BackendSelect), stack);
  }
  const std::string& name = op.schema().name();
  const bool is_barrier = name == "c10d::barrier";
  const size_t first = stack->size() - op.schema().arguments().size();
  const c10::IValue outputs = (*stack)[first];

  std::vector<at::Tensor> alive;  // an alias does not own its memory
  size_t largest = 0;
  for (size_t i = first; i < stack->size(); i++) {
    map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.device().type() == kDeviceType, "Tensors must be on the device: ", name);
      TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous: ", name);
      if (!is_barrier) note_access(tensor, name, /*writes=*/i == first);
      largest = std::max(largest, tensor.nbytes());
      alive.push_back(tensor);
      return host_alias(tensor, /*writes=*/true);  // NCCL asks for a writable pointer even to read
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), stack);

  // The caller must see neither gloo's work nor the aliases.
  stack->back().toCustomClass<c10d::Work>()->wait();
  stack->back() = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<FinishedWork>(outputs));
  if (op.schema().returns().size() == 2) (*stack)[stack->size() - 2] = outputs;

  report("comm", c10::str(name, "@", current_stream(), " ", largest));
  if (is_barrier) sync_host("barrier");
}

}  // namespace

// BackendSelect comes before any device's kernel, which stays free to find the group's backend.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (const char* name : kCollectives) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

}  // namespace sim
