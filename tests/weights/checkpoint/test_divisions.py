"""Local shards of DTensors that are strided, or cut along several axes."""

import torch
from harness import device, parallel, run_ranks
from torch import nn

from fsdpfix.compat import meshes, tensors
from fsdpfix.weights.shards import transfer
from fsdpfix.weights.shards.view import View

pytestmark = parallel.needs_transformers


def _placed():
    """A module with a parameter of each layout, and their whole values."""
    api, shard = tensors.dtensor_api(), meshes.shard
    mesh = meshes.api().init_device_mesh(device().type, (2, 2), mesh_dim_names=("fsdp", "tp"))
    layouts = {
        "dense": ((5, 3), mesh["fsdp"], [shard(0)]),
        "columns": ((8, 3), mesh, [shard(0, 2), shard(0)]),
        "uneven": ((6, 3), mesh, [shard(0, 2), shard(0)]),
        "rows": ((3, 6), mesh, [shard(0), shard(1)]),
        "empty": ((1, 1), mesh, [shard(0), shard(1)]),
        "experts": ((5, 12), mesh, [shard(0), shard(1, 3)]),
        "fused": ((8, 3), mesh["tp"], [shard(0, 2)]),
        "replicated": ((5, 3), mesh, [shard(0), api.Replicate()]),
    }
    model, whole = nn.Module(), {}
    torch.manual_seed(0)
    for at, (name, (shape, on, placements)) in enumerate(layouts.items()):
        whole[name] = full = torch.randn(shape).to(device(), (torch.float32, torch.half)[at % 2])
        options = {"run_check": False, "shape": full.shape, "stride": full.stride()}
        like = api.DTensor.from_local(full, on, placements, **options)
        local = tensors.local_slice(full, like).clone(memory_format=torch.contiguous_format)
        param = nn.Parameter(api.DTensor.from_local(local, on, placements, **options))
        model.register_parameter(name, param)
    return model, whole


def _every_layout(rank):
    model, whole = _placed()
    view = View(model)
    assert view.ranks().size == 4
    full = transfer.all_gather(view.shards.values(), view.ranks())
    for name, shard in view.shards.items():
        assert full[shard].equal(whole[name]), name
        assert shard.local_slice(whole[name]).equal(shard.local), name


def test_every_layout():
    run_ranks(_every_layout, 4)
