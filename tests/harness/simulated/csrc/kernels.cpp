// A computation runs as a CPU kernel between copies to and from the host. So it is the copies that
// see its reads and writes.
#include <ATen/native/CPUFallback.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <set>

#include "arguments.h"
#include "memory.h"
#include "streams.h"

namespace sim {
namespace {

// The host needs their result, or its size.
const std::set<std::string> kSyncingOps = {"aten::_local_scalar_dense", "aten::equal",
                                           "aten::nonzero", "aten::masked_select"};

// The operator that the copies on this thread belong to. Those copies are not host syncs.
thread_local const std::string* running_op = nullptr;

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (!source.numel()) return target;
  const std::string op = running_op ? *running_op : "copy_";
  note_access(source, op, /*writes=*/false);
  note_access(target, op, /*writes=*/true);
  host_alias(target, /*writes=*/true).copy_(host_alias(source, /*writes=*/false));
  if (!running_op && !non_blocking && source.device().type() != target.device().type()) {
    sync_host(source.is_cpu() ? "blocking copy to the device" : "copy to the host");
  }
  return target;
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  target.resize_(source.sizes());
  return copy_from(source, target, /*non_blocking=*/false);
}

// Unlike a copy, a fill may write to an expanded tensor.
at::Tensor& fill(at::Tensor& tensor, const at::Scalar& value) {
  note_access(tensor, "aten::fill_", /*writes=*/true);
  if (tensor.numel()) host_alias(tensor, /*writes=*/true).fill_(value);
  return tensor;
}

at::Tensor& zero(at::Tensor& tensor) { return fill(tensor, 0); }

// Refuses CPU tensors where CUDA does: all but scalars and indices. Returns whether one of the
// indices is a mask, whose count the host must wait for.
bool check_arguments(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  const size_t count = schema.arguments().size();
  bool has_mask = false;
  for (size_t i = 0; i < count; i++) {
    const bool is_index = schema.arguments()[i].name() == "indices";
    c10::IValue argument = stack[stack.size() - count + i];
    map_tensors(argument, [&](const at::Tensor& tensor) {
      TORCH_CHECK(!tensor.is_cpu() || !tensor.dim() || is_index,
                  "Expected all tensors to be on the same device, but ", schema.name(),
                  " found sim:0 and cpu");
      has_mask |= is_index && tensor.scalar_type() == at::kBool;
      return tensor;
    });
  }
  return has_mask;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  const bool has_mask = check_arguments(op.schema(), *stack);
  {
    const std::string* outer = std::exchange(running_op, &name);
    const auto restore = c10::make_scope_exit([&] { running_op = outer; });
    at::native::cpu_fallback(op, stack);
  }
  if (has_mask || kSyncingOps.contains(name)) sync_host(name);
}

// As CUDA's `foreach` kernels, this writes without asking for the buffer, and so leaves a
// copy-on-write mark on. Only some of them then move the version counter.
template <bool kMovesVersion>
void write_unasked(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  check_arguments(schema, *stack);
  std::vector<at::Tensor> kept, written;  // an alias does not own its memory
  const size_t count = schema.arguments().size();
  for (size_t i = 0; i < count; i++) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    const bool writes = alias && alias->isWrite();
    map_tensors((*stack)[stack->size() - count + i], [&](const at::Tensor& tensor) {
      if (tensor.is_cpu()) return tensor;
      (writes ? written : kept).push_back(tensor);
      if (tensor.numel()) note_access(tensor, schema.name(), writes);
      return host_alias(tensor, /*writes=*/false);
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (const at::Tensor& tensor : written) {
    if (kMovesVersion) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("fill_.Scalar", fill);
  library.impl("zero_", zero);
  for (const char* name :
       {"_foreach_add_.List", "_foreach_add_.Scalar", "_foreach_sub_.List", "_foreach_mul_.Scalar",
        "_foreach_mul_.Tensor", "_foreach_div_.Scalar", "_foreach_lerp_.Scalar",
        "_foreach_addcdiv_.ScalarList"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&write_unasked<true>>());
  }
  for (const char* name : {"_foreach_zero_", "_amp_foreach_non_finite_check_and_unscale_",
                           "_fused_adam_", "_fused_adamw_", "_fused_sgd_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&write_unasked<false>>());
  }
  // These have a kernel for all devices, which knows only the real ones.
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// On a device that it does not know, bitsandbytes tries and fails to compile these at every call.
TORCH_LIBRARY_IMPL(bitsandbytes, PrivateUse1, library) {
  for (const char* name : {"quantize_4bit", "dequantize_4bit", "quantize_blockwise",
                           "dequantize_blockwise"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

}  // namespace sim
