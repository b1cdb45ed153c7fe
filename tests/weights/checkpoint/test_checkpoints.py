"""Stopping and resuming, against training that never stopped."""

import os

import pytest
import torch
import torch.distributed as dist
from harness import needs_fsdp2, oracle
from harness.layouts import (
    LAYOUTS,
    assert_same,
    batch,
    layouts,
    lora_llama,
    refusal,
    seeded,
    world_of,
)
from harness.ranks import run_alone, run_ranks
from scenarios import models

import fsdpfix
from fsdpfix.compat import dcp

slow = pytest.mark.slow
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.device(extra="if slow")]


def start(layout, build=lora_llama, optimizer=oracle.adamw, seed=0):
    model = LAYOUTS[layout](seeded(build, seed))
    return model, optimizer([param for param in model.parameters() if param.requires_grad])


def train(model, optimizer, steps):
    """Each step takes the same 12 rows, however many ranks share them."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for step in steps:
        rows = torch.cat([batch(step, index)["input_ids"] for index in range(6)]).chunk(world)[rank]
        model(input_ids=rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.8
    return dict(fsdpfix.iter_merged_weights(model))


def on(world, function):
    return run_ranks(lambda rank: function(), world)[0] if world else run_alone(function)


def check_resuming(path, before, after, **options):
    def first():
        model, optimizer = start(before[0], **options)
        train(model, optimizer, [0, 1])
        fsdpfix.save_checkpoint(model, optimizer, path, extra={"step": 2})
        return train(model, optimizer, [2, 3])

    def second():
        model, optimizer = start(after[0], **options)
        assert fsdpfix.load_checkpoint(model, optimizer, path) == {"step": 2}
        return train(model, optimizer, [2, 3])

    want = on(before[1], first)
    assert_same(on(after[1], second), want, atol=0 if before == after else 2e-5)


RESUMED = [name for name in LAYOUTS if "compiled" not in name]


@pytest.mark.parametrize("layout", layouts(["fsdp2", "fsdp1"], ["fsdp2", "fsdp1"], RESUMED))
def test_saved_on_two_ranks_and_resumed_on_three(layout, tmp_path):
    if layout == "unwrapped":
        return check_resuming(tmp_path, (layout, 0), (layout, 0))
    world = world_of(layout)
    check_resuming(tmp_path, (layout, world), (layout, 3 if world == 2 else 2))


@needs_fsdp2
@slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("fsdp2", 2), ("unwrapped", 0)),
        (("fsdp2", 2), ("fsdp2", 1)),
        (("fsdp2", 2), ("fsdp1-stock-flat", 2)),
        (("fsdp1", 3), ("fsdp2", 2)),
        (("unwrapped", 0), ("fsdp2", 2)),
    ],
)
def test_across_kinds_of_sharding(before, after, tmp_path):
    check_resuming(tmp_path, before, after, optimizer=oracle.sgd)


@needs_fsdp2
@slow
@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1-stock-original"])
def test_full_fine_tuning(layout, tmp_path):
    check_resuming(tmp_path, (layout, 2), (layout, 3), build=lambda: models.llama(tied=True))


@needs_fsdp2
def test_dropout_goes_on_as_it_would_have(tmp_path):
    def build():
        return models.lora(models.llama(), lora_dropout=0.3).train()

    check_resuming(tmp_path, ("fsdp2", 2), ("fsdp2", 2), build=build)
    stored, _ = dcp.contents(tmp_path / "fsdpfix-checkpoint-1")
    assert [key for key in stored if "lora_" not in key] == ["notes"]


@needs_fsdp2
def test_a_mismatch_is_refused_by_name_with_nothing_changed(tmp_path):
    def refused(words, path=tmp_path, **options):
        model, optimizer = start("fsdp2", **options)
        before = fsdpfix.adapter_state_dict(model)
        message = refusal(fsdpfix.load_checkpoint, model, optimizer, path)
        assert words in message, message
        assert_same(fsdpfix.adapter_state_dict(model), before)
        assert not optimizer.state

    def adapted(*targets, **options):
        config = models.lora_config(targets)
        vars(config).update(options)
        return lambda: models.adapt(models.llama(), config)

    def on_rank(rank):
        model, optimizer = start("fsdp2")
        train(model, optimizer, [0])
        fsdpfix.save_checkpoint(model, optimizer, tmp_path)
        refused("r=3", build=adapted("q_proj", "v_proj", r=4))
        refused("v_proj.lora_A", build=adapted("q_proj"))
        refused(
            "lacks base_model.model.model.layers.0.self_attn.k_proj",
            build=adapted("q_proj", "k_proj", "v_proj"),
        )
        refused("another base model", seed=1)
        refused("AdamW, not of SGD", optimizer=oracle.sgd)
        refused("group 0 differs", optimizer=lambda params: oracle.adamw(params[1:]))
        refused("holds no checkpoint", tmp_path / "absent")
        stale = oracle.adamw(list(seeded(lora_llama).parameters()))
        assert "after sharding" in refusal(fsdpfix.save_checkpoint, model, stale, tmp_path)
        own = tmp_path / f"rank-{rank}"
        assert "share" in refusal(fsdpfix.save_checkpoint, model, optimizer, own)
        if rank == 0:
            os.truncate(tmp_path / "fsdpfix-checkpoint-1" / "__1_0.distcp", 999)
        dist.barrier()
        refused("__1_0.distcp is missing or cut off")

    run_ranks(on_rank)


def test_running_statistics_and_weights_alone(tmp_path):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

    def check():
        model, fresh = seeded(build), seeded(build, 1)
        model(torch.randn(5, 3))
        fsdpfix.save_checkpoint(model, None, tmp_path)
        fsdpfix.load_checkpoint(fresh, None, tmp_path)
        assert_same(fresh.state_dict(), model.state_dict())

    run_alone(check)
