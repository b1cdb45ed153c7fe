"""Seeded random programs, each run on a sharded model and on an unsharded whole side by side."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
from harness import device, needs_fsdp2, run_ranks
from harness.layouts import seeded
from scenarios import models as m
from torch.utils.checkpoint import checkpoint

from fsdpfix import apply_fsdp2, gathered, purge_fsdp
from fsdpfix.compat import tensors

pytestmark = [needs_fsdp2, pytest.mark.device(extra=True)]
ORDERS = [(0, 1, 2, 3)] * 4 + [(0, 1, 3), (0, 2), (1, 2, 3), (0, 1, 1, 2, 3), (3, 2, 1, 0)]


def fail(*unused):
    raise MemoryError


class Net(m.Plain):
    def __init__(self, tied):
        super().__init__(depth=4)
        self.embed.weight.data.mul_(0.15)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, order, reentrant=None, unused=None, fails=None):
        x = self.embed(ids)
        for turn, block in enumerate(self.blocks[index] for index in order):
            if turn == unused:
                block(x)
            elif reentrant is None or not torch.is_grad_enabled():
                x = block(x)
            else:
                x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
            if turn == 1 and fails == "forward":
                fail()
            if turn == 1 and fails == "backward":
                x.requires_grad_().register_hook(fail)
        return self.head(x).square().mean()


# Each action takes the model, one of its blocks' frozen weights, ids and options for `forward`.


def evaluate(model, weight, ids, options):
    with torch.no_grad(), getattr(model, "disable_adapter", contextlib.nullcontext)():
        return model(ids, **options)


def generate(model, weight, ids, options):
    return model.generate(ids, (dist.get_rank() + len(options["order"])) % 3)


def generate_gathered(model, weight, ids, options):
    with gathered(model):
        return generate(model, weight, ids, options)


def read(model, weight, ids, options):
    with gathered(model):
        taken = [param.detach() for param in model.parameters()]
    return torch.cat([each.flatten() for each in taken])


def purge(model, weight, ids, options):
    purge_fsdp(model)


def edit(model, weight, ids, options):
    weight().data.mul_(0.9)


def edit_gathered(model, weight, ids, options):
    with gathered(model):
        weight().data[0].mul_(0.5)


def load(model, weight, ids, options):
    model.load_state_dict({key: 0.95 * value for key, value in model.state_dict().items()})


def toggle(model, weight, ids, options):
    weight().requires_grad_(not weight().requires_grad)


def forward_alone(model, weight, ids, options):
    return model(ids, **options).detach()


def retry(model, weight, ids, options):
    for where in "forward", "backward":
        with pytest.raises(MemoryError):
            model(ids, **options, fails=where).backward()
        model.zero_grad()


BEFORE_BACKWARD = [evaluate, generate, generate_gathered, read, purge]
BETWEEN_STEPS = [*BEFORE_BACKWARD, edit, edit_gathered, load, toggle, forward_alone, retry]


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-3)


def play(seed):
    draw, rank, world = random.Random(seed), dist.get_rank(), dist.get_world_size()
    tied, targets = draw.random() < 0.5, draw.choice([["up"], ["up"], ["blocks.2.up"], None])
    model, whole = (
        seeded(lambda: m.lora(Net(tied), targets) if targets else Net(tied)).to(device())
        for _ in range(2)
    )
    apply_fsdp2(
        model,
        {"reshard_after_forward": draw.choice([True, True, False, *[2] * (world == 4)])},
        {"forward_prefetch": draw.random() < 0.2},
        draw.choice([None, None, False]),
        resident=draw.choice([False, True, 25000]),
    )

    def ids(step, rank):
        return m.text(torch.Generator().manual_seed(9 * step + rank), step, rank)["input_ids"].to(
            device()
        )

    def options():
        return {
            "order": draw.choice(ORDERS),
            "reentrant": draw.choice([None, None, True, False]),
            "unused": draw.choice([None] * 6 + [0, 1]),
        }

    def act(actions, step):
        action, block, chosen = draw.choice(actions), draw.randrange(4), options()
        got, want = (
            action(each, lambda x=each: x.blocks[block].down.weight, ids(step, rank), chosen)
            for each in (model, whole)
        )
        close(got, want)

    for step in range(5):
        chosen = options()
        losses = [whole(ids(step, each), **chosen) for each in range(world)]
        loss = model(ids(step, rank), **chosen)
        close(loss, losses[rank])
        if draw.random() < 0.5:
            act(BEFORE_BACKWARD, step)
        if losses[0].requires_grad:
            loss.backward()
            (sum(losses) / world).backward()
        for param, same in zip(model.parameters(), whole.parameters(), strict=True):
            assert (param.grad is None) == (same.grad is None)
            if same.grad is not None:
                close(tensors.local(param.grad), tensors.local_slice(same.grad, param))
        for each in model, whole:
            torch.optim.SGD(each.parameters(), 0.1, foreach=False).step()
            each.zero_grad()
        act(BETWEEN_STEPS, step)


@pytest.mark.parametrize(
    ("world", "seeds"),
    [
        (2, range(4)),
        pytest.param(2, range(4, 28), marks=pytest.mark.slow),
        pytest.param(4, range(44, 48), marks=pytest.mark.slow),
    ],
)
def test_random_programs_equal_one_process(world, seeds):
    def rank(_):
        for seed in seeds:
            print("seed", seed, flush=True)
            play(seed)

    run_ranks(rank, world)
