"""Four times the blocks or experts run about four times the lines, in every function."""

import gc
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import run_ranks
from harness.fsdp1 import wrap
from scenarios import models as m
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import fsdpfix

pytestmark = [pytest.mark.slow, pytest.mark.stack]
OURS = str(Path(fsdpfix.__file__).parent)


def lines_run(job, files):
    """By function. Counting calls would miss a loop that makes none."""
    counts = Counter()

    def count(frame, event, arg):
        counts[frame.f_code] += 1
        return count

    def enter(frame, event, arg):
        return count if any(part in frame.f_code.co_filename for part in files) else None

    gc.collect()  # an earlier model would listen to this one's backward passes
    before = sys.gettrace()
    sys.settrace(enter)
    try:
        job()
    finally:
        sys.settrace(before)
    return counts


def outgrowing(prepare, files=(OURS,), size=6):
    """The functions in `files` that grow faster than the size. `prepare(size)` gives the job."""

    def rank(rank):
        prepare(2)()  # imports and caches
        small, large = (lines_run(prepare(each), files) for each in (size, 4 * size))
        return {
            f"{Path(code.co_filename).name}:{code.co_firstlineno}": (small[code], count)
            for code, count in large.items()
            if count > 5 * small[code] + 50
        }

    return run_ranks(rank)[0]


def llama(blocks):
    torch.manual_seed(0)
    return m.lora(m.llama(num_hidden_layers=blocks), m.LLAMA_LINEARS)


def loss(model):
    return model(**m.text(torch.Generator().manual_seed(0), 0, 0)).loss


def wrapping(blocks):
    return partial(fsdpfix.apply_fsdp1, llama(blocks))


def steps(blocks):
    model = fsdpfix.apply_fsdp1(llama(blocks))
    return lambda: [loss(model).backward() for _ in range(2)]


def step_with_new_adapter(blocks):
    model = fsdpfix.apply_fsdp1(llama(blocks))
    model.add_adapter("new", m.lora_config())
    return partial(loss, model)


def forward_in_summon(blocks):
    model = fsdpfix.apply_fsdp1(llama(blocks))

    def job():
        with FSDP.summon_full_params(model), torch.no_grad():
            loss(model)

    return job


def peft_calls(blocks):
    model = fsdpfix.apply_fsdp1(llama(blocks))

    def job():
        model.merge_adapter()
        model.unmerge_adapter()
        model.add_adapter("new", m.lora_config())
        model.set_adapter("new")
        fsdpfix.purge_fsdp(model)

    return job


def policy_on_experts(experts):
    model = m.llama()
    for layer in model.model.layers:
        layer.experts = nn.ModuleList(type(layer.mlp)(model.config) for _ in range(experts))
    model = m.lora(model, ["up_proj"])
    return lambda: wrap(model, fsdpfix.get_fsdp_wrap_policy(model))


@pytest.mark.filterwarnings("ignore:.*inside an expert")
@pytest.mark.parametrize(
    "prepare",
    [wrapping, steps, step_with_new_adapter, forward_in_summon, peft_calls, policy_on_experts],
)
def test_grows_linearly(prepare):
    assert outgrowing(prepare) == {}


def test_the_mask_is_not_read_again_for_each_adapter():
    """`all` and `any` loop without running a line."""

    def rank(rank):
        model, reads = fsdpfix.apply_fsdp1(llama(2)), []
        flat = model.fsdpfix.unit.flats[0]
        accumulate = flat.accumulate_grads

        class Mask(list):
            def __iter__(self):
                reads.append(1)
                return super().__iter__()

        flat.accumulate_grads = lambda used: accumulate(Mask(used))
        loss(model).backward()
        return len(reads)

    assert 0 < run_ranks(rank)[0] <= 3
