"""After a failed backward pass, the caller's `except` block finds the model at rest."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import device, needs_simulated, run_ranks
from harness.layouts import batch, seeded
from scenarios import models

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

pytestmark = needs_simulated
SHARD = {
    "fsdp2": fsdpfix.apply_fsdp2,
    "fsdp2, blocks reduce": lambda model: fsdpfix.apply_fsdp2(model, is_lora=False),
    "fsdp2, blocks reduce, offloaded": lambda model: fsdpfix.apply_fsdp2(
        model, {"offload_policy": fsdp2.api().CPUOffloadPolicy()}, is_lora=False
    ),
    "fsdp1": fsdpfix.apply_fsdp1,
    "fsdp1, blocks reduce": lambda model: fsdpfix.apply_fsdp1(model, is_lora=False),
}


class Planted(Exception):
    pass


class Failing(models.Block):
    """Fails in backward on request, and notes the thread that ran it."""

    fails, threads = False, ()

    def forward(self, x, expert=None):
        inner = self.up(self.norm(x))
        if inner.requires_grad:
            inner.register_hook(self.reached)
        return x + self.down(inner.tanh())

    def reached(self, grad):
        self.threads += (threading.get_ident(),)
        if self.fails:
            raise Planted


def build():
    model = models.Plain()
    model.blocks[1] = block = Failing()
    return models.lora(model, ["up", "down"]), block


def has_gradient(params):
    return any(p.grad is not None and bool(tensors.local(p.grad).any()) for p in params)


@pytest.mark.parametrize(
    "name",
    [name if "offloaded" in name else pytest.param(name, marks=pytest.mark.slow) for name in SHARD],
)
def test_zero_grad_in_the_except_block_clears_every_gradient(name):
    def case(rank):
        sys.setswitchinterval(1)  # whatever autograd's thread has left to do comes too late
        model, block = seeded(build)
        model = SHARD[name](model)
        shards = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.SGD(shards, lr=0.1)
        for owner in model, optimizer:
            for set_to_none in True, False:
                block.fails = False
                model(**batch(0, rank)).backward()
                assert has_gradient(shards)
                block.fails = True
                with pytest.raises(Planted):
                    model(**batch(1, rank)).backward()
                shown = [p for p in model.parameters() if p.requires_grad]
                owner.zero_grad(set_to_none)  # races with a reduction that nobody waited for
                assert list(map(id, shown)) == list(map(id, shards))
                assert not has_gradient(shards)
        assert threading.get_ident() not in block.threads

    run_ranks(case, backend="sim")


def gradients(model):
    model.zero_grad()
    model(**batch(2)).backward()
    return [tensors.local(p.grad).cpu() for p in model.parameters() if p.grad is not None]


def in_a_thread(loss):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()


def nested(loss):
    """As reentrant checkpointing runs it."""
    outer = torch.ones((), device=device(), requires_grad=True).clone()
    outer.register_hook(lambda grad: loss.backward())
    outer.backward()


@pytest.mark.slow
@pytest.mark.parametrize("backward", [in_a_thread, nested])
@pytest.mark.parametrize("name", ["fsdp2, blocks reduce", "fsdp1, blocks reduce"])
def test_the_step_after_a_failure_is_right_however_backward_was_started(name, backward):
    def case(rank):
        model, block = seeded(build)
        model = SHARD[name](model)
        expected, shards = gradients(model), list(map(id, model.parameters()))
        loss, block.fails = model(**batch(1)), True
        with pytest.raises(Planted):
            backward(loss)
        assert list(map(id, model.parameters())) == shards
        block.fails = False
        torch.testing.assert_close(gradients(model), expected)

    run_ranks(case, backend="sim")


@pytest.mark.slow
def test_another_failure_during_backward_leaves_the_model_alone():
    def fail_and_go_on(grad):
        with pytest.raises(RuntimeError, match="does not require grad"):
            torch.ones(()).backward()

    def case(rank):
        model, block = seeded(build)
        fsdpfix.apply_fsdp2(model)
        expected, block.reached = gradients(model), fail_and_go_on
        torch.testing.assert_close(gradients(model), expected)

    run_ranks(case, backend="sim")
