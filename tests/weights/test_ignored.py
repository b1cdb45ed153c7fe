"""Saving and resuming a model whose `ignored_params` differ between ranks."""

import pytest
import torch
from harness import device, needs_fsdp2, oracle, run_alone, run_ranks
from harness.layouts import assert_same, batch, lora_llama, refusal, seeded
from torch import nn

import fsdpfix
from fsdpfix.compat import tensors
from fsdpfix.hosts.accelerate import model_files, optimizer_files
from fsdpfix.hosts.accelerate.accelerate_folder import Place
from fsdpfix.weights.shards.view import View

pytestmark = [needs_fsdp2, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def start(rank, *, shard=True):
    """Each rank has a gain of its own shape, a frozen table, and its own last adapter."""
    model = seeded(lora_llama).to(device())
    norm = model.base_model.model.model.norm
    norm.gain = nn.Parameter(torch.full((rank + 2,), 0.5, device=device()))
    norm.table = nn.Parameter(torch.full((rank + 1,), 1.0 + rank, device=device()), False)
    norm.register_forward_hook(lambda module, _, out: out * module.gain.sum() * module.table[0])
    last = [param for name, param in model.named_parameters() if "lora_B" in name][-1]
    if shard:
        fsdpfix.apply_fsdp2(model, {"ignored_params": {norm.gain, norm.table, last}})
    return model, oracle.adamw([param for param in model.parameters() if param.requires_grad])


def train(model, optimizer, rank, steps):
    for step in steps:
        model(**batch(step, rank)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: tensors.local(p).detach().clone() for name, p in model.named_parameters()}


def test_each_rank_keeps_its_own(tmp_path):
    path = tmp_path / "checkpoint"

    def run(rank):
        model, optimizer = start(rank)
        fsdpfix.save_adapter(model, tmp_path / "adapter")  # the adapter is still the same on all
        train(model, optimizer, rank, [0, 1])
        place = Place(tmp_path / "host.bin", None)
        assert "ignored_params" in refusal(model_files.save, View(model), place, True)
        model.base_model.model.model.norm.table.mul_(1 + rank)  # only rank 1's changes
        fsdpfix.save_checkpoint(model, optimizer, path)
        optimizer_files.save(View(model), optimizer, place)
        want = train(model, optimizer, rank, [2])

        assert_same(train(*resumed(rank), rank, [2]), want)
        again, second = start(rank)
        fsdpfix.load_checkpoint(again, None, path)
        optimizer_files.load(View(again), second, place)
        assert_same(train(again, second, rank, [2]), want)

        for call in (fsdpfix.save_adapter, fsdpfix.save_merged):
            assert "in ignored_params differs" in refusal(call, model, tmp_path / "out")
        assert "ignored_params" in refusal(fsdpfix.load_adapter, model, tmp_path / "adapter")
        assert "has the shape" in refusal(fsdpfix.load_checkpoint, *start(1 - rank), path)
        plain = start(rank, shard=False)
        assert "same ignored_params" in refusal(fsdpfix.load_checkpoint, *plain, path)

    def resumed(rank):
        model, optimizer = start(rank)
        fsdpfix.load_checkpoint(model, optimizer, path)
        return model, optimizer

    run_ranks(run, 2)
    assert "Resume on 2 ranks" in run_ranks(lambda rank: refusal(resumed, rank), 1)[0]


@pytest.mark.extra
def test_what_is_the_same_on_every_rank_resumes_anywhere(tmp_path):
    def run(rank):
        model, optimizer = start(0)
        train(model, optimizer, 0, [0])
        fsdpfix.save_checkpoint(model, optimizer, tmp_path)
        train(model, optimizer, 0, [1])
        return dict(fsdpfix.iter_merged_weights(model))

    def alone():
        model, optimizer = start(0, shard=False)
        fsdpfix.load_checkpoint(model, optimizer, tmp_path)
        train(model, optimizer, 0, [1])
        return dict(fsdpfix.iter_merged_weights(model))

    assert_same(run_ranks(run, 2)[0], run_alone(alone), rtol=1e-4, atol=1e-5)
