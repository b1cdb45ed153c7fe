"""What the host does in a step, in lines of Python and in torch.compile's graphs."""

import shutil
from functools import partial

import pytest
import torch
from fsdp1.test_growth import OURS, lines_run, llama, outgrowing
from harness import device, needs_fsdp2, run_ranks, stock
from harness.oracle import Fsdp2, Scenario, assert_equals_oracle
from scenarios import TABLE
from scenarios import models as m

import fsdpfix

from .test_idle_adapters import with_adapters
from .test_residency import ids, step

pytestmark = [needs_fsdp2, pytest.mark.slow]


@pytest.mark.parametrize("call", ["merge_adapter", "set_adapter", "step", "first optimizer step"])
def test_nothing_outgrows_the_model(call):
    def prepare(blocks):
        model = fsdpfix.apply_fsdp2(llama(blocks))
        model(input_ids=ids(), labels=ids()).loss.backward()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        jobs = {"merge_adapter": model.merge_adapter, "step": partial(step, model)}
        jobs["set_adapter"] = partial(model.set_adapter, "default")
        return jobs.get(call, lambda: (optimizer.step(), model))  # the model must stay alive

    assert outgrowing(prepare, (OURS, "torch/distributed/tensor"), size=3) == {}


def test_idle_adapters_run_no_python():
    def rank(_):
        counts = []
        for names in "a", "abcdefghi":
            model = fsdpfix.apply_fsdp2(with_adapters(*names), resident=True)
            for _ in range(3):
                step(model)
            counts.append(lines_run(partial(step, model), [OURS]).total())
        return counts

    few, many = run_ranks(rank)[0]
    assert many < 1.02 * few


def compiled_steps(shard, tied):
    """After each step: the frames that were compiled, and the graph breaks."""

    def rank(_):
        counters, found = torch._dynamo.utils.counters, []
        model = torch.compile(shard(m.lora(m.llama(tied)).to(device())), backend="eager")
        for _ in range(3):
            step(model)
            found.append((counters["frames"]["total"], counters["graph_break"].total()))
        return found

    return run_ranks(rank)[0]


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.extra)])
def test_a_compiled_model_has_no_more_graph_breaks_than_under_plain_fsdp2(tied):
    ours, plain = (compiled_steps(shard, tied) for shard in (fsdpfix.apply_fsdp2, stock.per_block))
    assert ours == ours[:1] * 3
    assert 0 < ours[0][1] <= plain[0][1]


def compiled_step_on_one_eager_rank(run):
    """The embedding is recomputed in backward, and the second rank has stopped compiling."""
    torch._functorch.config.activation_memory_budget = 0
    model = torch.compile(run.model, backend="aot_eager_decomp_partition")
    optimizer = run.optimizer()
    step_optimizer = torch.compile(optimizer.step, backend="eager")
    for number in range(2):
        for rank in run.ranks:
            forward = model if run.sharded and not (number and rank) else run.model
            (forward(**run.batch(number, rank)).loss / len(run.ranks)).backward()
        step_optimizer() if run.sharded else optimizer.step()
        optimizer.zero_grad()


@pytest.mark.extra
def test_a_compiled_model_trains_its_embedding_and_head():
    assert_equals_oracle(Scenario(m.llama, m.text, compiled_step_on_one_eager_rank), Fsdp2())


def compile_blocks(model):
    torch._inductor.config.compile_threads = 1
    for block in stock._blocks(model):
        block.compile()


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.parametrize("resident", [False, pytest.param(True, marks=pytest.mark.extra)])
def test_blocks_compiled_with_inductor_equal_one_process(resident):
    import torch._inductor.config  # noqa: F401

    class Compiled(Fsdp2):
        def shard(self, model, scenario):
            compile_blocks(super().shard(model, scenario))
            return model

    assert_equals_oracle(TABLE["plain"], Compiled(resident=resident))
