"""Models that transformers shards while it loads them, and one process that trains alike."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from scenarios import models

from . import device

needs_transformers = pytest.mark.skipif(
    not hasattr(hf.PreTrainedModel, "is_distributed_loading_by_transformers"),
    reason="needs a transformers that shards while it loads",
)

LINEARS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
# Each is for 4 ranks.
SIZES = {
    "fsdp": {"fsdp_size": 4},
    "hybrid": {"dp_replicate_size": 2, "fsdp_size": 2},
    "tp2": {"fsdp_size": 2, "tp_size": 2},
    "tp4": {"tp_size": 4},
    "ep2": {"fsdp_size": 4, "ep_size": 2},
    "ep4": {"fsdp_size": 4, "ep_size": 4},
    "tp2-ep2": {"fsdp_size": 2, "tp_size": 2, "ep_size": 2},
    "tp2-ep4": {"fsdp_size": 2, "tp_size": 2, "ep_size": 4},
    "hybrid-ep2": {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2},
}


def llama(**options):
    return models.llama(**{"num_attention_heads": 4, "num_key_value_heads": 4, **options})


def moe(**options):
    sizes = models.SIZES | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
    sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = hf.Qwen3MoeConfig(initializer_range=0.1, eos_token_id=None, **sizes | options)
    return hf.Qwen3MoeForCausalLM(config)


def saved(build, folder):
    torch.manual_seed(0)
    build().save_pretrained(folder)
    return str(folder)


def lora_config(experts=False, **options):
    targets = {"target_modules": list(LINEARS[:4] if experts else LINEARS)}
    targets |= {"target_parameters": list(EXPERTS)} if experts else {}
    return peft.LoraConfig(**{"r": 3, "init_lora_weights": False} | targets | options)


def distributed_config(layout, **options):
    from transformers.distributed import DistributedConfig

    return DistributedConfig(**SIZES[layout] | options)


def load(folder, layout=None, **options):
    """Without a layout, the whole model."""
    if layout is None:
        return hf.AutoModelForCausalLM.from_pretrained(folder).to(device()).train()
    config = distributed_config(layout, **options)
    return hf.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()


def batches(layout):
    """The numbers of all the batches of a step, and of this rank's."""
    share = SIZES[layout].get("tp_size", 1)
    return range(dist.get_world_size() // share), dist.get_rank() // share
