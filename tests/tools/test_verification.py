"""`verify` passes what is right, and catches each way of being wrong."""

import functools
import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist
from harness import needs_fsdp2, run_ranks, stock
from scenarios import models as m

import fsdpfix
from fsdpfix import FsdpFixError, verify
from fsdpfix.compat import fsdp2

pytestmark = needs_fsdp2


def experts():
    return m.lora(m.Plain(m.ExpertBlock), [f"experts.{index}" for index in range(4)])


def plain():
    return m.lora(m.Plain(), ["up"])


def draw(kind, step, rank):
    return kind(torch.Generator().manual_seed(10 * step + rank), step, rank)


TEXT, OWN_EXPERT = functools.partial(draw, m.text), functools.partial(draw, m.own_expert)
needs_averaging = pytest.mark.skipif(torch.__version__ < (2, 9), reason="gloo sums before 2.9")


def shares(report):
    return {gap.stage: gap.share for gap in report.gaps}


def test_ranks_that_skip_experts_pass_with_fsdpfix():
    model = experts()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    report = verify(model, OWN_EXPERT)
    assert report and str(report).startswith("PASS")
    assert list(shares(report)) == ["loss", "gradients", "weights", "adapter"]
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert not fsdpfix.fsdp_version(model) and not dist.is_initialized()


@needs_averaging
def test_plain_per_block_sharding_fails_only_when_ranks_skip_different_experts():
    assert verify(
        experts, lambda step, rank: {**TEXT(step, rank), "experts": [step] * 3}, stock.per_block
    )
    report = verify(experts, OWN_EXPERT, stock.per_block)
    assert not report and report.error is None
    assert shares(report)["gradients"] > 0.5 and shares(report)["weights"] > 0.5
    assert str(report).startswith("FAIL") and ".experts." in report.worst.tensor


def test_gradients_that_are_never_reduced_fail():
    report = verify(plain, [TEXT(0, 0), TEXT(0, 1)], lambda model: model, steps=1)
    assert not report and shares(report)["loss"] < 1e-6 < 0.1 < shares(report)["gradients"]


def test_a_changed_frozen_weight_fails():
    def shard(model):
        model.base_model.model.embed.weight.data[0] += 1  # a token that no batch holds
        return fsdpfix.apply_fsdp2(model)

    report = verify(plain, TEXT, shard, steps=1, adapter=False)
    assert not report and report.worst.tensor.endswith("embed.weight")


def test_an_adapter_that_does_not_load_fails(monkeypatch):
    monkeypatch.setattr("fsdpfix.tools.verify.verification.load_adapter", lambda *args: None)
    report = verify(plain, TEXT, steps=1)
    assert not report and report.worst.stage == "adapter"


def test_dropout_tuples_and_a_loss_of_ones_own():
    model = torch.nn.Sequential(m.Block(), torch.nn.Dropout(0.5), m.Block())
    batches = ((torch.randn(4, m.WIDTH), torch.randn(4, m.WIDTH)) for _ in range(99))
    assert verify(model, batches, loss=lambda net, b: (net(b[0]) - b[1]).square().mean(), ranks=3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "on rank 1, ZeroDivisionError"),
        (lambda: os._exit(7), "rank 1 died with exit code 7"),
        pytest.param(lambda: time.sleep(60), "hung", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_raises_dies_or_hangs_fails_and_leaves_no_process(fault, message):
    def shard(model):
        if dist.get_rank() == 1:
            fault()
        return fsdpfix.apply_fsdp2(model)

    report = verify(plain, TEXT, shard, steps=1, timeout=4 if message == "hung" else 60)
    assert not report and message in str(report)
    assert not multiprocessing.active_children()


def with_policy(model):
    policy = fsdp2.api().MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return fsdpfix.apply_fsdp2(model, {"mp_policy": policy})


@pytest.mark.slow
def test_the_limit_follows_the_precision():
    report = verify(plain, TEXT, with_policy)
    assert report and report.tolerance == 0.1
    assert not verify(plain, TEXT, with_policy, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shard",
    [
        torch.nn.parallel.DistributedDataParallel,
        fsdpfix.apply_fsdp1,
    ],
    ids=["ddp", "fsdp1"],
)
def test_functions_that_return_a_wrapper(shard):
    report = verify(plain, TEXT, shard)
    assert report and "gradients" in shares(report)


@pytest.mark.slow
@needs_averaging
def test_ranks_that_are_new_processes():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    assert verify(model, list(torch.randn(2, 1, 3)), start_method="spawn")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt2"}, "Pass a module"),
        ({"batches": TEXT(0, 0)}, "list of batches"),
        ({"batches": [TEXT(0, 0)]}, "a batch of its own"),
        ({"shard": "fsdp2"}, "Pass a function"),
        ({"ranks": 0}, "ranks is 0"),
        ({"steps": 1.5}, "steps is 1.5"),
        ({"tolerance": float("nan")}, "tolerance is nan"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"batches": [{"wrong": 1}] * 2}, "one unsharded process. TypeError"),
        ({"model": m.Block(), "batches": list(torch.ones(2, m.WIDTH))}, "returns no loss"),
        ({"model": m.Plain().requires_grad_(False)}, "No parameter requires"),
        ({"loss": lambda model, batch: 0 * model(**batch)}, "would prove nothing"),
        ({"loss": lambda model, batch: model(**batch) / 0}, "not finite"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(FsdpFixError, match=message):
        verify(**{"model": m.Plain, "batches": TEXT, "steps": 1, **arguments})


def test_it_refuses_to_start_ranks_from_a_rank():
    def on_rank(rank):
        with pytest.raises(FsdpFixError, match="already is one"):
            verify(plain, TEXT)

    run_ranks(on_rank, 1)
