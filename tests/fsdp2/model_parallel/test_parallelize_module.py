"""torch's tensor parallelism with FSDP, against one process."""

import pytest
import torch
from harness import device, layouts, parallel, run_ranks, stock
from harness.layouts import refusal
from torch import nn

import fsdpfix
from fsdpfix.compat import fsdp2, meshes, tensors

from ..alike import adapted, assert_trains_alike, whole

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


class Mixture(nn.Module):
    """Each expert takes every rank's rows, so that its gradient is a sum over the batches."""

    def __init__(self):
        super().__init__()
        self.dense, self.experts = nn.Linear(4, 4), nn.Module()
        self.experts.weight = nn.Parameter(torch.randn(2, 4))
        self.experts.forward = self.through_experts

    def through_experts(self, rows):
        if not tensors.is_dtensor(weight := self.experts.weight):
            return rows * weight.sum(0)
        api = tensors.dtensor_api()
        whole = weight.redistribute(placements=[api.Replicate()])
        return rows * whole.to_local(grad_placements=[api.Partial()]).sum(0)

    def forward(self, rows):
        return self.experts(self.dense(rows)).square().mean()


@extra
@pytest.mark.parametrize("name", ["ep", "dp"])
def test_experts_that_are_cut_by_hand(name):
    def check(rank):
        model, oracle = (layouts.seeded(Mixture).to(device()) for _ in range(2))
        api, mesh = tensors.dtensor_api(), mesh_of("ep", shape=(2,))
        weight = api.distribute_tensor(model.experts.weight, mesh, [api.Shard(0)])
        model.experts.weight = nn.Parameter(weight)
        fsdpfix.apply_fsdp2(model, {"mesh": mesh if name == "ep" else mesh_of("dp", shape=(2,))})
        rows = torch.rand(2, 3, 4, device=device())
        model(rows[rank]).backward(), oracle(rows).backward()
        grads = ({n: whole(p.grad) for n, p in each.named_parameters()} for each in (model, oracle))
        layouts.assert_same(*grads, rtol=1e-4, atol=1e-6)

    run_ranks(check)


def test_partial_gradients_and_different_images_are_noticed():
    def check(rank):
        from torch.distributed.tensor import parallel as tp

        def build(**options):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 8), nn.PReLU(), nn.Linear(8, 4)).to(device())
            plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
            tp.parallelize_module(model, mesh["tp"], plan).requires_grad_(False)
            model[1].requires_grad_()
            return fsdpfix.apply_fsdp2(model, **options)

        mesh = mesh_of("dp", "tp", shape=(1, 2))
        model, images = build(), torch.rand(2, 5, 4, device=device())
        assert "different batches" in refusal(model, images[rank])
        optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
        model(images[0]).square().sum().backward()
        assert "gradient of 1.weight differs" in refusal(optimizer.step)
        torch.distributed.all_reduce(tensors.local(model[1].weight.grad))
        optimizer.step()
        summed, model = model[1].weight.grad, build(replicate_adapters=True)
        assert "gradient of 1.weight differs" in refusal(model(images[0]).square().sum().backward)
        model = build(replicate_adapters=True)
        model[1].weight.register_hook(lambda grad: torch.distributed.all_reduce(grad))
        model(images[0]).square().sum().backward()
        torch.testing.assert_close(model[1].weight.grad, tensors.local(summed))

    run_ranks(check)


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
        assert "includes the ranks that split" in refused(world, cut(parallel.llama(), mesh["tp"]))
        assert "without names" in refused(
            None, cut(parallel.llama(), meshes.api().init_device_mesh(device().type, (4,)))
        )
        model = fsdpfix.apply_fsdp2(parallel.llama(), {"mesh": mesh_of("dp", "tp", shape=(4, 1))})
        assert model.lm_head.weight.device_mesh.mesh_dim_names == ("dp",)

    run_ranks(check, 4)
