"""`apply_fsdp2` on a model that transformers or plain `fully_shard` has sharded."""

import warnings
from importlib import metadata

import pytest
import torch
from harness import count_collectives, device, layouts, parallel, run_ranks, stock
from harness.layouts import refusal
from scenarios import models

import fsdpfix
from fsdpfix.compat import fsdp2, meshes, tensors

from ..alike import adapted, assert_alike, assert_trains_alike, train

pytestmark = pytest.mark.skipif(fsdp2.api() is None, reason="needs FSDP2")


def config(**options):
    return models.lora_config(init_lora_weights=False, **options)


def llama_here():
    return layouts.seeded(parallel.llama).to(device())


@pytest.mark.stack
@pytest.mark.device(extra=False)
@pytest.mark.parametrize("order", ["adapter first", "units first"])
def test_plain_units_are_taken_over(order):
    if order == "units first" and metadata.version("peft").startswith("0.18."):
        pytest.skip(
            "this PEFT sizes an adapter by the local shard, and fails under plain FSDP2 too"
        )

    def check(rank):
        oracle = adapted(llama_here(), config(), 0)
        if order == "adapter first":
            model = stock.per_matrix(adapted(llama_here(), config(), 0))
            model(**layouts.batch(0)).loss.backward()
        else:
            model = adapted(stock.per_block_and_ends(llama_here()), config(), rank)
        layer = model.get_base_model().model.layers[0].mlp.up_proj
        memory = tensors.local(layer.weight).data_ptr()
        fsdpfix.apply_fsdp2(model)
        assert tensors.local(layer.weight).data_ptr() == memory
        train(model, [rank]), train(oracle, [0, 1])
        assert_alike(model, oracle)
        model.load_state_dict(model.state_dict())
        assert "already sharded" in refusal(fsdpfix.apply_fsdp2, model)

    run_ranks(check)


@pytest.mark.slow
@parallel.needs_transformers
@pytest.mark.parametrize("reshards", [False, pytest.param(True, marks=pytest.mark.extra)])
def test_what_peft_froze_while_it_was_unsharded_stays_frozen(llama, reshards):
    def check(rank):
        def load():
            base = parallel.load(llama, "fsdp")
            layouts.logits(base)
            model = adapted(base, config(), rank)
            if reshards:
                model.set_adapter("default")
            return model

        plain, model = load(), load()
        for _ in range(2):
            plain(**layouts.batch(0, rank)).loss.backward()
        assert plain.lm_head.weight.grad is not None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fsdpfix.apply_fsdp2(model)
        assert any("frozen while unsharded" in str(each.message) for each in caught) == reshards
        assert_trains_alike(model, adapted(parallel.load(llama), config(), 0), "fsdp")

    run_ranks(check, 4)


@pytest.mark.slow
def test_the_units_settings_are_kept_or_named():
    def check(rank):
        policy = fsdp2.api().MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        base = stock.per_block(llama_here(), {"mp_policy": policy, "reshard_after_forward": False})
        other = meshes.api().init_device_mesh(device().type, (2,), mesh_dim_names=("other",))
        model = fsdpfix.apply_fsdp2(adapted(base, config()), {"mesh": other})
        output = model(**layouts.batch(0, rank))
        with count_collectives() as counted:
            output.loss.backward()
        assert output.logits.dtype == torch.bfloat16 and not counted.calls["allgather"]

        base = llama_here()
        fsdp2.api().fully_shard(base.lm_head, mp_policy=policy)
        model = adapted(stock.per_block(base), config())
        assert "differ in their mp_policy" in refusal(fsdpfix.apply_fsdp2, model)
        assert "outside this module" in refusal(fsdpfix.apply_fsdp2, base.model.norm)
        base.set_gradient_divide_factor(1.0)
        given = {"mp_policy": policy}
        assert "divide factor" in refusal(fsdpfix.apply_fsdp2, model, given)

    run_ranks(check)
