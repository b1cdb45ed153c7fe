"""Every PEFT method against one process: train, resume, save, load and merge."""

import copy
import functools
import re
from pathlib import Path

import peft
import pytest
import torch
from harness import BACKEND, device, needs_fsdp2, run_ranks
from harness.layouts import batch, refusal
from harness.oracle import Engine
from packaging.version import Version
from scenarios import in_turn

import fsdpfix

from .table import METHODS

pytestmark = [
    needs_fsdp2,
    pytest.mark.skipif(Version(peft.__version__) < Version("0.22"), reason="needs peft 0.22"),
]
WAYS = {
    "sharded": fsdpfix.apply_fsdp2,
    "replicated": functools.partial(fsdpfix.apply_fsdp2, replicate_adapters=True),
    "fsdp1": fsdpfix.apply_fsdp1,
}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def optimizer_of(model):
    params = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW(params, lr=1e-2, eps=1e-3, foreach=False)


def call(method, model, step, rank):
    torch.manual_seed(100 * step + rank)  # some methods sample
    inputs = batch(step, rank)
    return model(**inputs, **method.inputs(inputs))


def train(method, model, optimizer, ranks, steps):
    for step in steps:
        for rank in ranks:
            loss = call(method, model, step, rank).loss + method.penalty(model)
            (loss / len(ranks)).backward()
        optimizer.step()
        method.after_step(model, step)
        optimizer.zero_grad()


@torch.no_grad()
def logits(method, model):
    return call(method, model.eval(), 9, 0).logits.cpu()


def weights(model):
    with fsdpfix.gathered(model):
        return torch.cat([Engine().whole(param).view(-1) for param in model.parameters()]).double()


def or_none(function):
    """For what PEFT itself cannot do with some methods."""
    try:
        return function()
    except Exception:
        return None


def trains_and_resumes(method, shard, twin, rank, folder):
    start = weights(twin)
    train(method, twin, optimizer_of(twin), [0, 1], range(4))
    model = shard(method.build(seed=rank).to(device()))  # ranks start from the first
    train(method, model, optimizer := optimizer_of(model), [rank], range(2))
    fsdpfix.save_checkpoint(model, optimizer, folder / "checkpoint")
    model = shard(method.build(seed=5).to(device()))
    fsdpfix.load_checkpoint(model, optimizer := optimizer_of(model), folder / "checkpoint")
    train(method, model, optimizer, [rank], range(2, 4))
    moved = (weights(twin) - start).norm()
    assert moved > 0
    assert (weights(model) - weights(twin)).norm() < 1e-3 * moved
    return model


def saves_and_loads(method, shard, twin, model, rank, folder):
    def loaded_by_peft(path):
        return logits(method, peft.PeftModel.from_pretrained(method.base(), path).to(device()))

    fsdpfix.save_adapter(model, folder / "ours")
    twin.save_pretrained(folder / f"peft{rank}")
    expected = loaded_by_peft(folder / f"peft{rank}") if not method.random_start else None
    if expected is not None:
        torch.testing.assert_close(loaded_by_peft(folder / "ours"), expected, **CLOSE)
    fresh = shard(method.build(seed=6).to(device()))
    if method.kind == "P_TUNING":
        assert "prompt encoder" in refusal(fsdpfix.load_adapter, fresh, folder / "ours")
        return
    fsdpfix.load_adapter(fresh, folder / "ours")
    torch.testing.assert_close(logits(method, fresh), logits(method, twin), **CLOSE)


def merges(method, twin, model):
    expected = or_none(lambda: copy.deepcopy(twin).merge_and_unload().state_dict())
    if expected is None:
        assert "save_adapter" in refusal(lambda: list(fsdpfix.iter_merged_weights(model)))
        return False
    torch.testing.assert_close(dict(fsdpfix.iter_merged_weights(model)), dict(expected), **CLOSE)
    for action in "merge_adapter", "unmerge_adapter":
        getattr(twin, action)(), getattr(model, action)()
        torch.testing.assert_close(logits(method, model), logits(method, twin), **CLOSE)
    return True


def documented():
    """The rows of the table in the docs, by method."""
    text = (Path(__file__).parents[2] / "docs/methods.md").read_text()
    rows = re.findall(r"^\| (.+) \|$", text.partition("## Methods")[2].split("\n## ")[0], re.M)
    cells = [row.split(" | ") for row in rows[1:]]
    return {name: row[1:5] for row in cells for name in row[0].split(", ")}


def test_the_table_has_every_method_of_peft():
    assert {method.kind for method in METHODS.values()} == set(peft.PEFT_TYPE_TO_CONFIG_MAPPING)


def test_the_docs_have_every_row_and_its_refusals():
    expected = {
        name: ["refused" if way in method.refused else "yes" for way in WAYS]
        for name, method in METHODS.items()
    }
    assert {name: row[:3] for name, row in documented().items()} == expected


CASES = [pytest.param(name, way) for name in METHODS for way in WAYS]


@pytest.mark.slow
@pytest.mark.device(extra=True)
@pytest.mark.parametrize(("name", "way"), in_turn(CASES, int(BACKEND == "sim"), 4))
def test_method(name, way, tmp_path):
    method, shard = METHODS[name], WAYS[way]

    def rank(rank):
        twin = method.build().to(device())
        if way in method.refused:
            message = refusal(trains_and_resumes, method, shard, twin, rank, tmp_path)
            assert method.refused[way] in message
            return
        model = trains_and_resumes(method, shard, twin, rank, tmp_path)
        saves_and_loads(method, shard, twin, model, rank, tmp_path)
        merged = merges(method, twin, model)
        print("MERGED", name, merged)

    run_ranks(rank)
