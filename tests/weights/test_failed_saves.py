"""Saves that are killed or run out of room leave the previous one whole."""

import itertools
import os
import resource
import shutil
import signal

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
    "checkpoint": (_checkpoint, _checkpoint, _load_checkpoint),
    "merged": (_merged(25_000), _merged(25_000), hf.LlamaForCausalLM.from_pretrained),
    "merged-one-to-many": (_merged(None), _merged(25_000), hf.LlamaForCausalLM.from_pretrained),
    "merged-many-to-one": (_merged(25_000), _merged(None), hf.LlamaForCausalLM.from_pretrained),
}


def killed_at(count, call):
    """Run `call` in a process that dies at its `count`th change to a folder. Did it die?"""
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def deadly(original):
            def wrapper(*args, **kwargs):
                if next(calls) == count:
                    os.kill(os.getpid(), signal.SIGKILL)
                return original(*args, **kwargs)

            return wrapper

        for name in ("replace", "link", "unlink", "rmdir"):
            setattr(os, name, deadly(getattr(os, name)))
        try:
            call()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[slow] * (k != "adapter")) for k in KINDS])
def test_killed_at_every_step(kind, tmp_path):
    first, second, load = KINDS[kind]

    def check():
        old, new = version(1), version(2, alpha=12 if kind == "adapter" else 6)
        wanted, seen = [logits(old), logits(new)], []
        first(old, tmp_path / "old")
        (tmp_path / "old" / "notes.txt").write_text("mine")
        for count in itertools.count():
            path = shutil.copytree(tmp_path / "old", tmp_path / str(count))
            died = killed_at(count, lambda: second(new, path))  # noqa: B023
            got = logits(load(path))
            seen.append([torch.allclose(got, want, atol=1e-4) for want in wanted].index(True))
            second(new, path)  # the next save clears up
            assert not list(path.glob(".fsdpfix*")) and not list(path.glob("fsdpfix-*-model*"))
            assert (path / "notes.txt").read_text() == "mine"
            if not died:
                break
        assert seen == sorted(seen) and set(seen) == {0, 1}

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
