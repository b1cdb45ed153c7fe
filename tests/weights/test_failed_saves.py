"""Saves that are killed or run out of room leave the previous one intact."""

import copy
import itertools
import os
import resource
import shutil
import signal
import sys

import peft
import pytest
import torch
import transformers as hf
from harness import needs_fsdp2
from harness.layouts import LAYOUTS, logits, refusal, seeded
from harness.ranks import run_alone, run_ranks
from scenarios import models

import fsdpfix

from .test_adapters import retrained

slow = pytest.mark.slow
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.device(extra="if slow")]
placed = LAYOUTS["unwrapped"]


def base():
    return seeded(lambda: models.llama(num_hidden_layers=1))


def version(number, alpha=6):
    config = peft.LoraConfig(r=3, lora_alpha=alpha, target_modules=["q_proj", "down_proj"])
    model = models.adapt(base(), config)
    return seeded(lambda: retrained(model), number)


def _load_adapter(path):
    model = version(9)
    fsdpfix.load_adapter(model, path, "loaded")
    model.set_adapter("loaded")
    return model


def _two_adapters(model, path):
    """The second is a copy of the first."""
    model = copy.deepcopy(model)
    model.add_adapter("copy", copy.deepcopy(model.peft_config["default"]))
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(model), "copy")
    fsdpfix.save_adapter(model, path)


def _load_both(path):
    model = _load_adapter(path)
    torch.testing.assert_close(logits(_load_adapter(path / "copy")), logits(model))
    return model


def _load_checkpoint(path):
    fsdpfix.load_checkpoint(model := version(9), None, path)
    return model


def _merged(size):
    return lambda model, path: fsdpfix.save_merged(model, path, max_shard_size=size)


def _checkpoint(model, path):
    fsdpfix.save_checkpoint(model, None, path)


# The first save, the second, and how to load either.
KINDS = {
    "adapter": (fsdpfix.save_adapter, fsdpfix.save_adapter, _load_adapter),
    "adapters": (_two_adapters, _two_adapters, _load_both),
    "checkpoint": (_checkpoint, _checkpoint, _load_checkpoint),
    "merged": (_merged(25_000), _merged(25_000), hf.LlamaForCausalLM.from_pretrained),
    "merged-one-to-many": (_merged(None), _merged(25_000), hf.LlamaForCausalLM.from_pretrained),
    "merged-many-to-one": (_merged(25_000), _merged(None), hf.LlamaForCausalLM.from_pretrained),
}


# The change to the folder that puts the second save in the place of the first.
COMMITS = {
    "adapter": "os.rename adapter_model.safetensors",
    "adapters": "os.rename adapter_model.safetensors",
    "checkpoint": "os.rename fsdpfix-checkpoint-2",
    "merged": "os.rename model.safetensors.index.json",
    "merged-one-to-many": "os.remove model.safetensors",
    "merged-many-to-one": "os.rename model.safetensors",
}
# Python's audit events that change a folder, and which of their arguments is the name changed.
EVENTS = {"os.rename": 1, "os.link": 1, "os.remove": 0, "os.rmdir": 0}


def run_until(count, save, model, path):
    """Save in a process that is killed just before its change number `count` to a folder.

    Return its exit code and the changes that it made.
    """
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        numbers = itertools.count()

        def before_change(event, args):
            if event in EVENTS:
                if next(numbers) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
                os.write(writer, f"{event} {os.path.basename(args[EVENTS[event]])}\n".encode())

        sys.addaudithook(before_change)
        try:
            save(model, path)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader) as log:
        changes = log.read().splitlines()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), changes


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[slow] * (k != "adapter")) for k in KINDS])
def test_killed_at_every_step(kind, tmp_path):
    first, second, load = KINDS[kind]

    def copy_of_old(name):
        return shutil.copytree(tmp_path / "old", tmp_path / name)

    def check():
        old, new = version(1), version(2, alpha=12 if "adapter" in kind else 6)
        old_logits, new_logits = logits(old), logits(new)
        assert not torch.allclose(old_logits, new_logits, atol=1e-2)
        first(old, tmp_path / "old")
        (tmp_path / "old" / "notes.txt").write_text("mine")
        code, changes = run_until(None, second, new, path := copy_of_old("finished"))
        assert code == 0
        torch.testing.assert_close(logits(load(path)), new_logits, atol=1e-4, rtol=0)
        commit = changes.index(COMMITS[kind])
        assert commit + 1 < len(changes)  # so that some kills come after it
        for count in range(len(changes)):
            code, made = run_until(count, second, new, path := copy_of_old(str(count)))
            assert (code, len(made)) == (-signal.SIGKILL, count)
            want = old_logits if count <= commit else new_logits
            torch.testing.assert_close(logits(load(path)), want, atol=1e-4, rtol=0, msg=str(made))
            second(new, path)  # the next save clears up
            assert not list(path.glob(".fsdpfix*")) and not list(path.glob("fsdpfix-*-model*"))
            assert (path / "notes.txt").read_text() == "mine"

    run_alone(check)


@needs_fsdp2
@pytest.mark.parametrize("kind", ["adapter", "checkpoint", "merged"])
def test_out_of_room_on_one_rank(kind, tmp_path):
    save, _, load = KINDS[kind]
    full = int(kind == "checkpoint")  # the others are written by rank 0 alone

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def on_rank(rank):
        save(fsdpfix.apply_fsdp2(version(1)), tmp_path)
        torch.distributed.barrier()
        model, before = fsdpfix.apply_fsdp2(version(2)), files()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if rank == full:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
        message = refusal(save, model, tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        torch.distributed.barrier()
        assert files() == before
        got = logits(placed(load(tmp_path)))
        torch.testing.assert_close(got, logits(placed(version(1))), atol=1e-4, rtol=0)
        return message

    first, second = run_ranks(on_rank)
    assert first == second and "too large" in first


def test_no_room_for_the_second_adapter_keeps_the_first_as_it_was(tmp_path):
    def check():
        (model := version(1)).add_adapter(
            "large", peft.LoraConfig(r=64, target_modules=["up_proj"])
        )
        fsdpfix.save_adapter(model, tmp_path)
        before = (tmp_path / "adapter_model.safetensors").read_bytes()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * len(before), limits[1]))
        assert "too large" in refusal(fsdpfix.save_adapter, retrained(model), tmp_path)
        assert (tmp_path / "adapter_model.safetensors").read_bytes() == before

    run_alone(check)
