"""`resident=` under FSDP2: what it sends and what it holds."""

import math

import pytest
import torch
from harness import BACKEND, count_collectives, device, needs_fsdp2, run_ranks
from harness.memory import shared_buffer_bytes, track_memory
from scenarios import models as m
from torch.multiprocessing.reductions import StorageWeakRef

import fsdpfix
from fsdpfix import FsdpFixError, apply_fsdp2
from fsdpfix.compat import tensors
from fsdpfix.planning.sizes import parse_budget

pytestmark = needs_fsdp2


def lora(tied=True):
    torch.manual_seed(0)
    return m.lora(m.llama(tied, num_hidden_layers=4)).to(device())


# The all-reduce that asks whether any rank edited a resident weight. Beside a device, it runs on
# a group that the count does not see.
BETWEEN_CPUS = int(BACKEND == "gloo")


def ids():
    return torch.arange(4, device=device())[None]


def step(model):
    model(input_ids=ids(), labels=ids()).loss.backward()
    model.zero_grad()


def counted(action, *args):
    with count_collectives() as counts:
        action(*args)
    return counts


def frozen_bytes(module):
    return sum(4 * p.numel() for p in module.parameters() if not p.requires_grad)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (True, math.inf),
        (False, 0),
        (4096, 4096),
        ("8GiB", 8 * 2**30),
        ("1.5 gb", 1.5e9),
        (2e9, 2e9),
    ],
)
def test_budgets(given, expected):
    assert parse_budget(given) == expected


@pytest.mark.parametrize("given", [-1, "8 gigs", "nan", [1]])
def test_bad_budgets(given):
    with pytest.raises(FsdpFixError, match="resident is"):
        parse_budget(given)


@pytest.mark.stack
@pytest.mark.parametrize("tied", [True, False])
def test_a_fully_resident_step_sends_only_adapters(tied):
    def rank(_):
        model = apply_fsdp2(lora(tied), resident=True)
        step(model)
        counts = counted(step, model)
        assert counts.calls == {"allgather": 1, "reducescatter": 1, "allreduce": 1 + BETWEEN_CPUS}
        assert counts.bytes["allgather"] == counts.bytes["reducescatter"]
        assert all(map(tensors.is_dtensor, model.parameters()))

    run_ranks(rank)


def test_traffic_falls_with_the_budget_and_memory_stays_within_it():
    def rank(_):
        block = frozen_bytes(lora().get_base_model().model.layers[0])
        rows = []
        for budget in (0, block + 100, int(2.5 * block)):
            model = apply_fsdp2(lora(), resident=budget)
            with track_memory() as memory:
                step(model)
                shared = shared_buffer_bytes(model)
                held = memory.settled(budget // block * block + shared) - shared
                fsdpfix.purge_fsdp(model)
                assert memory.settled(0) == 0
            step(model)
            assert held <= budget
            rows.append((held, counted(step, model).bytes["allgather"]))
        return block, rows

    block, (none, one, two) = run_ranks(rank)[0]
    assert (none[0], one[0]) == (0, block)
    assert none[1] - one[1] == 2 * block
    assert two[0] >= 2 * block and none[1] - two[1] >= 4 * block


@pytest.mark.parametrize("pinned", [False, True])
def test_an_edit_on_one_rank_regathers_that_unit_on_all(pinned):
    def rank(index):
        model, reference = apply_fsdp2(lora(), resident=True), lora()
        name = "base_model.model.model.layers.1.mlp.up_proj.weight"
        shard = tensors.local(model.get_parameter(name))
        if pinned:  # like pinned memory, shared memory cannot be marked copy-on-write
            shard.share_memory_()
        step(model)
        if index == 1:
            shard.data[-1] = 3.0
        reference.get_parameter(name).data[-1] = 3.0
        with torch.no_grad(), count_collectives() as counts:
            logits = model(ids()).logits
        assert torch.allclose(logits, reference(ids()).logits)
        assert counts.calls["allgather"] == 2  # the block, and the adapters
        assert counted(step, model).total == 3 + BETWEEN_CPUS

    run_ranks(rank)


@pytest.mark.stack
def test_a_replaced_shard_is_gathered_again():
    def rank(_):
        model, reference = apply_fsdp2(lora(), resident=True), lora()
        for param in model.parameters():  # as if pinned
            tensors.local(param).share_memory_()
        step(model)
        for each in model, reference:
            each.load_state_dict({k: 1.5 * v for k, v in each.state_dict().items()}, assign=True)
        torch.testing.assert_close(model(ids()).logits, reference(ids()).logits)

    run_ranks(rank)


@pytest.mark.stack
def test_a_moved_shard_leaves_nothing_behind():
    def rank(_):
        model = apply_fsdp2(lora(), resident=True)
        step(model)
        fsdpfix.purge_fsdp(model)
        weight = model.get_parameter("base_model.model.model.layers.1.mlp.up_proj.weight")
        old = StorageWeakRef(tensors.local(weight).untyped_storage())
        model._apply(torch.clone)  # what `.to(device)` does
        assert old.expired()

    run_ranks(rank)
