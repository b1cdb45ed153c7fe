"""Writes and freezing that leave no trace on the tensor that the optimizer holds."""

import ctypes
import random
from dataclasses import replace

import peft
import pytest
import torch
from harness import device, needs_fsdp2, needs_simulated, run_ranks, simulated, stock
from harness.compiling import Graphs, needs_compile
from harness.layouts import batch, refusal, seeded
from harness.oracle import Fsdp2, assert_equals_oracle, distance
from scenarios import models as m
from scenarios.autograd import USES, adapted, trained
from torch import nn

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

from .test_autograd import ENGINES, PLAIN, check

pytestmark = [needs_fsdp2, pytest.mark.device(extra="if slow")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "use", ["frozen-anywhere", "writes-in-forward", "failed-micro-batch", "foreach-zero-grad"]
)
def test_plain_fsdp2_is_silently_wrong(use):
    assert distance(USES[use](PLAIN), Fsdp2(stock.per_block))[0] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.extra) for n in range(2, 9))]
)
def test_any_program_of_freezing(seed, engine):
    def loop(run):
        run.inner.base_model.model.draws = random.Random(seed)
        scenario.loop(run)

    scenario = USES["frozen-anywhere"](PLAIN)
    check(replace(scenario, loop=loop), engine)


@pytest.mark.slow
@pytest.mark.stack
@pytest.mark.parametrize("engine", ENGINES)
def test_zeroing_through_data_is_seen_by_a_rank_whose_shard_is_empty(engine):
    def loop(run):
        optimizer = run.optimizer()
        with run.engine.no_sync(run.model):
            run.backward(0)
        for param in trained(run.model):
            if param.grad is not None:
                param.grad.data.zero_()
        run.step(optimizer, 1)

    def build():  # on one rank, `lora_A` has no rows, as long as it stays in its block
        return m.adapt(m.Plain(), peft.LoraConfig(r=1, target_modules=["up"]))

    options = {"is_lora": False} if engine == "sharded" else {}
    check(replace(PLAIN, build=build, loop=loop, options=options), engine)


@pytest.mark.stack
@pytest.mark.parametrize("engine", ENGINES)
def test_gradients_that_were_zero_already_are_not_taken_for_cleared(engine):
    """Reduced gradients share a storage, so a write to one leaves a trace on all of them."""

    def loop(run):
        params = trained(run.model)
        first, others = (torch.optim.SGD(each, 0.1) for each in (params[:2], params[2:]))
        run.backward(0)
        run.model.zero_grad(set_to_none=False)
        with run.engine.no_sync(run.model):
            run.backward(1)
        first.zero_grad(set_to_none=False)
        run.step(others, 2)

    check(replace(PLAIN, build=adapted, loop=loop), engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_scaling_gradients_that_were_zero_already_is_refused_without_sync(engine):
    def rank(r):
        way = ENGINES[engine]()
        model, inputs = way.shard(seeded(adapted), PLAIN), batch(0, r)
        optimizer = torch.optim.SGD(trained(model), lr=0.1)
        model(**inputs).backward()
        optimizer.zero_grad(set_to_none=False)
        with way.no_sync(model):
            model(**inputs).backward()
        for param in trained(model):
            param.grad.mul_(0.5)
        assert "clipped or scaled" in refusal(optimizer.step)

    run_ranks(rank)


@needs_simulated
def test_the_simulated_kernels_write_as_cudas_do():
    def rank(_):
        zeroed, scaled = (torch.ones(4, device=device()) for _ in range(2))
        versions = zeroed._version, scaled._version
        torch._lazy_clone(zeroed), torch._lazy_clone(scaled)
        torch._foreach_zero_([zeroed]), torch._foreach_mul_([scaled], 2)
        assert torch._C._is_cow_tensor(zeroed) and torch._C._is_cow_tensor(scaled)
        assert (zeroed._version, scaled._version) == (versions[0], versions[1] + 1)
        assert (zeroed.sum().item(), scaled.sum().item()) == (0, 8)

    run_ranks(rank, 1, backend="sim")


@needs_simulated
@pytest.mark.parametrize("engine", ENGINES)
def test_a_foreach_zero_grad_is_seen_on_a_device(engine):
    def build(cls):  # on one rank, `lora_A` has no rows
        return m.adapt(cls(), peft.LoraConfig(r=1, target_modules=["up"]))

    scenario = USES["foreach-zero-grad"](replace(PLAIN, build=build))
    assert_equals_oracle(scenario, ENGINES[engine](), "sim")


@needs_simulated
@pytest.mark.slow
@pytest.mark.parametrize("through", [lambda p: p, lambda p: p.data, lambda p: p.detach()])
def test_a_foreach_edit_of_a_resident_weight_is_seen_on_a_device(through):
    @torch.no_grad()
    def rank(_):
        models = fsdpfix.apply_fsdp2(seeded(adapted), resident=True), seeded(adapted).to(device())
        for edit in lambda each: torch._foreach_mul_(each, 0.5), torch._foreach_zero_:
            for model in models:
                model(**batch(0))
                edit([through(model.blocks[1].up.base_layer.weight)])
            torch.testing.assert_close(*(model(**batch(0)).cpu() for model in models))

    run_ranks(rank, backend="sim")


def through_a_pointer(local):
    size, address = local.numel() * local.element_size(), local.data_ptr()
    return lambda: ctypes.memset(address, 0, size)


def by_foreach(local):
    return lambda: torch._foreach_mul_([local.data], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "backend", "offloads"),
    [
        (through_a_pointer, "gloo", False),
        pytest.param(by_foreach, "sim", False, marks=needs_simulated),
        pytest.param(through_a_pointer, "sim", True, marks=[needs_simulated, pytest.mark.extra]),
    ],
)
def test_an_edit_that_leaves_no_trace_is_found_later_and_refused(prepare, backend, offloads):
    @torch.no_grad()
    def rank(r):
        kwargs = {"offload_policy": fsdp2.api().CPUOffloadPolicy(False)} if offloads else {}
        model, twin = fsdpfix.apply_fsdp2(seeded(adapted), kwargs, resident=True), seeded(adapted)
        edit = prepare(local := tensors.local(model.blocks[1].up.base_layer.weight))

        def a_pass_for_every_four_weights():
            for _ in range(len(list(twin.parameters())) // 4 + 3):
                model(**batch(0))

        a_pass_for_every_four_weights()
        if r == 0:
            edit()
        assert "purge_fsdp" in refusal(a_pass_for_every_four_weights)
        fsdpfix.purge_fsdp(model)
        a_pass_for_every_four_weights()
        twin.blocks[1].up.base_layer.weight[: len(local)] = 0
        torch.testing.assert_close(model(**batch(0)), twin.to(device())(**batch(0)))

    run_ranks(rank, backend=backend)


@pytest.mark.slow
@pytest.mark.extra
def test_every_weight_has_its_turn_while_another_is_edited_in_each_pass():
    @torch.no_grad()
    def rank(_):
        for at in range(len(seeded(adapted).blocks) - 1):
            model = fsdpfix.apply_fsdp2(seeded(adapted), resident=True)
            edit = through_a_pointer(tensors.local(model.blocks[at].up.base_layer.weight))

            def passes(model=model):
                for _ in model.parameters():
                    model.blocks[-1].up.base_layer.weight.mul_(1)
                    model(**batch(0))

            passes(), edit()
            assert "purge_fsdp" in refusal(passes)

    run_ranks(rank)


@needs_simulated
@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_accumulating_never_waits_for_the_device_and_unscaling_too_early_is_refused(engine):
    def rank(r):
        way = ENGINES[engine]()
        model, inputs = way.shard(seeded(adapted), PLAIN), batch(0, r)
        optimizer = torch.optim.SGD(trained(model), lr=0.1)
        with way.no_sync(model):
            for _ in range(3):
                simulated.take("sync")
                model(**inputs).backward()
            assert not simulated.take("sync")
        grads = [param.grad for param in trained(model)]
        found, scale = torch.tensor([0, 0.5], device=device())
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, scale)
        assert "clipped or scaled" in refusal(optimizer.step)

    run_ranks(rank, backend="sim")


class Centred(m.Block):
    """It keeps a running centre in a frozen parameter."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(m.WIDTH), requires_grad=False)

    def forward(self, x, expert=None):
        self.write(x.detach().mean((0, 1)))
        return super().forward(x - self.centre)


WRITES = {
    "data": lambda block, mean: block.centre.data.lerp_(mean, 0.1),
    "a slice of data": lambda block, mean: block.centre.data[:4].add_(mean[:4]),
    "assignment": lambda block, mean: setattr(block.centre, "data", block.centre.data + mean),
    "in place": lambda block, mean: block.centre.add_(mean),
}


def centred(write):
    cls = type("Block", (Centred,), {"write": WRITES[write]})
    return seeded(lambda: m.lora(m.Plain(cls), ["up"]))


@pytest.mark.parametrize("engine", ["sharded", "fsdp1"])
@pytest.mark.parametrize("write", WRITES)
def test_a_frozen_weight_keeps_a_write_unless_the_ranks_write_other_values(write, engine):
    def rank(r):
        model, twin = ENGINES[engine]().shard(centred(write), PLAIN), centred(write).to(device())
        for step in range(3):
            torch.testing.assert_close(model(**batch(step)), twin(**batch(step)))
        assert "edited different weights" in refusal(model(**batch(0, r)).backward)

    run_ranks(rank)


@needs_compile
@pytest.mark.slow
@pytest.mark.parametrize("write", ["data", "a slice of data"])
def test_a_block_that_writes_through_data_is_not_compiled(write):
    def rank(_):
        graphs, twin = Graphs(), centred(write).to(device())
        model = fsdpfix.apply_fsdp2(centred(write), compile=True)
        for step in range(3):
            torch.testing.assert_close(model(**batch(step)), twin(**batch(step)))
        assert "it writes to a weight" in graphs.lines[0]

    run_ranks(rank)


@pytest.mark.parametrize("engine", ["sharded", "replicated"])
def test_a_hook_on_one_rank_sees_the_whole_gradient_and_may_not_change_it(engine):
    def rank(r):
        model, twin = ENGINES[engine]().shard(seeded(adapted), PLAIN), seeded(adapted).to(device())
        seen, expected = [], []
        trained(twin)[1].register_hook(expected.append)
        if r == 0:
            trained(model)[1].register_hook(seen.append)
        for step in range(2):  # the second adds to the first
            model(**batch(step, r)).backward()
            (sum(twin(**batch(step, each)) for each in range(2)) / 2).backward(inputs=trained(twin))
            expected[-1] = expected[-1].clone()
        torch.testing.assert_close(seen, [] if r else expected)
        grad = trained(model)[1].grad
        whole = tensors.full_tensor(grad) if tensors.is_dtensor(grad) else grad
        torch.testing.assert_close(whole, trained(twin)[1].grad)
        if r == 0:
            trained(model)[2].register_hook(torch.sign)
        assert "on every rank" in refusal(model(**batch(0, r)).backward)

    run_ranks(rank)
