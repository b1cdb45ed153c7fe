"""verl's real FSDP engine on CPU ranks. Only its view of the device is replaced."""

import contextlib
import importlib.util
import types

import torch

from .common import make_gloo_average, version


class _DeviceId(str):
    """verl passes the id to `.to()`, and also writes it after "cpu:"."""

    def __format__(self, spec):
        return "0"


# What verl asks of `torch.cuda`.
DEVICE = types.SimpleNamespace(
    current_device=lambda: _DeviceId("cpu"),
    is_available=lambda: False,
    empty_cache=lambda: None,
    synchronize=lambda *args: None,
    manual_seed=torch.manual_seed,
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
    memory_allocated=lambda: 0,
    memory_reserved=lambda: 0,
    max_memory_allocated=lambda: 0,
    max_memory_reserved=lambda: 0,
    mem_get_info=lambda: (0, 0),
)


def install():
    """Call before importing the engine."""
    if importlib.util.find_spec("verl.plugin") and importlib.util.find_spec("verl.plugin.platform"):
        from verl.plugin.platform import set_platform
        from verl.plugin.platform.platform_cuda import PlatformCUDA

        class Cpu(PlatformCUDA):
            device_name, device_module = "cpu", DEVICE
            current_device = staticmethod(DEVICE.current_device)
            empty_cache = staticmethod(DEVICE.empty_cache)

            def communication_backend_name(self):
                return "gloo"

        set_platform(Cpu())
    else:
        for name in (
            "current_device",
            "empty_cache",
            "memory_allocated",
            "memory_reserved",
            "mem_get_info",
        ):
            setattr(torch.cpu, name, getattr(DEVICE, name))


def build_engine(path, *, patched, strategy="fsdp2", dtype="fp32", model=None, **engine_options):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine.fsdp import transformer_impl

    if not patched:
        make_gloo_average()
    if strategy == "fsdp":
        _without_sync_module_states(transformer_impl)
    splits = engine_options.get("ulysses_sequence_parallel_size", 1) > 1
    model_config = HFModelConfig(
        path=str(path),
        external_lib="fsdpfix.auto" if patched else None,
        load_tokenizer=False,
        override_config={"attn_implementation": _flash_on_cpu() if splits else "sdpa"},
        use_remove_padding=splits,
        **{"lora_rank": 3, "lora_alpha": 6, "target_modules": "all-linear", **(model or {})},
    )
    engine_config = FSDPEngineConfig(
        strategy=strategy,
        model_dtype=dtype,
        mixed_precision={"param_dtype": dtype},
        use_torch_compile=False,
        use_remove_padding=splits,
        **engine_options,
    )
    optimizer_config = FSDPOptimizerConfig(
        lr=1e-2,
        clip_grad=0.1,
        weight_decay=0.0,
        total_training_steps=10,
        override_optimizer_config={"eps": 1e-3},
    )
    engine = transformer_impl.FSDPEngineWithLMHead(
        model_config, engine_config, optimizer_config, CheckpointConfig()
    )
    torch.manual_seed(0)
    engine.initialize()
    return engine


def _flash_on_cpu():
    """Ulysses wraps FlashAttention, which needs a GPU. This stands in for it, on one sequence."""
    from transformers import AttentionInterface
    from transformers.integrations import flash_attention
    from verl.models.transformers import monkey_patch

    def kernel(query, key, value, *args, softmax_scale=None, **unused):
        heads_first = (each.transpose(1, 2) for each in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_causal=True, scale=softmax_scale, enable_gqa=True
        ).transpose(1, 2)

    def all_to_all(outputs, inputs, group=None, async_op=False):
        received = torch.stack(outputs)
        torch.distributed.all_to_all_single(received, torch.stack(inputs), group=group)
        outputs[:] = received.unbind()

    if version("torch") < (2, 13):  # its gloo may take only one tensor
        torch.distributed.all_to_all = all_to_all
    monkey_patch._flash_attention_forward = kernel
    flash_attention.get_target_dtype = lambda *args: None
    AttentionInterface.register("stand_in", flash_attention.flash_attention_forward)
    return "stand_in"


def _without_sync_module_states(module):
    """FSDP1 syncs only on accelerators. So every rank loads the weights, under the same seed."""
    init = module.FSDP.__init__

    def cpu_init(self, *args, **kwargs):
        init(self, *args, **{**kwargs, "sync_module_states": False, "param_init_fn": None})

    module.FSDP.__init__ = cpu_init
    module.get_init_weight_context_manager = lambda **kwargs: contextlib.nullcontext


def train_step(engine, ids):
    """One optimizer step of two micro-batches, on next-token loss. Return the gradient norm."""
    from verl.utils import tensordict_utils

    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    positions = torch.arange(ids.size(1)).expand_as(ids)
    data = tensordict_utils.get_tensordict(
        {
            "input_ids": nested(ids),
            "position_ids": nested(positions),
            "loss_mask": nested(torch.ones_like(ids)),
        },
        {
            "temperature": 1.0,
            "use_remove_padding": engine.use_remove_padding,
            "use_dynamic_bsz": False,
            "micro_batch_size_per_gpu": 1,
            "max_response_len": ids.size(1),
        },
    )

    def loss(model_output, data, dp_group):
        return -model_output["log_probs"].values()[:-1].float().mean() / len(ids), {}

    with engine.train_mode(), _fp32_stays_fp32(engine):
        return engine.train_batch(data, loss)["metrics"].get("grad_norm")


@contextlib.contextmanager
def _fp32_stays_fp32(engine):
    """0.7.1 autocasts to bf16 whatever the config says, which would blur every comparison."""
    autocast = torch.autocast
    if engine.engine_config.model_dtype == "fp32":
        torch.autocast = lambda *args, **kwargs: autocast(*args, **{**kwargs, "enabled": False})
    try:
        yield
    finally:
        torch.autocast = autocast
