"""Every PEFT method against one process: train, resume, save, load and merge."""

import functools
import gc
import re
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from harness import BACKEND, device, needs_fsdp2, run_alone, run_ranks
from harness.layouts import batch, refusal
from harness.oracle import Engine
from packaging.version import Version
from scenarios import in_turn

import fsdpfix
from fsdpfix.compat import modules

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
        named = {modules.plain_name(k): Engine().whole(v) for k, v in model.named_parameters()}
    return torch.cat([named[name].reshape(-1) for name in sorted(named)]).double()


def trains_and_resumes(method, shard, twin, rank, folder):
    start = weights(twin)
    train(method, twin, optimizer_of(twin), [0, 1], range(4))
    model = shard(method.build(folder, rank).to(device()))  # ranks start from the first
    train(method, model, optimizer := optimizer_of(model), [rank], range(2))
    fsdpfix.save_checkpoint(model, optimizer, folder / "checkpoint")
    model = shard(method.build(folder, 5).to(device()))
    fsdpfix.load_checkpoint(model, optimizer := optimizer_of(model), folder / "checkpoint")
    gc.collect()  # the load made clones of OSF's layers, which must not take its hooks along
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
    fresh = shard(method.build(folder, 6, shaken=False).to(device()))
    if method.kind == "P_TUNING":
        assert "prompt encoder" in refusal(fsdpfix.load_adapter, fresh, folder / "ours")
        return
    fsdpfix.load_adapter(fresh, folder / "ours")
    torch.testing.assert_close(logits(method, fresh), logits(method, twin), **CLOSE)


def merges(method, twin, model):
    if not method.merges:
        assert "save_adapter" in refusal(lambda: list(fsdpfix.iter_merged_weights(model)))
        return
    merged = dict(fsdpfix.iter_merged_weights(model))
    for action in ["merge_adapter", "unmerge_adapter"][: 1 if method.kind == "OSF" else 2]:
        getattr(twin, action)(), getattr(model, action)()  # PEFT cannot unmerge OSF
        torch.testing.assert_close(logits(method, model), logits(method, twin), **CLOSE)
    twin = twin.unload() if method.kind == "OSF" else twin.merge_and_unload()
    torch.testing.assert_close(merged, dict(twin.state_dict()), **CLOSE)


def documented():
    """The rows of the table in the docs, by method."""
    text = (Path(__file__).parents[2] / "docs/methods.md").read_text()
    rows = re.findall(r"^\| (.+) \|$", text.partition("## Methods")[2].split("\n## ")[0], re.M)
    cells = [re.split(r" \| ?", row) for row in rows[1:]]
    return {name: row[1:5] for row in cells for name in row[0].split(", ")}


@pytest.mark.stack
def test_the_table_has_every_method_of_peft():
    assert {method.kind for method in METHODS.values()} == set(peft.PEFT_TYPE_TO_CONFIG_MAPPING)


def test_the_docs_have_every_row_and_its_refusals():
    expected = {
        name: ["refused" if way in method.refused else "yes" for way in WAYS]
        + ["yes" if method.merges else "no"]
        for name, method in METHODS.items()
    }
    assert documented() == expected


@pytest.mark.parametrize("name", ["PiSSA", "LoRA-GA"])
def test_another_random_start_is_named_as_the_cause(name, tmp_path):
    method = replace(METHODS[name], random_start=False)

    def rank(_):
        model = WAYS["sharded"](method.build(tmp_path))
        fsdpfix.save_adapter(model, tmp_path / "adapter")
        fsdpfix.save_checkpoint(model, None, tmp_path / "checkpoint")
        other = WAYS["sharded"](method.build(tmp_path, seed=1))
        for message in (
            refusal(fsdpfix.load_adapter, other, tmp_path / "adapter"),
            refusal(fsdpfix.load_checkpoint, other, None, tmp_path / "checkpoint"),
        ):
            assert "seed" in message and "save_merged" in message
            assert "another base" not in message and "check_base" not in message
        other.base_model.model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
        assert "another base" in refusal(fsdpfix.load_adapter, other, tmp_path / "adapter")

    run_ranks(rank)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_pruned_adalora_adapter_loads_and_saves_again(way, tmp_path):
    method = METHODS["AdaLoRA"]

    def rank(rank):
        twin = method.build(tmp_path).to(device())
        train(method, twin, optimizer_of(twin), [0], range(4))
        twin.save_pretrained(folder := tmp_path / f"peft{rank}")
        pruned = peft.get_peft_model_state_dict(twin)
        assert min(len(value) for key, value in pruned.items() if "lora_A" in key) < 4
        resized = peft.PeftModel.from_pretrained(method.base(), folder)
        for fresh in method.build(tmp_path, 1), resized:
            model = WAYS[way](fresh.to(device()))
            fsdpfix.load_adapter(model, folder)
            torch.testing.assert_close(logits(method, model), logits(method, twin), **CLOSE)
            torch.testing.assert_close(
                fsdpfix.adapter_state_dict(model), pruned, check_device=False
            )

    run_ranks(rank)


CASES = [pytest.param(name, way) for name in METHODS for way in WAYS]


@pytest.mark.slow
@pytest.mark.device(extra=True)
@pytest.mark.parametrize(("name", "way"), in_turn(CASES, int(BACKEND == "sim"), 4))
def test_method(name, way, tmp_path):
    method, shard = METHODS[name], WAYS[way]
    if BACKEND == "sim" and method.kind in ("C3A", "FROD", "SHIRA"):
        pytest.skip("the simulated device has no FFT and no sparse tensors")
    if method.kind == "XLORA":
        run_alone(lambda: method.build(tmp_path) and None)  # writes its experts

    def rank(rank):
        twin = method.build(tmp_path).to(device())
        if way in method.refused:
            message = refusal(trains_and_resumes, method, shard, twin, rank, tmp_path)
            assert method.refused[way] in message
            return
        model = trains_and_resumes(method, shard, twin, rank, tmp_path)
        saves_and_loads(method, shard, twin, model, rank, tmp_path)
        merges(method, twin, model)

    run_ranks(rank)
