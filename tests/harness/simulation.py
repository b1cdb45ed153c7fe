"""One training step of a large Llama on fake ranks: exact traffic and memory, and no arithmetic."""

import warnings
from dataclasses import dataclass

import peft
import torch
import torch.distributed as dist
import transformers as hf
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from fsdpfix.compat import fsdp2, tensors

from .collectives import count_collectives
from .memory import track_memory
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
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
        dtypes = (torch.bfloat16, torch.float32) if policy else ()
        mesh = init_device_mesh("cpu", (world,))
        shard(
            model, {"mesh": mesh, "mp_policy": fsdp2.api().MixedPrecisionPolicy(*dtypes)}, **options
        )
        with FakeTensorMode(allow_non_fake_inputs=True):
            _make_fake(model)
            ids = torch.zeros(1, tokens, dtype=torch.long)
            mask = torch.zeros(1, 1, tokens, tokens, dtype=torch.bfloat16)
            batch = {"input_ids": ids, "labels": ids, "attention_mask": mask}
            trained = [tensors.local(p).detach() for p in model.parameters() if p.requires_grad]
            moments = [torch.zeros_like(shard) for shard in trained * 2]
            with track_memory([*model.parameters(), *moments]) as memory:
                if options.get("resident"):
                    with torch.no_grad():
                        model(**batch)  # the first pass fills what is resident
                with count_collectives() as counts:
                    model(**batch).loss.backward()
            return Cost(counts.total, sum(counts.bytes.values()), memory.peak)

    return run_alone(step, timeout=1800)


def _make_fake(model):
    """Replace what is on meta by CPU tensors that take no memory either."""
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            empty = torch.empty(tensors.local(param).shape, dtype=param.dtype)
            is_shard = tensors.is_dtensor(param)
            shard = type(param)(empty, param._spec, requires_grad=False) if is_shard else empty
            setattr(module, name, torch.nn.Parameter(shard, param.requires_grad))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
