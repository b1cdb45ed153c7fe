"""After a failed backward pass, the caller's `except` block finds the model at rest."""

import threading

import pytest
import torch
from harness import device, needs_simulated, run_ranks, simulated
from harness.layouts import batch, seeded
from scenarios import models

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

pytestmark = [needs_simulated, pytest.mark.device]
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
        assert set(block.threads) == {threading.get_ident()}

    run_ranks(case, backend="sim")


@pytest.mark.parametrize("name", ["fsdp2", pytest.param("fsdp1", marks=pytest.mark.slow)])
def test_backward_stays_on_this_thread_until_the_last_graph_is_used(name):
    def unsharded_thread():
        model, block = seeded(build)
        model.to(device())(**batch(0)).backward()
        return block.threads[0]

    def case(rank):
        assert unsharded_thread() != threading.get_ident(), "the device has no thread of its own"
        model, block = seeded(build)
        model = SHARD[name](model)
        first, second = model(**batch(0)), model(**batch(1))
        first.backward(retain_graph=True)
        second.backward()
        block.fails = True
        with pytest.raises(Planted):
            first.backward()
        assert block.threads == (threading.get_ident(),) * 3
        assert unsharded_thread() != threading.get_ident(), "the setting was not put back"

    run_ranks(case, backend="sim")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp2, blocks reduce", "fsdp1, blocks reduce"])
def test_a_backward_that_fails_on_autograds_thread_is_recovered_by_the_next_pass(name):
    def gradients(model):
        model.zero_grad()
        model(**batch(2)).backward()
        return [tensors.local(p.grad).cpu() for p in model.parameters() if p.grad is not None]

    def case(rank):
        model, block = seeded(build)
        model = SHARD[name](model)
        expected = gradients(model)
        loss, block.fails = model(**batch(1)), True
        with pytest.raises(Planted), torch.autograd.set_multithreading_enabled(True):
            loss.backward()
        assert block.threads[-1] != threading.get_ident()
        block.fails = False
        with torch.no_grad():
            model(**batch(1))
        torch.testing.assert_close(gradients(model), expected)
        simulated.require_no_hazard()

    run_ranks(case, backend="sim")
