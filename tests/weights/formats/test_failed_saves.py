"""Saves that are killed or run out of room leave the previous one intact."""

import copy
import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from harness import needs_fsdp2
from harness.layouts import LAYOUTS, logits, refusal, seeded
from harness.ranks import run_alone, run_ranks
from scenarios import models

import fsdpfix
from fsdpfix.distributed.consistency import ALONE
from fsdpfix.hosts.accelerate import accelerate_folder, model_files
from fsdpfix.hosts.accelerate.accelerate_folder import Place
from fsdpfix.weights import host_saving
from fsdpfix.weights.shards.view import View

from ..adapters.test_adapters import retrained
from ..disks import DISKS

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


def _load_with_peft(path):
    return peft.PeftModel.from_pretrained(base(), str(path))


def _two_adapters(model, path):
    """The second is a copy of the first."""
    model = copy.deepcopy(model)
    model.add_adapter("copy", copy.deepcopy(model.peft_config["default"]))
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(model), "copy")
    fsdpfix.save_adapter(model, path)


def _both(load):
    def load_both(path):
        model = load(path)
        torch.testing.assert_close(logits(load(path / "copy")), logits(model))
        return model

    return load_both


def _save_pretrained(model, path):
    """As on a sharded model, whose parameters this rank has whole."""
    with mock.patch.object(host_saving, "sharded_view", View):
        host_saving.save(model, type(model).save_pretrained, model, str(path))


def _state(model, path):
    """As accelerate's `save_state`, with the weights once more in the place of the optimizer."""
    with accelerate_folder.replacing_state(path, ALONE) as staging:
        for name, root in ("pytorch_model_fsdp.bin", None), ("optimizer_0", "optimizer"):
            model_files.save(View(model), Place(staging / name, root), peft_keys=False)


def _load_state(path):
    model_files.load(View(model := version(9)), Place(path / "pytorch_model_fsdp.bin", None))
    model_files.load(View(other := version(9)), Place(path / "optimizer_0", "optimizer"))
    torch.testing.assert_close(logits(other), logits(model))
    return model


def _load_checkpoint(path):
    fsdpfix.load_checkpoint(model := version(9), None, path)
    return model


def _merged(size):
    return lambda model, path: fsdpfix.save_merged(model, path, max_shard_size=size)


def _checkpoint(model, path):
    fsdpfix.save_checkpoint(model, None, path)


# The first save, the second, and the ways to load either. Only the first way knows of fsdpfix.
_MODEL = [None, hf.LlamaForCausalLM.from_pretrained]
KINDS = {
    "adapter": (fsdpfix.save_adapter, fsdpfix.save_adapter, [_load_adapter, _load_with_peft]),
    "adapters": (_two_adapters, _two_adapters, [_both(_load_adapter), _both(_load_with_peft)]),
    "save_pretrained": (_save_pretrained, _save_pretrained, [_load_adapter, _load_with_peft]),
    "checkpoint": (_checkpoint, _checkpoint, [_load_checkpoint]),
    "state": (_state, _state, [None, _load_state]),
    "merged": (_merged(25_000), _merged(25_000), _MODEL),
    "merged-one-to-many": (_merged(None), _merged(25_000), _MODEL),
    "merged-many-to-one": (_merged(25_000), _merged(None), _MODEL),
}
# Python's audit events that change a folder, and which of their arguments is the name changed.
EVENTS = {"os.rename": 1, "os.link": 1, "os.symlink": 1, "os.remove": 0, "os.rmdir": 0, "open": 0}


def run_until(count, save, model, path):
    """Save in a process that is killed just before its change number `count` to a folder.

    Return its exit code and the changes that it made.
    """
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        numbers = itertools.count()

        def before_change(event, args):
            if event in EVENTS and (event != "open" or args[2] & os.O_CREAT):
                if next(numbers) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
                os.write(writer, f"{event} {args[EVENTS[event]]}\n".encode())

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


def cases():
    for kind, disk in itertools.product(KINDS, ["local", "gcsfuse", "mountpoint"]):
        is_quick = (kind, disk) == ("adapter", "local")
        is_extra = "-to-" in kind or (
            disk != "local" and (kind, disk) != ("adapters", "mountpoint")
        )
        marks = [slow] * (not is_quick) + [pytest.mark.extra] * is_extra
        yield pytest.param(kind, disk, marks=marks)


@pytest.mark.parametrize(("kind", "disk"), list(cases()))
def test_killed_at_every_step(kind, disk, tmp_path):
    first, second, loaders = KINDS[kind]

    def copy_of_old(name):
        return shutil.copytree(tmp_path / "old", tmp_path / name)

    def check():
        changes_config = kind not in ("checkpoint", "state") and "merged" not in kind
        old, new = version(1), version(2, alpha=12 if changes_config else 6)
        saves = {"old": logits(old), "new": logits(new)}
        assert not torch.allclose(*saves.values(), atol=1e-2)

        def which(load, path):
            try:
                got = logits(load(path))
            except (OSError, ValueError, fsdpfix.FsdpFixError):
                return "error"
            return next(k for k, want in saves.items() if torch.allclose(got, want, 0, 1e-4))

        DISKS[disk]().start()
        first(old, tmp_path / "old")
        (tmp_path / "old" / "notes.txt").write_text("mine")
        code, changes = run_until(None, second, new, copy_of_old("finished"))
        assert code == 0
        seen = {load: [] for load in filter(None, loaders)}
        for count in range(len(changes)):
            code, made = run_until(count, second, new, path := copy_of_old(str(count)))
            assert (code, len(made)) == (-signal.SIGKILL, count)
            for load, found in seen.items():
                found.append(which(load, path))
            second(new, path)  # the next save clears up
            assert which(loaders[-1], path) == "new"
            assert not list(path.glob(".fsdpfix*")) and not any(
                map(Path.is_symlink, path.rglob("*"))
            )
            assert (path / "notes.txt").read_text() == "mine"
        for load, found in seen.items():
            turns = [each for each, _ in itertools.groupby(found)]
            may_fail = disk != "local" and load is not loaders[0]
            assert turns == ["old", "new"] or (may_fail and turns == ["old", "error", "new"])

    run_alone(check)


@needs_fsdp2
@pytest.mark.parametrize("kind", ["adapter", "checkpoint", "merged"])
def test_out_of_room_on_one_rank(kind, tmp_path):
    save, _, (*_, load) = KINDS[kind]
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
