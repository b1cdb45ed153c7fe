"""Trainer on NCCL ranks trains, evaluates, saves and resumes as one process does."""

import os

import pytest
import torch
import torch.distributed as dist
from harness import BACKEND, is_installed, run_alone, run_ranks

pytest.importorskip("transformers", "5")

import peft
import transformers as hf
from safetensors.torch import load_file
from scenarios import models

import fsdpfix

from .common import distance, units

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not BACKEND.startswith("nccl"), reason="needs a GPU"),
]
FROM_RANK_0 = {"cpu_ram_efficient_loading": True, "sync_module_states": True}
FSDP1, OFFLOAD = {"version": 1, "use_orig_params": False}, {"cpu_offload": True} | FROM_RANK_0
BF16 = {"dtype": torch.bfloat16, "bf16": True}
RECOMPUTED = BF16 | {"gradient_checkpointing": True}
ACCUMULATED = {"gradient_accumulation_steps": 2}
# `fsdp` is Trainer's `fsdp_config`, and `patch` has the arguments of `patch`. Apart from `dtype`
# and `nf4`, the rest are Trainer's own.
CASES = {
    "fp32": {},
    "bf16-from-rank-0": RECOMPUTED | {"fsdp": FROM_RANK_0},
    "fp16-with-a-scaler": {"dtype": torch.float16, "fp16": True},
    "offload": {"fsdp": OFFLOAD},
    "qlora-from-rank-0": RECOMPUTED | {"fsdp": FROM_RANK_0, "nf4": True},
    "qlora-offload": BF16 | {"fsdp": OFFLOAD, "nf4": True},
    "paged-8-bit-adam": {"optim": "paged_adamw_8bit"},
    "liger": BF16 | {"use_liger_kernel": True},
    "torch-compile": {"torch_compile": True},
    "resident-accumulated": ACCUMULATED | {"patch": {"resident": True}},
    "compile": RECOMPUTED | {"patch": {"compile": True}},
    "compile-qlora": BF16 | {"nf4": True, "patch": {"compile": True}},
    "compile-liger": BF16 | {"use_liger_kernel": True, "patch": {"compile": True}},
    "reduce-overhead-accumulated": ACCUMULATED | {"patch": {"compile": "reduce-overhead"}},
    "fsdp1-bf16-from-rank-0": BF16 | {"fsdp": FSDP1 | FROM_RANK_0},
    "fsdp1-fp16-with-a-scaler": {"dtype": torch.float16, "fp16": True, "fsdp": FSDP1},
    "fsdp1-original-offload": {"fsdp": FSDP1 | OFFLOAD | {"use_orig_params": True}},
    "fsdp1-qlora-from-rank-0": RECOMPUTED | {"fsdp": FSDP1 | FROM_RANK_0, "nf4": True},
}


def adapted(folder, dtype, nf4):
    """The model, and its adapter's first values under their names in a file."""
    bits = nf4 and hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,
    )
    base = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=bits)
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model, start, generator = (
        peft.get_peft_model(base, config),
        {},
        torch.Generator().manual_seed(1),
    )
    for name, param in model.named_parameters():
        if param.requires_grad:
            value = 0.05 * torch.randn(param.shape, generator=generator)
            start[name.replace(".default", "")] = value
            if not param.is_meta:
                param.data.copy_(value)
    return model, start


def train(case, base, out):
    world, options = dist.get_world_size() if dist.is_initialized() else 1, dict(CASES[case])
    dtype, nf4 = options.pop("dtype", torch.float32), options.pop("nf4", None)
    fsdp, patch = options.pop("fsdp", {}), options.pop("patch", {})
    if world > 1:
        os.environ.update(LOCAL_WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1")
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        fsdpfix.patch(**patch)
        options |= {"fsdp": True, "fsdp_config": {"version": 2} | fsdp}
    else:
        options.pop("torch_compile", None)
    ids = torch.randint(3, models.VOCAB, (32, 32), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row.clone()} for row in ids]
    options |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_grad_norm": 0.5, "max_steps": 4}
    options |= {"save_steps": 2, "report_to": [], "disable_tqdm": True, "label_names": ["labels"]}
    for name, checkpoint in [("trained", None), ("resumed", str(out / "checkpoint-2"))][:world]:
        args = hf.TrainingArguments(str(out), per_device_train_batch_size=4 // world, **options)
        model, start = adapted(base, dtype, nf4)
        trainer = hf.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:4])
        trainer.train(resume_from_checkpoint=checkpoint)
        evaluated = trainer.evaluate()["eval_loss"]
        trainer.save_model(str(out / name))
        if world > 1:
            assert units(trainer.model_wrapped), "nothing was sharded"
            dist.barrier()
    return start, evaluated


@pytest.mark.parametrize("case", CASES)
def test_trainer(case, tmp_path):
    if "liger" in case and not is_installed("liger_kernel"):
        pytest.skip("no Liger")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "use_cache": False}
    models.llama(**sizes).save_pretrained(base := tmp_path / "base")
    start, evaluated = run_alone(lambda: train(case, base, tmp_path / "one"))
    results = run_ranks(lambda _: train(case, base, tmp_path / "two"), timeout=180)
    want = load_file(tmp_path / "one/trained/adapter_model.safetensors")
    rounds = CASES[case].keys() & {"dtype", "optim"}
    for name in "trained", "resumed":
        got = load_file(tmp_path / "two" / name / "adapter_model.safetensors")
        assert distance(got, want, start) < (0.15 if rounds else 0.005), name
    assert results[0][1] == pytest.approx(evaluated, rel=0.01)
