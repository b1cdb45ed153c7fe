"""Weights that a framework keeps different on each rank."""

import warnings

import pytest
import torch
from harness import device, layouts, run_ranks, stock
from harness.layouts import refusal
from torch import nn

import fsdpfix
from fsdpfix.compat import fsdp2

from .alike import TOLERANCE, whole

pytestmark = pytest.mark.skipif(fsdp2.api() is None, reason="needs FSDP2")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.experts = nn.Linear(4, 4), nn.ModuleList()

    def forward(self, x, number):
        return self.shared(x) + self.experts[number](x).mean(-1, keepdim=True)


class Model(nn.Module):
    """It has the experts of `ranks`, each of its own size."""

    def __init__(self, ranks):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Block(), Block()])
        for at, block in enumerate(self.blocks):
            for rank in ranks:
                torch.manual_seed(10 * at + rank)
                block.experts.append(nn.Linear(4, 2 + rank))
                block.experts[-1].register_buffer("number", torch.tensor(rank))
        self.to(device())

    def forward(self, rank, number=0):
        x = torch.full((1, 4), rank + 1.0, device=device())
        for block in self.blocks:
            x = block(x, number)
        return x.square().mean()

    def own(self):
        return [param for block in self.blocks for param in block.experts.parameters()]


@pytest.mark.stack
@pytest.mark.device(extra=False)
def test_each_rank_keeps_and_trains_its_own():
    def check(rank):
        model, oracle = Model([rank]), Model([0, 1])
        fsdpfix.apply_fsdp2(model, {"ignored_params": set(model.own())})
        assert model.blocks[0].experts[0].number == rank
        model.blocks[1].experts.load_state_dict(model.blocks[1].experts.state_dict(), assign=True)
        model(rank).backward()
        for param in model.own():
            param.grad /= 2  # the framework's part
        ((oracle(0, 0) + oracle(1, 1)) / 2).backward()
        norms = [fsdpfix.clip_grad_norm_(each.parameters(), 0.1) for each in (model, oracle)]
        torch.testing.assert_close(*norms, **TOLERANCE)
        for name, param in model.named_parameters():
            theirs = oracle.get_parameter(name.replace("experts.0", f"experts.{rank}"))
            torch.testing.assert_close(whole(param), whole(theirs))
            torch.testing.assert_close(whole(param.grad), whole(theirs.grad), **TOLERANCE)
        assert "collection of parameters" in refusal(
            fsdpfix.apply_fsdp2, Model([0]), {"ignored_params": ["blocks.0.experts"]}
        )

    run_ranks(check)


def said(shard, model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shard(model)
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1"])
def test_replacing_a_frozen_weight_is_announced(layout):
    def check(rank):
        model = layouts.seeded(layouts.lora_llama)
        for param in filter(lambda each: each.requires_grad, model.parameters()):
            param.data += rank
        assert "not the same on every rank" not in said(layouts.LAYOUTS[layout], model)
        model = layouts.seeded(layouts.lora_llama)
        model.lm_head.weight.data += rank
        assert "lm_head.weight: frozen, but not the same" in said(layouts.LAYOUTS[layout], model)

    run_ranks(check)


@pytest.mark.slow
def test_what_plain_units_ignored_stays_ignored_and_an_ignored_adapter_is_announced(tmp_path):
    def check(rank):
        model = Model([rank])
        own = {param.requires_grad_(False) for param in model.own()}
        fsdpfix.apply_fsdp2(stock.per_block(model, {"ignored_params": own}))
        assert set(model.own()) == own and model(rank) == Model([rank])(rank)

        model = Model([0])
        stock.per_block(model, {"ignored_params": set(model.own())})
        assert "not sharded by the model's own units" in said(fsdpfix.apply_fsdp2, model)

        model = layouts.lora_llama()
        own = nn.Linear(2, 2 + rank).requires_grad_(False)
        model.get_base_model().add_module(f"expert_{rank}", own)
        fsdpfix.apply_fsdp2(model, {"ignored_params": set(own.parameters())})
        model(**layouts.batch(0, rank)).loss.backward()
        fsdpfix.save_adapter(model, tmp_path / "adapter")
        fsdpfix.load_adapter(model, tmp_path / "adapter")
        fsdpfix.save_checkpoint(model, None, tmp_path / "checkpoint")
        fsdpfix.load_checkpoint(model, None, tmp_path / "checkpoint")
        assert "expert_0" in refusal(fsdpfix.save_merged, model, tmp_path / "merged")

        model = layouts.lora_llama()
        given = {"ignored_params": [param for param in model.parameters() if param.requires_grad]}
        assert "each rank trains its own" in said(lambda m: fsdpfix.apply_fsdp2(m, given), model)

    run_ranks(check)
