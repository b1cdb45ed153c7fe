"""Driving Trainer and its subclasses on CPU ranks, and in one process."""

import os

import torch
import torch.distributed as dist
from scenarios import models

from .common import let_accelerate_shard, version

BATCH = 4  # over all ranks


def arguments(cls, folder, fsdp, fsdp_config=None, **options):
    """`fsdp` is 1, 2 or None. Without a process group, the same batches in one process."""
    world = dist.get_world_size() if dist.is_initialized() else 1
    options = {
        "output_dir": str(folder),
        "use_cpu": True,
        "per_device_train_batch_size": BATCH // world,
        "per_device_eval_batch_size": BATCH // world,
        "max_steps": 3,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,  # keeps rounding noise from being amplified
        "optim": "adamw_torch",
        "max_grad_norm": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **options,
    }
    if world == 1:
        return cls(**options)
    os.environ.update(LOCAL_WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1")
    config = {
        "sync_module_states": False,
        "cpu_ram_efficient_loading": False,
        **(fsdp_config or {}),
    }
    if fsdp is None:
        args = cls(**options)
    elif version("transformers") >= (5,):
        args = cls(fsdp=True, fsdp_config={"version": fsdp, **config}, **options)
    else:
        os.environ.update(FSDP_VERSION=str(fsdp), FSDP_STATE_DICT_TYPE="FULL_STATE_DICT")
        if fsdp == 2:
            os.environ["FSDP_RESHARD_AFTER_FORWARD"] = "true"
        args = cls(fsdp="full_shard auto_wrap", fsdp_config=config, **options)
    let_accelerate_shard()
    return args


def rows(count=12):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, models.VOCAB, (count, 8), generator=generator)
    labels = ids.clone()
    labels[:, 0] = -100  # or transformers 4 scales the loss differently on ranks
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def grad_norms(trainer):
    return [float(row["grad_norm"]) for row in trainer.state.log_history if "grad_norm" in row]
