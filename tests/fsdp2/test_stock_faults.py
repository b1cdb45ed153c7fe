"""Each FSDP2 fault with stock code. `test_scenarios` runs the same rows with fsdpfix."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from harness import BACKEND, RankError, count_collectives, needs_fsdp2, run_alone, stock
from harness.oracle import Fsdp2, assert_equals_oracle, distance
from scenarios import TABLE, rows

from fsdpfix import apply_fsdp2

pytestmark = needs_fsdp2
SUMS = BACKEND == "gloo" and torch.__version__ < (2, 9)
averages = pytest.mark.skipif(SUMS, reason="here stock FSDP2 gets every gradient wrong")


@pytest.mark.stack
@pytest.mark.parametrize("name", rows(["bf16-base", "bf16-tied-base", "bf16-biases"]))
def test_mixed_dtypes_stop_stock_fsdp2(name):
    if name != "bf16-biases" and torch.__version__ >= (2, 8):
        pytest.skip("torch 2.8 lets frozen parameters have another dtype")
    with pytest.raises(RankError, match="uniform original parameter dtype"):
        distance(TABLE[name], Fsdp2(stock.per_block))


@pytest.mark.stack
def test_gloo_sums_where_it_should_average_on_old_torch():
    share, _ = distance(TABLE["lora-sgd"], Fsdp2(stock.per_block))
    assert share > 0.5 if SUMS else share < 1e-4
    assert_equals_oracle(TABLE["lora-sgd"], Fsdp2())


@averages
@pytest.mark.parametrize(
    "name", rows(["skipped-experts", "own-seed", "ema-by-assignment", "accumulation-abandoned"])
)
def test_stock_fsdp2_is_silently_wrong(name):
    share, _ = distance(TABLE[name], Fsdp2(stock.per_block))
    assert share > 100 * TABLE[name].tolerance


@averages
def test_zero_filling_moves_adapters_that_no_rank_used():
    def fill(model, kwargs):
        stock.per_block(model, kwargs)
        model.set_reduce_scatter_unused_params(True)

    if not hasattr(torch.distributed.fsdp.FSDPModule, "set_reduce_scatter_unused_params"):
        pytest.skip("this torch cannot fill in zeros")
    share, _ = distance(TABLE["skipped-experts"], Fsdp2(fill))
    assert share > 0.01


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("abc-before-module", stock.per_block, "object layout differs"),
        ("ema-saved-head", stock.per_block, "DTensor"),
        ("generate-by-hand", stock.per_block, "DTensor"),
        ("parts-called-directly", stock.per_block, "DTensor"),
        ("weights-read-directly-no-adapter", stock.per_matrix, "DTensor"),
    ],
)
def test_stock_fsdp2_crashes(name, layout, message):
    with pytest.raises(RankError, match=message):
        distance(TABLE[name], Fsdp2(layout))


@pytest.mark.slow
@pytest.mark.parametrize("name", rows(["backward-depth", "no-image"]))
@pytest.mark.parametrize(("shard", "same"), [(stock.per_block, False), (apply_fsdp2, True)])
def test_stock_ranks_that_differ_start_different_collectives(name, shard, same):
    """Real ranks would hang or die. On a fake process group each runs alone, to the end."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def collectives(rank):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
        torch.manual_seed(0)
        model = shard(TABLE[name].build())
        with count_collectives() as counts:
            output = model(**TABLE[name].batch(torch.Generator().manual_seed(0), 0, rank))
            getattr(output, "loss", output).backward()
        return counts.calls["allgather"]

    first, second = (run_alone(partial(collectives, rank), backend="gloo") for rank in range(2))
    assert first and (first == second) == same


@pytest.mark.parametrize("shard", [stock.per_block, apply_fsdp2])
def test_hybrid_sharding_runs_on_a_fake_process_group(shard):
    """People size a job that way. No other replica answers, so there is no order to compare."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def has_gradients():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        model = shard(TABLE["plain"].build(), {"mesh": mesh})
        output = model(**TABLE["plain"].batch(torch.Generator().manual_seed(0), 0, 0))
        getattr(output, "loss", output).backward()
        return {param.grad is not None for param in model.parameters() if param.requires_grad}

    assert run_alone(has_gradients, backend="gloo") == {True}
