"""The base's weights arrive in place, in two buffers that the blocks take in turn."""

from dataclasses import replace

import pytest
import torch
from harness import device, needs_fsdp2, run_ranks, stock
from harness.layouts import lora_llama, refusal, seeded
from harness.memory import shared_buffer_bytes
from harness.oracle import Fsdp2, Scenario, assert_equals_oracle
from scenarios import models as m
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fsdpfix
from fsdpfix.compat import storages

from .test_residency import ids, step

pytestmark = [needs_fsdp2, pytest.mark.device]
needs_swap = pytest.mark.skipif(storages.swap is None, reason="this torch cannot swap storages")


class count_copies(TorchDispatchMode):
    """The bytes that come out of a staging buffer."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "from_local") for kind in types):
            return NotImplemented
        if "split_with_sizes_copy" in str(func):
            self.bytes += sum(each.nbytes for each in kwargs["out"])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("tied", [False, True])
def test_only_the_adapters_are_copied_after_an_all_gather(tied):
    def rank(_):
        found = []
        for shard in stock.per_block, fsdpfix.apply_fsdp2:
            model = shard(seeded(lambda: m.lora(m.llama(tied))).to(device()))
            with count_copies() as copies:
                step(model)
            found.append(copies.bytes)
        sizes = [
            sum(p.nbytes for p in model.parameters() if p.requires_grad is on)
            for on in (False, True)
        ]
        return *found, *sizes

    plain, ours, base, adapters = run_ranks(rank)[0]
    assert plain > 1.5 * base
    assert adapters <= ours < 1.3 * adapters  # with padding


@needs_swap
def test_blocks_take_two_addresses_in_turn_in_every_pass():
    def rank(_):
        model = fsdpfix.apply_fsdp2(m.lora(m.llama(num_hidden_layers=5)))
        forward, backward, clutter = [], [], []
        for block in model.model.model.layers:
            layer = block.mlp.up_proj
            layer.register_forward_hook(lambda own, *_: forward.append(own.weight.data_ptr()))
            layer.register_full_backward_pre_hook(
                lambda own, _: backward.append(own.weight.data_ptr())
            )
        for _ in range(3):
            step(model)
            clutter.append(torch.empty(48 * 32, device=device()))  # it would take a freed address
        assert forward == (forward[:2] * 3)[:5] * 3 and forward[0] != forward[1]
        assert backward == forward[::-1]
        held = shared_buffer_bytes(model)
        fsdpfix.purge_fsdp(model)
        return held / sum(p.nbytes for p in block.parameters()), shared_buffer_bytes(model)

    blocks, purged = run_ranks(rank)[0]
    assert 1.8 < blocks < 2.2 and purged == 0


class Uneven(m.Plain):
    """Its blocks have different shapes, which three ranks do not divide."""

    def __init__(self):
        super().__init__(depth=5)
        for block, width in zip(self.blocks, (7, 80, 23, 40, 101), strict=True):
            block.up, block.down = nn.Linear(m.WIDTH, width), nn.Linear(width, m.WIDTH)


def test_blocks_of_different_shapes():
    scenario = Scenario(lambda: m.lora(Uneven(), ["up"]), m.text)
    assert_equals_oracle(replace(scenario, world=3), Fsdp2())


@pytest.mark.stack
def test_a_kept_weight_never_shows_another_blocks_values():
    def rank(_):
        model, kept = fsdpfix.apply_fsdp2(seeded(lora_llama)), []
        first, _, third = (block.mlp.up_proj for block in model.model.model.layers)
        want = seeded(lora_llama).model.model.layers[0].mlp.up_proj.weight

        def keep(layer, *unused):
            kept.extend([layer.weight, layer.weight.detach().t()])
            assert torch.equal(kept[1].t().cpu(), want)  # the view from the first step too

        def look(layer, *unused):
            assert kept[1].untyped_storage().nbytes() == 0
            assert kept[0].numel() * kept[0].element_size() == want.nbytes  # as memory loggers ask
            assert "Keep a clone()" in refusal(kept[0].sum)

        first.register_forward_hook(keep), third.register_forward_hook(look)
        step(model), step(model)
        return len(kept), refusal(torch.matmul, kept[0], kept[0])

    count, message = run_ranks(rank)[0]
    assert count == 4 and "gathered" in message


class Skipping(m.Block):
    def forward(self, x, expert=None):
        return x if expert else super().forward(x)


@pytest.mark.parametrize("is_lora", [None, False])
def test_blocks_that_return_their_input_on_one_rank(is_lora):
    def batch(generator, step, rank):
        return m.text(generator, step, rank) | {"experts": [0, rank, rank]}

    scenario = Scenario(lambda: m.lora(m.Plain(Skipping), ["up"]), batch)
    assert_equals_oracle(scenario, Fsdp2(is_lora=is_lora))


def test_a_model_that_is_only_evaluated_prefetches_from_its_second_pass():
    def rank(_):
        model, ahead = fsdpfix.apply_fsdp2(seeded(m.llama).requires_grad_(False)), []
        (runtime,) = fsdpfix.fsdp2.runtime.runtimes_in(model)
        first, second, _ = runtime.units.blocks
        first.module.mlp.register_forward_hook(lambda *_: ahead.append(bool(second._gathering)))
        with torch.no_grad():
            assert torch.equal(model(ids()).logits, model(ids()).logits)
        return ahead

    assert run_ranks(rank)[0] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("replicates", [False, True])
def test_the_profiler_shows_each_collective(replicates):
    def rank(_):
        model = fsdpfix.apply_fsdp2(seeded(lora_llama), replicate_adapters=replicates)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step(model)
        return [event.name for event in profile.events() if event.name.startswith("FSDP::")]

    names = run_ranks(rank)[0]
    assert names.count("FSDP::all_gather (base_model.model.model.layers.1)") == 2
    assert (
        "FSDP::all_reduce (replicated)" if replicates else "FSDP::post_backward_reduce"
    ) in names
