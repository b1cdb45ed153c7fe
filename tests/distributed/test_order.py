"""Ranks that run different blocks are stopped, not left with half of each."""

import functools

import pytest
import torch
from harness import BACKEND, count_collectives, device, needs_fsdp2, run_ranks, stock
from harness.layouts import seeded
from scenarios import models as m
from torch import nn

from fsdpfix import FsdpFixError, apply_fsdp1, apply_fsdp2

pytestmark = [needs_fsdp2, pytest.mark.device(extra=True)]


class Picky(m.Plain):
    def hidden(self, input_ids, experts):
        x = self.embed(input_ids)
        for index in experts:
            x = self.blocks[index](x)
        return x


def build(shard=apply_fsdp2):
    torch.manual_seed(0)
    return shard(m.lora(Picky(), ["up"]))


def unsharded(model):
    return model.to(device())


def loss(model, blocks):
    ids = torch.ones(1, 4, dtype=torch.long, device=device())
    return model(input_ids=ids, labels=ids, experts=blocks)


def test_stock_fsdp2_mixes_the_blocks_silently():
    def rank(index):
        blocks = [0, 1 + index]
        return loss(build(stock.per_block), blocks).item(), loss(build(unsharded), blocks).item()

    for sharded, alone in run_ranks(rank):
        assert abs(sharded - alone) > 1e-3


def teachers(shard):
    return [shard(seeded(Picky, seed).requires_grad_(False)) for seed in (1, 2)]


def test_stock_fsdp2_mixes_two_teachers_silently():
    def rank(index):
        sharded, alone = (teachers(shard)[index] for shard in (stock.per_block, unsharded))
        assert abs(loss(sharded, [0, 1]) - loss(alone, [0, 1])) > 1e-3

    run_ranks(rank)


@pytest.mark.parametrize(
    "shard", [apply_fsdp2, functools.partial(apply_fsdp2, resident=True), apply_fsdp1]
)
def test_ranks_that_call_different_teachers_are_stopped(shard):
    def rank(index):
        pair, alone = teachers(shard), teachers(unsharded)
        with pytest.raises(FsdpFixError, match="different sharded models"):
            loss(pair[index], [0, 1, 2])
        for teacher, expected in zip(pair, alone, strict=True):
            torch.testing.assert_close(loss(teacher, [0, 1, 2]), loss(expected, [0, 1, 2]))

    run_ranks(rank)


def test_ranks_that_train_or_evaluate_different_models_are_stopped():
    def rank(index):
        pair = build(), build()
        for model in pair * 2:
            with count_collectives() as counted:
                loss(model, [0, 1, 2]).backward()
        assert counted.calls["allreduce"] == (BACKEND == "gloo")  # only the mask
        with pytest.raises(FsdpFixError, match="different units or models"):
            loss(pair[index], [0, 1, 2]).backward()
        with pytest.raises(FsdpFixError, match="different sharded models"), torch.no_grad():
            loss(pair[index], [0, 1, 2])

    run_ranks(rank)


def test_the_step_is_refused_and_the_next_one_works():
    def rank(index):
        model = build()
        with pytest.raises(FsdpFixError, match="FSDPFIX_DEBUG=1"):
            loss(model, [0, 1 + index]).backward()
        assert all(param.grad is None for param in model.parameters())
        value = loss(model, [0, 2])
        value.backward()
        assert value.item() == pytest.approx(loss(build(unsharded), [0, 2]).item())

    run_ranks(rank)


@pytest.mark.parametrize("shard", [apply_fsdp2, apply_fsdp1])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_an_evaluation_is_refused_and_the_next_one_works(shard, mode):
    def rank(index):
        model = build(shard).eval()
        with mode():
            with pytest.raises(FsdpFixError, match="this call's output is wrong"):
                loss(model, [0, 1 + index])
            torch.testing.assert_close(loss(model, [0, 2]), loss(build(unsharded), [0, 2]))

    run_ranks(rank)


@pytest.mark.parametrize(
    ("blocks", "other"),
    [
        ([0, 2], "all-gathering base_model.model.blocks.2"),
        ([0], "all-gathering base_model.model.head"),
    ],
)
def test_debug_names_each_ranks_module(monkeypatch, blocks, other):
    monkeypatch.setenv("FSDPFIX_DEBUG", "1")

    def rank(index):
        model = build()
        loss(model, [0, 1, 2]).backward()
        message = f"rank 0 is all-gathering base_model.model.blocks.1; rank 1 is {other}"
        with pytest.raises(FsdpFixError, match=message):
            loss(model, blocks if index else [0, 1])

    run_ranks(rank)


def test_debug_costs_nothing_when_off():
    def rank(_):
        model = build()
        loss(model, [0, 1, 2]).backward()
        with count_collectives() as counts:
            loss(model, [0, 1, 2])
        return set(counts.calls)

    assert run_ranks(rank) == [{"allgather"}] * 2


@pytest.mark.stack
@pytest.mark.skipif(BACKEND != "gloo", reason="on a GPU, FSDP2's streams do this")
def test_the_next_block_travels_early_and_follows_a_changed_order():
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(m.Block() for _ in range(4))

        def forward(self, order):
            x = torch.ones(m.WIDTH)
            for index in order:
                x = self.blocks[index](x)
            return x

    def rank(_):
        model, reference = apply_fsdp2(seeded(Chain)), seeded(Chain)
        seen = []
        for block in model.blocks:
            block.norm.register_forward_hook(lambda *_: seen.append(counts.total))
        rows = []
        for order in [0, 1, 2, 3], [0, 1, 2, 3], [2, 0], [2, 0], [0, 2], [0, 2]:
            with count_collectives() as counts:
                output = model(order)
            assert torch.equal(output, reference(order))
            rows.append(seen[-len(order) :])
            output.sum().backward()
        return rows

    # How many gathers had begun when each block ran.
    assert run_ranks(rank)[0] == [[1, 2, 3, 4], [2, 3, 4, 4], [2, 4], [1, 2], [1, 2], [2, 2]]
