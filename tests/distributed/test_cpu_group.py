"""When the host waits for the device or for other ranks, and on which streams gathers run."""

import math
import os
import resource
import time
import warnings
from contextlib import nullcontext
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from harness import RankError, device, needs_fsdp2, needs_simulated, run_ranks, simulated
from harness.layouts import batch, seeded
from scenarios import models

import fsdpfix
from fsdpfix.compat import tensors
from fsdpfix.distributed import cpu_group
from fsdpfix.distributed.ranks import Ranks
from fsdpfix.weights.adapters import adapter_folder
from fsdpfix.weights.formats.tensor_files import Files
from fsdpfix.weights.loading import pretrained


def build():
    return seeded(lambda: models.lora(models.Plain(), ["up", "down"]))


def mesh(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("sim", shape, mesh_dim_names=("a", "b", "c")[: len(shape)])


def third_step(model):
    """Its host syncs, the stream of each of its gathers, and its loss."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for step in range(3):
        inputs = batch(step, dist.get_rank())
        simulated.take("sync", "comm")
        loss = model(**inputs)
        loss.backward()
        fsdpfix.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return simulated.take("sync"), gather_streams(), loss.item()


def gather_streams():
    names = (event.text.split()[0].split("@") for event in simulated.take("comm"))
    return [stream for name, stream in names if name.endswith("_allgather_base_")]


LAYOUTS = {
    "default": (2, dict, {}),
    "resident": (2, dict, {"resident": True}),
    "partly resident": (2, dict, {"resident": 25_000}),
    "blocks reduce": (2, dict, {"is_lora": False, "resident": True}),
    "hybrid": (4, lambda: {"mesh": mesh(2, 2)}, {"resident": True}),
    "sub-mesh": (4, lambda: {"mesh": mesh(2, 2)["b"]}, {"resident": True}),
    "hybrid sub-mesh": (4, lambda: {"mesh": mesh(2, 2, 1)["a", "c"]}, {"resident": True}),
}


@needs_simulated
@pytest.mark.parametrize(
    "name",
    [*list(LAYOUTS)[:2], *(pytest.param(n, marks=pytest.mark.slow) for n in list(LAYOUTS)[2:])],
)
def test_a_step_never_waits_for_the_device_or_gathers_on_its_compute_stream(name):
    world, kwargs, options = LAYOUTS[name]

    def case(rank):
        model = fsdpfix.apply_fsdp2(build(), kwargs(), **options)
        syncs, streams, _ = third_step(model)
        assert not syncs and "0" not in streams
        assert bool(streams) == (name != "hybrid sub-mesh")  # which has one shard
        with fsdpfix.gathered(model):
            assert "0" not in gather_streams()

    run_ranks(case, world, backend="sim")


@needs_simulated
@pytest.mark.slow
def test_an_fsdp1_step_never_waits_for_the_device():
    assert run_ranks(lambda r: third_step(fsdpfix.apply_fsdp1(build()))[0], backend="sim") == [
        [],
        [],
    ]


@needs_simulated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("apply", "half"),
    [
        (fsdpfix.apply_fsdp2, lambda: {"mesh": mesh(2, 2)["b"]}),
        (fsdpfix.apply_fsdp1, lambda: {"process_group": dist.new_group([0, 1])}),
    ],
    ids=["fsdp2", "fsdp1"],
)
def test_only_the_ranks_of_a_subgroup_need_to_shard(apply, half):
    def case(rank):
        kwargs = half()
        if rank < 2:
            assert not third_step(apply(build(), kwargs))[0]

    run_ranks(case, 4, backend="sim")


@needs_simulated
@pytest.mark.slow
def test_gathered_waits_for_the_device_once():
    def case(rank):
        model = fsdpfix.apply_fsdp2(build())
        simulated.take("sync")
        with fsdpfix.gathered(model):
            pass
        return len(simulated.take("sync"))

    assert run_ranks(case, backend="sim") == [1, 1]


@needs_simulated
@pytest.mark.slow
@pytest.mark.parametrize("broken", [[0, 1], [1]])
def test_without_gloo_a_step_waits_for_the_device_and_is_the_same(broken):
    def case(rank, broken=()):
        if rank in broken:
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = fsdpfix.apply_fsdp2(build(), resident=True)
        told = any("gloo cannot connect" in str(each.message) for each in caught)
        syncs, streams, loss = third_step(model)
        assert (told, bool(syncs)) == (bool(broken),) * 2 and len(streams) == 1 and streams != ["0"]
        if rank:  # an edit that only one rank sees
            tensors.local(model.base_model.model.head.weight).data.mul_(2)
        return loss, model(**batch(5)).item()

    assert run_ranks(lambda r: case(r, broken), backend="sim") == run_ranks(case, backend="sim")


@needs_simulated
@pytest.mark.slow
def test_gloo_is_left_out_if_a_rank_is_short_of_sockets():
    def case(rank):
        if rank:
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 8,) * 2)
        with pytest.warns(UserWarning, match="ulimit -n"):
            assert third_step(fsdpfix.apply_fsdp2(build()))[0]

    run_ranks(case, backend="sim")


def slowed(function):
    """Rank 0 takes longer than the process group waits."""

    def call(*args, **kwargs):
        time.sleep(5 * (dist.get_rank() == 0))
        return function(*args, **kwargs)

    return call


@needs_simulated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "with_gloo"),
    [
        (pretrained, "_load", True),
        (adapter_folder, "read", True),
        (Files, "__init__", True),
        (Files, "__init__", False),
    ],
)
def test_a_slow_load_or_save_outlasts_the_timeout(tmp_path, owner, name, with_gloo):
    def case(rank):
        from torch.distributed.device_mesh import DeviceMesh

        dist.barrier()
        short = DeviceMesh.from_group(dist.new_group(timeout=timedelta(seconds=3)), "sim")
        if not with_gloo:
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        setattr(owner, name, slowed(getattr(owner, name)))
        model = fsdpfix.from_pretrained(
            tmp_path, adapter=models.lora_config(), fsdp_kwargs={"mesh": short}
        )
        if owner is adapter_folder:
            fsdpfix.save_adapter(model, tmp_path / "adapter")
            fsdpfix.load_adapter(model, tmp_path / "adapter")
        fsdpfix.save_merged(model, tmp_path / "merged")

    models.llama().save_pretrained(tmp_path)
    with nullcontext() if with_gloo else pytest.raises(RankError, match="Timed out"):
        run_ranks(case, backend="sim")
    assert (tmp_path / "merged/model.safetensors").exists() == with_gloo


@needs_simulated
@pytest.mark.slow
def test_a_rank_that_never_comes_is_waited_for_only_as_long_as_usual():
    def case(rank):
        dist.barrier()
        ranks = Ranks.of_group(dist.new_group(timeout=timedelta(seconds=3)))
        assert ranks.cpu_groups
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out"), ranks.raise_on_all_ranks("save"):
                pass

    run_ranks(case, backend="sim")


@pytest.mark.stack
def test_host_groups_can_be_made_on_this_torch():
    def case(rank):
        groups = cpu_group._make(dist.group.WORLD, device())
        values = [torch.tensor([rank, -rank]) for _ in range(2)]
        cpu_group._reduce(groups.usual, values[0])
        cpu_group._reduce(groups.long, values[1])
        timeout = cpu_group._timeout(dist.group.WORLD, device())
        return [each.tolist() for each in values], timeout.total_seconds()

    assert run_ranks(case, timeout=47) == [([[1, 0], [1, 0]], 47)] * 2


@pytest.mark.parametrize("world", [3, pytest.param(6, marks=pytest.mark.slow)])
def test_a_maximum_takes_a_logarithmic_number_of_messages(world):
    def case(rank):
        gloo = Mock(wraps=cpu_group._make(dist.group.WORLD, torch.device("cpu")).usual)
        own = torch.arange(world) == rank
        assert cpu_group._reduce(gloo, own * (rank + 1)).tolist() == [*range(1, world + 1)]
        return gloo.send.call_count

    assert run_ranks(case, world, backend="gloo") == [math.ceil(math.log2(world))] * world


@needs_fsdp2
@pytest.mark.slow
def test_the_axes_of_a_mesh_wait_as_long_as_the_world():
    def case(rank):
        from torch.distributed.device_mesh import init_device_mesh

        grid = init_device_mesh(device().type, (2, 2), mesh_dim_names=("a", "b"))

        def seconds():
            return [cpu_group.seconds_to_wait(grid.get_group(n), device()) for n in range(2)]

        assert max(seconds()) <= 1800
        fsdpfix.apply_fsdp2(build(), {"mesh": grid})
        assert seconds() == [7200, 7200]

    run_ranks(case, 4, timeout=7200, limit=90)
