"""What the examples share: a tiny model, random text, and ranks that need no GPU."""

import os

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

ON_CPU = not torch.cuda.is_available()


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))


def lora_llama():
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return get_peft_model(llama(), config)


def tokens(rows, seed=0):
    return torch.randint(3, 64, (rows, 8), generator=torch.Generator().manual_seed(seed))


def join_ranks():
    """Return this rank's device."""
    if not dist.is_initialized():
        dist.init_process_group("gloo" if ON_CPU else "nccl")
    if ON_CPU:
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def let_accelerate_shard():
    """Without GPUs accelerate falls back to DDP. With them, this does nothing."""
    from accelerate import DistributedType, PartialState

    if ON_CPU:
        state = PartialState(cpu=True)
        state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")
