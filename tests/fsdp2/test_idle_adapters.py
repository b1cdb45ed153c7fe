"""Adapters that no rank trains cost no traffic, and still follow every switch and edit."""

import ctypes
from collections import Counter
from dataclasses import replace

import pytest
import torch
from harness import needs_fsdp2, run_ranks
from harness.memory import shared_buffer_bytes, track_memory
from harness.oracle import Fsdp2, Scenario, assert_equals_oracle
from scenarios import in_turn, offload
from scenarios import models as m

import fsdpfix
from fsdpfix.compat import tensors

from .test_residency import BETWEEN_CPUS, counted, step

pytestmark = needs_fsdp2
WAYS = {
    "sharded": {},
    "resident": {"resident": True},
    "replicated": {"replicate_adapters": True},
}


def with_adapters(*names):
    torch.manual_seed(0)
    model = m.lora(m.llama())
    for name in names:
        model.add_adapter(name, m.lora_config(init_lora_weights=False))
    return model


def sent(model):
    return sum(counted(step, model).bytes.values())


@pytest.mark.stack
@pytest.mark.device
@pytest.mark.parametrize("way", WAYS)
def test_a_step_sends_what_it_would_without_them(way):
    def rank(_):
        alone, among = (with_adapters(*names) for names in ("", "abcdefghi"))
        for model in alone, among:
            step(fsdpfix.apply_fsdp2(model, **WAYS[way]))
        # With anything resident, a pass begins by all-reducing one int64: has any rank edited it?
        asks = BETWEEN_CPUS if way == "sharded" else 0
        assert counted(step, among).calls == counted(step, alone).calls + Counter(allreduce=asks)
        usual = sent(alone) + 8 * asks
        assert sent(among) == usual
        among.set_adapter("c")
        assert sent(among) < 1.5 * usual
        assert sent(among) == usual
        among.delete_adapter("default")
        step(among)
        assert sent(among) == usual
        assert all(map(tensors.is_dtensor, among.parameters())) or way == "replicated"

    run_ranks(rank)


def test_a_deleted_adapter_is_neither_sent_nor_kept():
    def rank(_):
        alone, model = map(fsdpfix.apply_fsdp2, (with_adapters(), with_adapters("a")))
        model.base_model.set_adapter(["default", "a"])
        for each in alone, model:
            step(each)
        model.delete_adapter("a")
        with track_memory() as memory:
            assert sent(model) == sent(alone)
            assert memory.settled(0) == 0

    run_ranks(rank)


def test_purging_frees_them():
    def rank(_):
        model = fsdpfix.apply_fsdp2(with_adapters("a", "b"))
        idle = sum(4 * p.numel() for n, p in model.named_parameters() if "lora" in n) * 2 // 3
        with track_memory() as memory:
            step(model)
            shared = shared_buffer_bytes(model)
            assert idle <= memory.settled(idle + shared) - shared < 1.5 * idle  # with padding
            fsdpfix.purge_fsdp(model)
            assert memory.settled(0) == 0

    run_ranks(rank)


def named(run, adapter):
    return [param for name, param in run.model.named_parameters() if f".{adapter}." in name]


def evaluate(run, step, adapter):
    run.model.set_adapter(adapter)
    with torch.no_grad():
        for rank in run.ranks:
            run.record(rank, run.forward(step, rank).logits)
    run.model.set_adapter("default")


def loop(body):
    """Two steps make `a` and `b` idle. `body` takes the next three."""

    def train(run):
        optimizer = run.scenario.optimizer([p for a in ("default", *"ab") for p in named(run, a)])
        for number in range(2):
            run.step(optimizer, number)
        for number in range(2, 5):
            body(run, optimizer, number)
        evaluate(run, 5, "a")

    return train


def switch(run, optimizer, number):
    run.model.set_adapter(["a", "default", "a"][number - 2])
    run.step(optimizer, number)


def switch_on_one_rank(run, optimizer, number):
    def loss(number, rank):
        run.model.set_adapter("a" if rank == number % 2 else "default")
        return run.loss(number, rank)

    run.step(optimizer, number, loss)


def average_into(run, optimizer, number):
    run.step(optimizer, number)
    for ema, param in zip(named(run, "a"), named(run, "default"), strict=True):
        ema.data.lerp_(param.data, 0.5)
    evaluate(run, number, "a")


def edit_on_one_rank(run, optimizer, number):
    tensors.local(named(run, "a")[0].data)[: 0 in run.ranks].mul_(2)
    run.step(optimizer, number)


def edit_before_backward(run, optimizer, number):
    def loss(number, rank):
        found = run.loss(number, rank)
        if rank == run.ranks[0]:
            named(run, "a")[0].data.mul_(2)
        return found

    run.step(optimizer, number, loss)


def reference_before_backward(run, optimizer, number):
    def loss(number, rank):
        found = run.loss(number, rank)
        with run.model.disable_adapter(), torch.no_grad():
            run.forward(number, rank)
        return found

    run.model.set_adapter("a")
    run.step(optimizer, number, loss)


def switch_while_accumulating(run, optimizer, number):
    run.model.set_adapter("a")
    with run.engine.no_sync(run.model):
        run.backward(number + 10)
    run.model.set_adapter("default")
    run.step(optimizer, number)


def switch_inside_forward(run, optimizer, number):
    first = run.inner.get_base_model().model.layers[0]
    with first.register_forward_hook(lambda *_: run.model.set_adapter("a")):
        for rank in run.ranks:
            run.model.set_adapter("default")
            (run.loss(number, rank) / len(run.ranks)).backward()
    optimizer.step()
    optimizer.zero_grad()


def gather_then_switch(run, optimizer, number):
    with fsdpfix.gathered(run.model):
        taken = named(run, "a")[0].detach()
    run.model.set_adapter("a")
    before = taken.clone()
    run.step(optimizer, number)
    assert not run.sharded or taken.equal(before)


def unfreeze_before_backward(run, optimizer, number):
    for rank in run.ranks:
        run.model.set_adapter("a")
        loss = run.loss(number, rank)
        run.model.set_adapter("default")
        (run.loss(number + 10, rank) / len(run.ranks)).backward()
        with torch.no_grad():
            run.forward(number, rank)
        run.model.set_adapter("a")
        (loss / len(run.ranks)).backward()
    optimizer.step()
    optimizer.zero_grad()


def write_like_a_cuda_foreach(run, optimizer, number):
    """Such a kernel takes a read-only pointer, which leaves the mark on, and bumps the version."""
    run.step(optimizer, number)
    run.step(optimizer, number + 10)
    if (local := tensors.local(named(run, "a")[0].detach())).is_cpu:
        values, start = 2 * local, torch._C._data_address(local) + 4 * local.storage_offset()
        ctypes.memmove(start, values.data_ptr(), values.nbytes)
        torch.autograd.graph.increment_version(local)
    evaluate(run, number, "a")


def purge(run, optimizer, number):
    fsdpfix.purge_fsdp(run.model)
    run.step(optimizer, number)


BODIES = (
    *(switch, switch_on_one_rank, average_into, edit_on_one_rank, edit_before_backward),
    *(reference_before_backward, switch_while_accumulating, switch_inside_forward),
    *(gather_then_switch, unfreeze_before_backward, write_like_a_cuda_foreach, purge),
)
TABLE = {f.__name__: Scenario(lambda: with_adapters(*"ab"), m.text, loop(f)) for f in BODIES}
TABLE["offloaded"] = replace(TABLE["average_into"], fsdp_kwargs=offload)
TABLE["hybrid"] = replace(TABLE["switch_on_one_rank"], world=4, replicas=2)
CASES = [
    pytest.param(name, way)
    for name in TABLE
    for way in WAYS
    if way != "replicated" or name not in ("edit_on_one_rank", "gather_then_switch")
]


@pytest.mark.stack
def test_a_rank_may_switch_alone():
    assert_equals_oracle(TABLE["switch_on_one_rank"], Fsdp2())


@pytest.mark.slow
@pytest.mark.device(extra=True)
@pytest.mark.parametrize(("name", "way"), in_turn(CASES, 0, 2))
def test_training_equals_one_process(name, way):
    assert_equals_oracle(TABLE[name], Fsdp2(**WAYS[way]))
