"""One training step of a large Llama on fake ranks: exact traffic and memory, and no arithmetic."""

import warnings
from dataclasses import dataclass

import peft
import torch
import transformers as hf

from fsdpfix.compat import fsdp2

from .collectives import count_collectives
from .memory import simulated_ranks, track_memory
from .ranks import run_alone

SHAPES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80},
}


@dataclass(frozen=True)
class Cost:
    collectives: int
    traffic: int
    peak: int


def simulate(shape, world, shard, *, tokens=512, rank=16, policy=True):
    """A bf16 base with fp32 all-linear LoRA and activation checkpointing; `policy` computes in bf16.

    The peak holds weights, gradients, buffers and activations, plus AdamW's two moments.
    """

    def step():
        sizes = {"num_attention_heads": SHAPES[shape]["hidden_size"] // 128, **SHAPES[shape]}
        config = hf.LlamaConfig(vocab_size=128256, num_key_value_heads=8, use_cache=False, **sizes)
        with torch.device("meta"):
            model = hf.LlamaForCausalLM(config).to(torch.bfloat16)
            model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
        with simulated_ranks(world) as mesh:
            _make_fake(model)
            dtypes = (torch.bfloat16, torch.float32) if policy else ()
            shard(model, {"mesh": mesh, "mp_policy": fsdp2.api().MixedPrecisionPolicy(*dtypes)})
            ids = torch.zeros(1, tokens, dtype=torch.long)
            mask = torch.zeros(1, 1, tokens, tokens, dtype=torch.bfloat16)
            batch = {"input_ids": ids, "labels": ids, "attention_mask": mask}
            trained = [p.to_local() for p in model.parameters() if p.requires_grad]
            moments = [torch.zeros_like(shard) for shard in trained * 2]
            with track_memory([*model.parameters(), *moments]) as memory:
                with torch.no_grad():
                    model(**batch)  # fills what is resident
                with count_collectives() as counts:
                    model(**batch).loss.backward()
            return Cost(counts.total, sum(counts.bytes.values()), memory.peak)

    return run_alone(step, timeout=1800)


def _make_fake(model):
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            empty = torch.empty(param.shape, dtype=param.dtype)
            setattr(module, name, torch.nn.Parameter(empty, param.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
