"""accelerate's own FSDP2 preparation, unpatched and patched, against one process."""

# ruff: noqa: E402

import itertools
import os
import time
from pathlib import Path

import pytest
import torch

accelerate = pytest.importorskip("accelerate", "1.8")

import peft
import torch.distributed.checkpoint.state_dict
import transformers as hf
from harness import RankError, count_collectives, device, needs_fsdp2, run_alone, run_ranks
from harness.oracle import adamw
from scenarios import models

import fsdpfix
from fsdpfix.fsdp2.runtime import runtimes_in

from .common import (
    distance,
    make_accelerator,
    make_gloo_average,
    run_example,
    trainables,
    units,
    version,
)

pytestmark = [pytest.mark.slow, pytest.mark.device(extra=True), needs_fsdp2]


def llama():
    return models.lora(models.llama(), models.LLAMA_LINEARS)


def bert():
    return models.lora(models.bert(), ["query", "value"], task_type="SEQ_CLS")


def vit():
    sizes = {key: value for key, value in models.SIZES.items() if key != "vocab_size"}
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **sizes))
    config = peft.LoraConfig(
        r=3, target_modules=r".*\.(query|q_proj)", modules_to_save=["classifier"]
    )
    return models.adapt(model, config)


def images(generator, step, rank):
    pixels = torch.randn(2, 3, 8, 8, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(2, (2,), generator=generator)}


def t5():
    return models.lora(models.t5(), ["q", "v"], task_type="SEQ_2_SEQ_LM")


def tied_and_saved():
    return models.lora(models.llama(tied=True), modules_to_save=["embed_tokens", "lm_head"])


def with_a_scalar():
    model = llama()
    model.lora_gain = torch.nn.Parameter(torch.tensor(1.0))
    norm = model.base_model.model.model.norm
    norm.register_forward_hook(lambda module, args, output: output * model.lora_gain)
    return model


def prepare(build, **options):
    accelerator = make_accelerator(**options)
    torch.manual_seed(0)
    model = build()
    optimizer = adamw([param for param in model.parameters() if param.requires_grad])
    model, optimizer = accelerator.prepare(model, optimizer)
    assert len(units(model)) > 1
    return accelerator, model, optimizer


def batch_for(batch, step, rank):
    found = batch(torch.Generator().manual_seed(1000 * step + rank), step, rank)
    return {key: value.to(device()) for key, value in found.items()}


def train(accelerator, model, optimizer, batch=models.text, steps=range(3)):
    for step in steps:
        accelerator.backward(model(**batch_for(batch, step, accelerator.process_index)).loss)
        accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return trainables(model)


def oracle(build, batch=models.text):
    def alone():
        torch.manual_seed(0)
        model = build().to(device())
        start, optimizer = trainables(model), adamw(model.parameters())
        for step in range(3):
            for rank in range(2):
                (model(**batch_for(batch, step, rank)).loss / 2).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return trainables(model), start

    return run_alone(alone)


def assert_right(results, expected, tolerance=2e-4):
    for weights in results:
        assert distance(weights, *expected) < tolerance


@pytest.mark.parametrize(
    ("build", "batch", "error"),
    [
        (bert, models.classes, "value was None"),
        (vit, images, "value was None"),
        (t5, models.text, "is shared with"),
        (tied_and_saved, models.text, "is shared with"),
        (with_a_scalar, models.text, "scalar parameters"),
    ],
    ids=["bert", "vit", "t5", "tied_and_saved", "scalar"],
)
def test_models_that_accelerate_cannot_shard(build, batch, error):
    def run(rank):
        return train(*prepare(build), batch)

    expected = oracle(build, batch)
    if version("accelerate") >= (1, 16):
        with pytest.raises(RankError, match=error):
            run_ranks(run, timeout=20)
    fsdpfix.patch("accelerate")
    assert_right(run_ranks(run), expected)


@pytest.mark.device
def test_a_model_that_was_right_stays_right_with_fewer_collectives():
    def run(rank):
        make_gloo_average()
        prepared = prepare(llama)
        train(*prepared, steps=[0, 1])
        with count_collectives() as counted:
            prepared[1](**batch_for(models.text, 0, rank)).loss.backward()
        prepared[2].zero_grad()
        return train(*prepared, steps=[2]), counted.calls["reducescatter"]

    expected, stock = oracle(llama), run_ranks(run)
    fsdpfix.patch("accelerate")
    ours = run_ranks(run)
    assert_right([stock[0][0], ours[0][0]], expected)
    assert (stock[0][1], ours[0][1]) == (3, 1)


def test_a_model_without_adapters_is_left_to_accelerate():
    fsdpfix.patch("accelerate")
    assert run_ranks(lambda rank: len(runtimes_in(prepare(models.llama)[1]))) == [0, 0]


def test_frozen_ignored_modules_stay_each_ranks_own():
    def norm(model):
        return model.base_model.model.model.layers[0].input_layernorm

    def run(rank):
        accelerator = make_accelerator()
        torch.manual_seed(0)
        model = llama()
        norm(model).weight.data.fill_(1 + rank)
        accelerator.state.fsdp_plugin.ignored_modules = [norm(model)]
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        assert runtimes_in(model)
        return train(accelerator, model, optimizer)

    def build():
        model, turns = llama(), itertools.cycle([1, 2])
        norm(model).register_forward_hook(lambda module, args, output: output * next(turns))
        return model

    fsdpfix.patch("accelerate")
    assert_right(run_ranks(run), oracle(build))


def test_named_classes_are_the_units():
    def run(rank):
        model = prepare(llama, transformer_cls_names_to_wrap=["LlamaMLP"])[1]
        return {type(unit).__name__ for unit in units(model)}

    fsdpfix.patch("accelerate")
    names = run_ranks(run)[0]
    assert "FSDPLlamaMLP" in names and "FSDPLlamaDecoderLayer" not in names


@pytest.mark.device
def test_activation_checkpointing():
    def run(rank):
        accelerator, model, optimizer = prepare(llama, activation_checkpointing=True)
        calls = []
        mlp = next(module for module in model.modules() if type(module).__name__ == "LlamaMLP")
        mlp.register_forward_pre_hook(lambda *args: calls.append(1))
        model.config.use_cache = False
        weights = train(accelerator, model, optimizer)
        assert len(calls) == 6 and runtimes_in(model)
        return weights

    fsdpfix.patch("accelerate")
    assert_right(run_ranks(run), oracle(llama))


@pytest.mark.device
def test_mixed_precision_keeps_fp32_master_weights():
    def build():
        return llama().to(torch.bfloat16)

    def run(rank):
        return train(*prepare(build, mixed_precision="bf16"))

    fsdpfix.patch("accelerate")
    weights = run_ranks(run)[0]
    assert {each.dtype for each in weights.values()} == {torch.float32}
    assert_right([weights], oracle(lambda: build().float()), tolerance=0.1)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.device
def test_ram_efficient_loading(tied, tmp_path):
    run_alone(lambda: models.llama(tied).save_pretrained(tmp_path))

    def build():
        base = hf.LlamaForCausalLM.from_pretrained(tmp_path)
        torch.manual_seed(int(os.environ.get("RANK", 0)))
        return models.lora(base)

    def run(rank):
        def spoiled():
            model = build()
            for param in model.parameters() if rank else ():
                param.data = torch.full_like(param, torch.nan)
            return model

        return train(*prepare(spoiled, cpu_ram_efficient_loading=True))

    fsdpfix.patch("accelerate")
    assert_right(run_ranks(run), oracle(build))


FULL, SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"


@pytest.mark.parametrize("kind", [FULL, pytest.param(SHARDED, marks=pytest.mark.extra)])
def test_a_failed_save_state_leaves_the_earlier_one_whole(kind, tmp_path):
    def files():
        """A rank that is still writing may leave a hidden folder, for the next save to remove."""
        found = (file for file in tmp_path.rglob("*") if ".fsdpfix-partial" not in str(file))
        return {file: file.read_bytes() for file in found if file.is_file()}

    def no_room(*args):
        if torch.distributed.get_rank() == 0:
            raise OSError("No space left on device")
        while Path(args[-1]).exists():  # this rank goes on only once the first has cleared up
            time.sleep(0.01)

    def beside(models, weights, output_dir):
        if torch.distributed.get_rank() == 0:
            Path(f"{output_dir}_ema").write_text("kept")

    def run(rank):
        make_gloo_average()
        prepared = prepare(llama, state_dict_type=kind)
        train(*prepared, steps=[0])
        with prepared[0].register_save_state_pre_hook(beside):
            assert prepared[0].save_state(str(tmp_path / "s")) == tmp_path / "s"
        assert (tmp_path / "s_ema").read_text() == "kept"
        before = files()
        train(*prepared, steps=[1])
        prepared[0].register_save_state_pre_hook(no_room)  # it runs after the optimizer's save
        with pytest.raises(fsdpfix.FsdpFixError if rank else OSError, match="No space"):
            prepared[0].save_state(str(tmp_path / "s"))
        torch.distributed.barrier()
        return files() == before

    fsdpfix.patch("accelerate")
    assert all(run_ranks(run))


@pytest.mark.parametrize(
    ("kind", "patched"),
    [(FULL, (True, True)), (SHARDED, (False, True)), (SHARDED, (True, False))],
    ids=str,
)
def test_save_and_resume(kind, patched, tmp_path):
    def save(rank):
        make_gloo_average()
        prepared = prepare(llama, state_dict_type=kind)
        train(*prepared, steps=[0, 1])
        prepared[0].save_state(str(tmp_path))

    def resume(rank):
        make_gloo_average()
        prepared = prepare(llama, state_dict_type=kind)
        prepared[0].load_state(str(tmp_path))
        return train(*prepared, steps=[2])

    for phase, on in zip((save, resume), patched, strict=True):
        fsdpfix.patch("accelerate") if on else fsdpfix.unpatch()
        results = run_ranks(phase)
    if patched[1] or version("accelerate") >= (1, 16):
        assert_right(results, oracle(llama))
    else:  # the optimizer's state was dropped
        with pytest.raises(AssertionError):
            assert_right(results, oracle(llama))


@pytest.mark.parametrize("how", ["argument", "environment"])
def test_residency(how, monkeypatch):
    def run(rank):
        prepared = prepare(llama)
        train(*prepared, steps=[0, 1])
        with count_collectives() as counted:
            prepared[1](**batch_for(models.text, 0, rank)).loss.backward()
        prepared[2].zero_grad()
        return train(*prepared, steps=[2]), counted.calls["allgather"]

    if how == "environment":
        monkeypatch.setenv("FSDPFIX_RESIDENT", "1GiB")
    fsdpfix.patch("accelerate", resident=True if how == "argument" else None)
    weights, gathers = run_ranks(run)[0]
    assert_right([weights], oracle(llama))
    assert gathers == 1


@pytest.mark.parametrize("how", ["argument", "environment"])
def test_replicated_adapters(how, monkeypatch):
    def run(rank):
        prepared = prepare(llama)
        assert all(hasattr(p, "placements") != p.requires_grad for p in prepared[1].parameters())
        return train(*prepared, steps=[0, 1, 2])

    if how == "environment":
        monkeypatch.setenv("FSDPFIX_REPLICATE_ADAPTERS", "1")
    fsdpfix.patch("accelerate", replicate_adapters=True if how == "argument" else None)
    assert_right(run_ranks(run), oracle(llama))


@pytest.mark.device
def test_the_example(tmp_path):
    assert "step 3: loss" in run_example("accelerate", tmp_path)
