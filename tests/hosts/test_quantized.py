"""A quantised base under the hosts: from their own loading, and from `from_pretrained`."""

import os

import pytest
import torch
import torch.distributed as dist
from harness import is_installed

pytest.importorskip("transformers", "5")
if not is_installed("bitsandbytes"):
    pytest.skip("no bitsandbytes", allow_module_level=True)

import accelerate
from harness import run_alone, run_ranks
from harness.layouts import batch
from quantization.schemes import Source, each
from quantization.training import RATE, assert_close, train, trained
from transformers import Trainer, TrainingArguments

import fsdpfix
from fsdpfix.weights.loading import fp8_loading

from . import hf
from .common import distance, let_accelerate_shard, make_accelerator, trainables, units

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
NAMES = ["nf4", "int8", "torchao-int8", "fp8"]


def make_trainer(model, args):
    return Trainer(model, args, train_dataset=hf.rows())


def play(source, folder, how, resume=False, make=make_trainer, cls=TrainingArguments, **options):
    """`how` is the generation of FSDP with which the host shards, or else "in shards"."""
    config = {"use_orig_params": False} if how == 1 else {"cpu_ram_efficient_loading": True}
    options |= {"save_strategy": "steps", "save_steps": 2, "label_names": ["labels"]}
    args = hf.arguments(cls, folder, 1 if how == 1 else 2, config, **options)
    if dist.is_initialized():  # as `accelerate launch` sets them
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="True")
    model = source.in_shards() if how == "in shards" else source.whole()
    start, trainer = trainables(model), make(model, args)
    if how == 1:
        trainer.accelerator.state.fsdp_plugin.sync_module_states = False  # it needs a GPU
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2") if resume else None)
    assert bool(units(trainer.model)) == dist.is_initialized()
    return trainables(trainer.model), start


def check(source, folder, how, share=2e-4, **options):
    def load():
        model = source.whole()
        model.load_adapter(folder / "checkpoint-3", "default")
        return trainables(model)

    expected = run_alone(lambda: play(source, folder.with_name("alone"), None, **options))
    fsdpfix.patch()
    for resume in False, True:
        for got, _ in run_ranks(lambda _, r=resume: play(source, folder, how, r, **options)):
            assert distance(got, *expected) < share
    assert distance(run_alone(load), *expected) < share


@pytest.mark.parametrize("name", each(names=NAMES))
@pytest.mark.parametrize("generation", [1, 2])
def test_trainers_own_ram_efficient_loading(name, generation, tmp_path):
    check(Source(name, tmp_path), tmp_path / "run", generation)


@pytest.mark.parametrize("name", each(slow=["nf4"], names=NAMES))
def test_trainer_takes_a_model_that_was_loaded_in_shards(name, tmp_path):
    check(Source(name, tmp_path), tmp_path / "run", "in shards")


def in_fp8(source):
    """As transformers loads it for a device that has the kernels."""
    with fp8_loading.Keeping(True).while_loading():
        model = source.whole()
    fp8_loading.dequantize_in_calls(model)
    return model


@pytest.mark.parametrize("name", each(names=["fp8"]))
def test_fsdp1_leaves_fp8_scales_beside_their_weights(name, tmp_path):
    source = Source(name, tmp_path)

    def on_rank(rank):
        model = fsdpfix.apply_fsdp1(in_fp8(source), {"use_orig_params": False})
        return dict(fsdpfix.iter_merged_weights(model))

    want = run_alone(lambda: dict(fsdpfix.iter_merged_weights(in_fp8(source))))
    torch.testing.assert_close(run_ranks(on_rank)[0], want)


@pytest.mark.parametrize("name", each(names=["fp8"]))
@pytest.mark.parametrize("generation", [1, 2])
def test_mixed_precision_does_not_cast_fp8_from_its_scales(name, generation, tmp_path):
    source = Source(name, tmp_path)

    def on_rank(rank):
        model = in_fp8(source)
        start = trainables(model)
        model = make_accelerator("bf16", fsdp_version=generation).prepare(model)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)
        model(**batch(0, rank), use_cache=False).loss.backward()
        optimizer.step()
        return {key: value - start[key] for key, value in trainables(model).items()}

    want = run_alone(lambda: train(in_fp8(source), range(2), steps=1))
    fsdpfix.patch()
    for got in run_ranks(on_rank):
        assert_close(got, want, 0.1)


@pytest.mark.parametrize("name", each(names=["nf4"]))
def test_accelerate_takes_it(name, tmp_path):
    source = Source(name, tmp_path)

    def on_rank(rank, resume):
        accelerator, model = make_accelerator(), source.in_shards()
        start = trained(model)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)
        model, optimizer = accelerator.prepare(model, optimizer)
        if resume:
            accelerator.load_state(tmp_path / "state")
        for step in range(resume, 2):
            accelerator.backward(model(**batch(step, rank), use_cache=False).loss)
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                accelerator.save_state(tmp_path / "state")
        return {key: value - start[key] for key, value in trained(model).items()}

    want = run_alone(lambda: train(source.whole(), range(2)))
    fsdpfix.patch()
    for resume in False, True:
        for got in run_ranks(lambda rank, resume=resume: on_rank(rank, resume)):
            assert_close(got, want)


@pytest.mark.parametrize("name", each(names=["nf4"]))
@pytest.mark.parametrize("host", ["FSDP1", "DDP"])
def test_a_host_that_would_wrap_it_again_is_refused(name, host, tmp_path):
    source = Source(name, tmp_path)

    def on_rank(rank):
        os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        let_accelerate_shard()
        accelerator = (
            make_accelerator(fsdp_version=1) if host == "FSDP1" else accelerate.Accelerator()
        )
        with pytest.raises(fsdpfix.FsdpFixError, match=r"already sharded.*fsdp_version"):
            accelerator.prepare(source.in_shards())

    fsdpfix.patch()
    run_ranks(on_rank)
