"""`gathered` under FSDP2, and what a gather sends."""

import pytest
import torch
from harness import count_collectives, device, needs_bitsandbytes, needs_fsdp2, run_ranks
from harness.layouts import LAYOUTS, layouts, seeded, world_of
from harness.memory import track_memory
from scenarios import models as m

from fsdpfix import FsdpFixError, apply_fsdp2, gathered
from fsdpfix.compat import fsdp2, tensors

from .test_residency import counted, ids, lora, step

pytestmark = [needs_fsdp2, pytest.mark.device(extra=True)]


@pytest.mark.parametrize("resident", [False, True])
def test_nothing_is_sent_inside_gathered(resident):
    def rank(index):
        model, reference = apply_fsdp2(lora(tied=False), resident=resident), lora(tied=False)
        step(model)
        usual = counted(step, model).calls
        options = {"input_ids": ids(), "max_new_tokens": 3, "do_sample": False}
        with track_memory() as memory:
            with gathered(model), gathered(model), count_collectives() as counts:
                if index == 0:
                    assert torch.equal(model.generate(**options), reference.generate(**options))
                    part, same = (
                        x.get_base_model().model.layers[2].mlp for x in (model, reference)
                    )
                    x = torch.ones(m.WIDTH, device=device())
                    assert torch.equal(part(x), same(x))
                    del x
            assert (counts.total, memory.settled(0)) == (0, 0)
        assert counted(step, model).calls == usual

    run_ranks(rank)


def test_gathered_restores_after_an_exception_and_refuses_backward():
    def rank(_):
        model = apply_fsdp2(lora())
        with pytest.raises(FsdpFixError, match="train outside"), gathered(model):
            step(model)
        assert all(tensors.is_dtensor(p) and p.grad is None for p in model.parameters())
        loss = model(input_ids=ids(), labels=ids()).loss
        with gathered(model), torch.no_grad():  # between a forward pass and its backward
            model(ids())
        loss.backward()
        reference = lora()
        reference(input_ids=ids(), labels=ids()).loss.backward()
        for param, expected in zip(model.parameters(), reference.parameters(), strict=True):
            if expected.requires_grad:
                assert torch.allclose(tensors.full_tensor(param.grad), expected.grad, atol=1e-6)

    run_ranks(rank)


def test_an_edit_that_would_be_rounded_is_refused():
    def rank(_):
        model = apply_fsdp2(lora(), {"mp_policy": fsdp2.api().MixedPrecisionPolicy(torch.bfloat16)})
        before = [tensors.local(p).clone() for p in model.parameters()]
        with gathered(model), torch.no_grad():
            model(ids())
        with pytest.raises(FsdpFixError, match="outside the block"), gathered(model):
            model.merge_adapter()
        assert all(map(torch.equal, map(tensors.local, model.parameters()), before))

    run_ranks(rank)


def bf16_policy():
    return {"mp_policy": fsdp2.api().MixedPrecisionPolicy(torch.bfloat16)}


def test_weights_assigned_from_one_vector_are_kept():
    def assign(model):
        params = list(model.parameters())
        vector = 2 * torch.nn.utils.parameters_to_vector(params).detach()
        # Off by one element, as after any parameter of odd size.
        torch.nn.utils.vector_to_parameters(torch.cat([vector[:1], vector])[1:], params)

    def rank(index):
        model, reference = apply_fsdp2(lora()), lora()
        with gathered(model):
            assign(model)
        assign(reference)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert torch.equal(tensors.full_tensor(ours).cpu(), theirs.cpu())

    run_ranks(rank)


def test_an_edit_of_one_ranks_rows_is_refused_on_all():
    def rank(_):
        model = apply_fsdp2(lora(), bf16_policy())
        with pytest.raises(FsdpFixError, match="embed_tokens"), gathered(model):
            model.get_input_embeddings().weight.data[0] = 1

    run_ranks(rank)


def large():
    """No number of ranks divides some of its weights."""
    return seeded(lambda: m.lora(m.llama(hidden_size=128, intermediate_size=1543))).to(device())


def check_large(model, dtype=torch.float32):
    reference = large()
    for param in reference.parameters():
        param.data = param.data.to(dtype)
    loss = model(input_ids=ids(), labels=ids()).loss
    for _ in range(2):  # before and after a backward pass
        with count_collectives() as counts, gathered(model):
            for got, want in zip(model.parameters(), reference.parameters(), strict=True):
                assert got.dtype == dtype and torch.equal(got, want)
        if loss is not None:
            loss = loss.backward()
    reference(input_ids=ids(), labels=ids()).loss.backward()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        if want.requires_grad:
            torch.testing.assert_close(tensors.full_tensor(got.grad).to(want), want.grad)
    return counts.bytes["allgather"] / sum(
        p.numel() * p.element_size() for p in reference.parameters()
    )


FSDP2 = ["fsdp2", "fsdp2-resident", "fsdp2-hybrid", "fsdp2-offloaded", "fsdp2-by-column"]


@pytest.mark.parametrize("layout", layouts(["fsdp2"], ["fsdp2"], FSDP2))
def test_large_weights_arrive_whole(layout):
    share = run_ranks(lambda _: check_large(LAYOUTS[layout](large())), world_of(layout))[0]
    if layout == "fsdp2":
        assert 1 <= share < 1.01  # every weight once, with its padding


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 3])
def test_large_weights_arrive_cast(world):
    run_ranks(lambda _: check_large(apply_fsdp2(large(), bf16_policy()), torch.bfloat16), world)


@needs_bitsandbytes
@pytest.mark.parametrize("reshard", [True, pytest.param(2, marks=pytest.mark.slow)])
def test_4_bit_weights_stored_as_floats_travel_as_bytes(reshard):
    """As bfloat16, CUDA's copy would change every packed word that looks like a NaN."""

    def build():
        return m.lora(m.quantized(m.llama().bfloat16(), torch.bfloat16)).to(device())

    def rank(_):
        model, reference = (
            apply_fsdp2(seeded(build), {"reshard_after_forward": reshard}),
            seeded(build),
        )
        with count_collectives() as counts:
            step(model)
        assert counts.dtypes.count(torch.bfloat16) == 2  # the embedding and the head
        assert torch.equal(model(ids()).logits, reference(ids()).logits)

    run_ranks(rank, 2 if reshard is True else 4)


@pytest.mark.stack
def test_packed_weights_travel_as_bytes_without_bitsandbytes_too():
    def rank(_):
        model, reference = lora().bfloat16(), lora().bfloat16()
        for block in model.get_base_model().model.layers:
            block.mlp.up_proj.weight.bnb_quantized = True
        apply_fsdp2(model)
        with count_collectives() as counts:
            assert torch.equal(model(ids()).logits, reference(ids()).logits)
        assert counts.dtypes == [torch.bfloat16, *[torch.uint8] * 4]

    run_ranks(rank)
