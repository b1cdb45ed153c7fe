"""One training step of a large Llama on fake ranks: exact traffic and memory, and no arithmetic."""

import warnings
from dataclasses import dataclass

import peft
import torch
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh

from fsdpfix.compat import fsdp2
from fsdpfix.compat.fake_tensors import fake_ranks
from fsdpfix.tools.plan.step import recording, train

from .collectives import count_collectives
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


def simulate(shape, world, shard, *, tokens=512, rank=16, policy=True, **options):
    """A bf16 base, fp32 all-linear LoRA, activation checkpointing; `policy` computes in bf16.

    The peak is counted as in `fsdpfix plan`, but `shard` may be any function.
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
        dtypes = (torch.bfloat16, torch.float32) if policy else ()
        with fake_ranks(world):
            mp_policy = fsdp2.api().MixedPrecisionPolicy(*dtypes)
            shard(
                model,
                {"mesh": init_device_mesh("cpu", (world,)), "mp_policy": mp_policy},
                **options,
            )
            with recording(model) as recorder:
                if options.get("resident"):
                    with torch.no_grad():  # the first pass fills what is resident
                        model(input_ids=torch.ones(1, 1, dtype=torch.long))
                with count_collectives() as counts:
                    train(model, recorder, (1, tokens))
        peak = max(parts.total() for parts in recorder.record().peaks.values())
        return Cost(counts.total, sum(counts.bytes.values()), peak)

    return run_alone(step, timeout=1800)
