"""Weights that a framework keeps different on each rank."""

import warnings

import pytest
import torch
from harness import device, layouts, run_alone, run_ranks, stock
from harness.layouts import refusal
from scenarios import models
from torch import nn

import fsdpfix
from fsdpfix.compat import fsdp2
from fsdpfix.fsdp2 import rank_local_bases
from fsdpfix.planning import tree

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


def with_own_layer(rank, build=layouts.lora_llama):
    """A model in which one adapted layer differs by rank, and that layer's weight."""
    model = layouts.seeded(build).to(device())
    weight = next(p for name, p in model.named_parameters() if "q_proj" in name)
    weight.data *= 1 + rank
    return model, weight


@pytest.mark.extra
@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["q_proj"]}],
    ids=["dora", "pissa", "kept"],
)
def test_a_shared_adapter_is_not_computed_from_weights_that_differ(options):
    peft = pytest.importorskip("peft", "0.22")

    def config(targets=None):
        targets = targets or ["k_proj" if "modules_to_save" in options else "q_proj"]
        return models.lora_config(targets, **options)

    def sharded(rank, build):
        model, weight = with_own_layer(rank, build)
        return fsdpfix.apply_fsdp2(model, {"ignored_params": {weight}})

    def check(rank):
        for build, add in [
            (
                lambda: models.lora(models.llama(), ["v_proj"]),
                lambda m: m.add_adapter("b", config()),
            ),
            (models.llama, lambda m: m.add_adapter(config())),
        ]:
            model = sharded(rank, build)
            before, keys = layouts.logits(model), [*model.state_dict()]
            assert "differs between the ranks" in refusal(add, model)
            assert [*model.state_dict()] == keys and layouts.logits(model).equal(before)
            assert "b" not in getattr(model, "peft_config", {})
            add(model := sharded(0, build))  # they are ignored, but alike
            add(plain := with_own_layer(0, build)[0])
            torch.testing.assert_close(*map(layouts.logits, (model, plain)), atol=1e-4, rtol=0)

        model = with_own_layer(rank, models.llama)[0]
        before, model = layouts.logits(model), peft.get_peft_model(model, config())
        layer = model.get_base_model().model.layers[0].self_attn.q_proj
        base = set(tree.base_layer(layer).parameters())
        assert "q_proj.weight" in refusal(fsdpfix.apply_fsdp2, model, {"ignored_params": base})
        fsdpfix.apply_fsdp2(model, {"ignored_params": set(layer.parameters())})
        torch.testing.assert_close(layouts.logits(model), before, atol=1e-4, rtol=0)

    run_ranks(check)


@pytest.mark.extra
def test_an_adapter_that_no_hook_saw_is_refused_before_it_is_broadcast():
    peft = pytest.importorskip("peft", "0.22")

    def check(rank):
        model, weight = with_own_layer(rank, models.llama)
        fsdpfix.apply_fsdp2(model, {"ignored_params": {weight}})
        before = layouts.logits(model)
        model.add_adapter(models.lora_config(), "plain")
        torch.testing.assert_close(layouts.logits(model), before)
        config = models.lora_config(["layers.0.self_attn.q_proj"], use_dora=True)
        peft.inject_adapter_in_model(config, model)
        assert "differs between the ranks" in refusal(layouts.logits, model)

    run_ranks(check)


@pytest.mark.extra
def test_every_method_that_starts_from_the_base_is_known(tmp_path):
    peft = pytest.importorskip("peft", "0.22")
    from methods.table import METHODS

    def start(method, noise):
        base = method.base()
        for name, param in base.named_parameters():
            param.data += noise * torch.randn_like(param) * ("embed" not in name)
        options = method.options(tmp_path) if callable(method.options) else method.options
        old, config = (
            set(base.parameters()),
            peft.PEFT_TYPE_TO_CONFIG_MAPPING[method.kind](**options),
        )
        torch.manual_seed(0)
        method.before(base, config)
        named = peft.get_peft_model(base, config).named_parameters()
        return config, [p for name, p in named if p not in old and "base_layer" not in name]

    def check():
        for name, method in METHODS.items():
            (config, one), (_, other) = start(method, 0), start(method, 0.1)
            assert rank_local_bases.reads_base(config) or all(map(torch.equal, one, other)), name

    run_alone(check)
