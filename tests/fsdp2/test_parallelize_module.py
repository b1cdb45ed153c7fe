"""torch's tensor parallelism with FSDP, against one process."""

import pytest
import torch
from harness import device, layouts, parallel, run_ranks, stock
from harness.layouts import refusal

import fsdpfix
from fsdpfix.compat import fsdp2, meshes

from .alike import adapted, assert_trains_alike, whole

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not fsdp2.places_shards(), reason="needs 2.6")]
extra = pytest.mark.extra


def mesh_of(*names, shape=(2, 2)):
    return meshes.api().init_device_mesh(device().type, shape, mesh_dim_names=names)


def cut(model, mesh, suffix="", factors=False, sequence=False):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    along = Shard(1) if sequence else Replicate()
    for layer in model.model.layers:
        plan = {}
        for name, _ in layer.named_modules():
            if name.endswith(("o_proj", "down_proj")):
                plan[name + suffix] = tp.RowwiseParallel(output_layouts=along)
                plan |= {f"{name}.lora_A.default": tp.RowwiseParallel()} if factors else {}
            elif name.endswith("_proj"):
                plan[name + suffix] = tp.ColwiseParallel()
                plan |= {f"{name}.lora_B.default": tp.ColwiseParallel()} if factors else {}
        if sequence:  # in the MLP alone, which is then given a DTensor
            plan["self_attn.o_proj"] = tp.RowwiseParallel()
            plan["mlp"] = tp.PrepareModuleInputOutput(
                input_layouts=Replicate(),
                desired_input_layouts=Shard(1),
                output_layouts=Shard(1),
                desired_output_layouts=Replicate(),
            )
        tp.parallelize_module(layer, mesh, plan)
    return model


def start_like(model, oracle):
    with torch.no_grad():
        for (name, ours), theirs in zip(model.named_parameters(), oracle.parameters(), strict=True):
            theirs.copy_(whole(ours)) if "lora_" in name else None


@pytest.mark.parametrize(
    "order",
    [
        pytest.param("cut first", marks=[pytest.mark.stack, pytest.mark.device(extra=True)]),
        *(
            pytest.param(order, marks=extra)
            for order in (
                "adapter first",
                "own plan",
                "other name",
                "sequence",
                "sharded",
                "no dp",
                "replicated",
            )
        ),
    ],
)
def test_it_equals_one_process(order):
    def check(rank):
        axis = "model" if order == "other name" else "tp"
        mesh = mesh_of(axis, shape=(4,)) if order == "no dp" else mesh_of("dp", axis)
        config = parallel.lora_config(**{"lora_bias": True} if order == "sequence" else {})
        base, oracle = (layouts.seeded(parallel.llama).to(device()) for _ in range(2))
        if order in ("adapter first", "own plan", "sharded"):
            model = adapted(base, config, rank)
            cut(base, mesh[axis], ".base_layer", factors=order != "adapter first")
            if order == "sharded":
                stock.per_block(model, {"mesh": mesh["dp"]})
        else:
            cut(base, mesh[axis], sequence=order == "sequence")
            model = adapted(base, config, rank)
        given = {"cut first": mesh, "adapter first": order == "adapter first" and mesh["dp"]}
        kwargs = {"mesh": given.get(order)}
        fsdpfix.apply_fsdp2(model, kwargs, replicate_adapters=order == "replicated")
        start_like(model, oracle := adapted(oracle, config))
        layout = "tp4" if order == "no dp" else "tp2"
        assert_trains_alike(model, oracle, layout)
        for each in model, oracle:
            torch.manual_seed(3)
            each.add_adapter("late", parallel.lora_config())
            each.set_adapter("late")
        assert_trains_alike(model, oracle, layout)

    run_ranks(check, 4)


@extra
def test_a_loss_that_is_a_dtensor():
    def check(rank):
        from torch.distributed.tensor import parallel as tp

        mesh, config = mesh_of("dp", "tp"), parallel.lora_config()
        base, oracle = (adapted(layouts.seeded(parallel.llama).to(device()), config) for _ in "ab")
        cut(base.get_base_model(), mesh["tp"], ".base_layer")
        tp.parallelize_module(base.lm_head, mesh["tp"], tp.ColwiseParallel(use_local_output=False))
        model = fsdpfix.apply_fsdp2(base)
        ids = layouts.batch(0)["input_ids"]
        for each in model, oracle:
            with tp.loss_parallel():
                logits = each(input_ids=ids).logits.flatten(0, 1)
                torch.nn.functional.cross_entropy(logits, ids.flatten()).backward()
        norms = (fsdpfix.clip_grad_norm_(each.parameters(), 1.0) for each in (model, oracle))
        torch.testing.assert_close(*norms)

    run_ranks(check, 4)


def test_a_mesh_is_never_taken_for_what_it_is_not():
    def check(rank):
        def refused(mesh, base=None):
            model = adapted(base or parallel.llama(), parallel.lora_config())
            return refusal(fsdpfix.apply_fsdp2, model, {"mesh": mesh})

        mesh = mesh_of("dp", "tp")
        assert "Call parallelize_module first" in refused(mesh)
        assert "Pipeline parallelism" in refused(mesh_of("pp", "dp"))
        assert "Flatten" in refused(mesh_of("a", "b", "c", shape=(2, 2, 1)))
        sharded = stock.per_block(cut(parallel.llama(), mesh["tp"]), {"mesh": mesh["dp"]})
        assert "before fully_shard" in refused(None, sharded)
        world = mesh_of("dp", shape=(4,))
        assert "includes the ranks that cut" in refused(world, cut(parallel.llama(), mesh["tp"]))
        assert "without names" in refused(
            None, cut(parallel.llama(), meshes.api().init_device_mesh(device().type, (4,)))
        )
        model = fsdpfix.apply_fsdp2(parallel.llama(), {"mesh": mesh_of("dp", "tp", shape=(4, 1))})
        assert model.lm_head.weight.device_mesh.mesh_dim_names == ("dp",)

    run_ranks(check, 4)
