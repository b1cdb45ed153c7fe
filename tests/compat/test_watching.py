"""Noticing edits on a device, where copy-on-write marks may be missing or in the way."""

import pytest
import torch
from harness import device, needs_simulated, run_ranks, simulated
from harness.layouts import batch, seeded
from scenarios import models

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

pytestmark = needs_simulated


def build():
    return seeded(lambda: models.lora(models.Plain(), ["up", "down"]))


def head(model):
    return model.base_model.model.head.weight


@torch.no_grad()
def loss(model):
    return model(**batch(0)).item()


def leave_no_marks():
    """As torch 2.16 does under cudaMallocAsync or in a MemPool."""
    torch._lazy_clone = torch.clone


def test_resident_weights_stay_without_marks_and_an_edit_is_still_seen():
    def case(rank):
        leave_no_marks()
        model, whole = fsdpfix.apply_fsdp2(build(), resident=True), build().to(device())
        inputs = batch(0)
        for _ in range(2):
            simulated.take("comm", "sync")
            model(**inputs).backward()
        assert sum("allgather" in event.text for event in simulated.take("comm")) == 1
        assert len(simulated.take("sync")) == 1  # for the digests of all weights together
        if rank == 0:
            tensors.local(head(model)).data[0].add_(1)
        head(whole).data[0].add_(1)
        assert loss(model) == pytest.approx(loss(whole), rel=1e-5)

    run_ranks(case, backend="sim")


def swap_two_words(weight):
    """Neither a sum nor a sample of the bytes shows this."""
    weight.data[1, 2:6] = weight.data[1, 2:6].roll(2)


OPTIONS = {
    "default": lambda: ({}, {}),
    "resident": lambda: ({}, {"resident": True}),
    "offloaded": lambda: ({"offload_policy": fsdp2.api().CPUOffloadPolicy()}, {}),
    "no marks": lambda: leave_no_marks() or ({}, {"resident": True}),
}


@pytest.mark.parametrize(
    "name", [n if n == "resident" else pytest.param(n, marks=pytest.mark.slow) for n in OPTIONS]
)
def test_gathered_marks_no_weight_and_keeps_every_edit(name):
    def case(rank):
        kwargs, options = OPTIONS[name]()
        model, whole = fsdpfix.apply_fsdp2(build(), kwargs, **options), build()
        shard = head(model)
        for edit in swap_two_words, lambda weight: weight.data.mul_(2):
            with fsdpfix.gathered(model):
                # torch refuses a marked tensor while it captures a CUDA graph.
                assert not any(torch._C._is_cow_tensor(p) for p in model.parameters())
                edit(head(model))
            edit(head(whole))
            assert torch.equal(tensors.full_tensor(head(model)).cpu(), head(whole))
        with fsdpfix.gathered(model):  # the copy has the old values, which must not be put back
            tensors.local(shard).data.add_(1)
        marked = [torch._C._is_cow_tensor(tensors.local(p)) for p in model.parameters()]
        assert any(marked) == (name == "resident")
        head(whole).data.add_(1)
        assert torch.equal(tensors.full_tensor(head(model)).cpu(), head(whole))
        assert loss(model) == pytest.approx(loss(whole.to(device())), rel=1e-5)

    run_ranks(case, backend="sim")


@pytest.mark.slow
def test_a_nan_in_a_cast_weight_is_no_edit():
    def case(rank):
        model = build()
        head(model).data[0, 0] = torch.nan
        before = head(model).detach().clone()
        fsdpfix.apply_fsdp2(model, {"mp_policy": fsdp2.api().MixedPrecisionPolicy(torch.bfloat16)})
        with fsdpfix.gathered(model):
            pass
        torch.testing.assert_close(tensors.full_tensor(head(model)).cpu(), before, equal_nan=True)

    run_ranks(case, backend="sim")
