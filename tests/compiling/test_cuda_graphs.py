"""`compile="reduce-overhead"`: real CUDA graphs on a GPU, and an imitation of them elsewhere."""

import gc

import pytest
import torch
from harness import device, needs_fsdp2, run_ranks
from harness.compiling import Compiled, Graphs, needs_compile
from harness.layouts import refusal
from harness.oracle import assert_equals_oracle
from scenarios import TABLE, in_turn, rows

from fsdpfix.compat import storages
from fsdpfix.compiling import cuda_graphs

from .test_blocks import assert_same_gradients, ids, loss, pair

pytestmark = [needs_fsdp2, needs_compile, pytest.mark.slow, pytest.mark.device]
MODE, BLOCKS = "reduce-overhead", 3
ROWS = ["accumulation-no-sync", "two-forwards", "checkpointing", "reference-between", "offload"]
ROWS += ["bf16-base-with-policy", "qlora", "forward-without-backward", "two-backwards", "generate"]
ROWS += ["retry-backward", "edit-base", "move-inner-model", "one-rank", "no-adapter", "no-reshard"]


@pytest.fixture(autouse=True)
def _needs_fixed_addresses():
    if storages.swap is None and not torch.cuda.device_count():
        pytest.skip("this torch keeps addresses fixed only on CUDA")


@pytest.mark.parametrize("name", in_turn(rows(ROWS), 0, 6))
def test_scenarios(name):
    assert_equals_oracle(TABLE[name], Compiled(MODE))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"replicate_adapters": False},
        pytest.param({"resident": True}, marks=pytest.mark.extra),
        pytest.param({"is_lora": False}, marks=pytest.mark.extra),
    ],
    ids=str,
)
def test_each_block_has_one_graph_through_accumulation_and_outputs_last(options):
    def rank(_):
        graphs, kept = Graphs(), []
        model, plain = pair(compile=MODE, **options)
        for each in model, plain:
            each.model.model.layers[1].register_forward_hook(lambda *all: kept.append(all[2]))
        for step in range(5):
            model.set_requires_gradient_sync(step in (2, 4))
            for each in model, plain:
                each(input_ids=ids().roll(step, 1), labels=ids()).loss.backward()
        assert_same_gradients(model, plain)
        torch.testing.assert_close(kept[::2], kept[1::2], rtol=1e-3, atol=1e-4)
        return graphs.replays, graphs.recorded(), graphs.lines

    assert run_ranks(rank, timeout=180)[0] == (5 * BLOCKS, BLOCKS, [])


def test_many_lengths_get_a_bounded_number_of_graphs():
    def rank(_):
        graphs, cuda_graphs.MOST = Graphs(), 3
        model, plain = pair(compile=MODE)
        for length in [*range(9, 16)] * 4:
            for each in model, plain:
                loss(each, length).backward()
        assert_same_gradients(model, plain)
        return graphs.replays, graphs.recorded()

    # The first length has a graph at once, and two more from their second time.
    assert run_ranks(rank, timeout=240)[0] == ((4 + 3 + 3) * BLOCKS, 3 * BLOCKS)


def test_a_pass_has_graphs_only_if_no_other_awaits_its_backward():
    def rank(_):
        graphs, counts = Graphs(), []
        model, plain = pair(compile=MODE)
        for each in model, plain:
            for _ in range(3):
                first, second = loss(each), loss(each)
                second.backward()
                (first + loss(each)).backward()
                loss(each)  # it is dropped, so the next pass need not wait for it
                gc.collect()  # compiling leaves cycles that may hold it
                counts.append(graphs.replays)
        assert_same_gradients(model, plain)
        return counts[:3]

    assert run_ranks(rank, timeout=180)[0] == [2 * BLOCKS, 4 * BLOCKS, 6 * BLOCKS]


def test_retaining_a_graph_is_refused():
    def rank(_):
        Graphs()
        model, _ = pair(compile=MODE)
        return refusal(loss(model).backward, retain_graph=True)

    assert "Use compile=True" in run_ranks(rank, timeout=180)[0]


def test_without_cuda_it_only_compiles():
    def rank(_):
        available = cuda_graphs.are_available
        graphs, cuda_graphs.are_available = Graphs(), available
        model, _ = pair(compile=MODE)
        loss(model).backward()
        return len(graphs.compiled), graphs.replays, device().type

    compiled, replays, kind = run_ranks(rank, timeout=180)[0]
    assert (compiled, replays) == (2, BLOCKS * (kind == "cuda"))
