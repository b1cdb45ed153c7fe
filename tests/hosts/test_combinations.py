"""Combinations of Trainer's options, through train, save and resume, patched and stock.

`FSDPFIX_TEST_COMBINATIONS=N` draws N of them.
"""

import os
import shutil

import pytest

pytest.importorskip("transformers", "5.0")
pytest.importorskip("bitsandbytes")

from harness import RankError, run_alone, run_ranks

import fsdpfix

from . import combinations
from .combinations import Options

pytestmark = pytest.mark.slow
SHARDED = "SHARDED_STATE_DICT"

# What each does without the patch.
REPORTED = {
    Options("2", recomputes="accelerate", dropout=0.2): "the model is off by",
    Options("1", SHARDED): "the model is off by",
    Options("2", kept="prompt"): "aten.embedding.default got mixed",
    Options("1 flat", kept="head"): "Fatal Python error: Aborted",
    Options("2", SHARDED, "accelerate", loads_best=True): "Error(s) in loading state_dict",
    Options("2", kept="tied tokens"): "Invariant encountered: value was None",
    Options("2", SHARDED, optimizer="adamw_bnb_8bit"): "does not have a sharding strategy",
    Options("1", optimizer="adafactor"): "different values for RMS",
    Options("1 flat", recomputes="transformers", bf16=True): "the model is off by",
}
DRAWN = combinations.sample(int(os.environ.get("FSDPFIX_TEST_COMBINATIONS", 4)))


class Duel:
    """Runs on two ranks, each held against one process's."""

    def __init__(self, options, folder):
        self.options, self.folder, self.base = options, folder, folder / "base"
        run_alone(lambda: combinations.save_base(options, self.base))
        self.first = run_alone(lambda: combinations.start(options, self.base, folder / "start"))
        self.want = run_alone(lambda: combinations.run(options, self.base, folder / "alone"))

    def faults(self, patched, name, resumes=None, files=True):
        fsdpfix.patch() if patched else fsdpfix.unpatch()
        folder = self.folder / name
        if resumes:  # Trainer looks for the best checkpoint in its own folder
            shutil.copytree(self.folder / resumes / "checkpoint-2", folder / "checkpoint-2")
        arguments = self.options, self.base, folder, resumes and folder
        try:
            results = run_ranks(
                lambda rank: combinations.run(*arguments), timeout=60 if patched else 5
            )
        except RankError as error:
            return [str(error)]
        found = [combinations.faults(r, self.want, self.first, self.options) for r in results]
        return [fault for each in found for fault in each if files or "saved adapter" not in fault]


def check(options, folder):
    """Return what is wrong without the patch, apart from the final save."""
    duel = Duel(options, folder)
    assert duel.faults(True, "patched") == []
    assert duel.faults(True, "resumed", "patched") == []
    faults = duel.faults(False, "stock", files=False)
    # Stock saves only one adapter, and on CPU wrong moments for FSDP1's original parameters.
    loses = options.kept == "two adapters" or (options.fsdp, options.files) == ("1", Options.files)
    if not faults and not loses:
        found = duel.faults(True, "from stock", "stock")
        on_flat_shards = options.fsdp != "2" and options.optimizer != "adamw_torch"
        assert not found or (on_flat_shards and "stepped FSDP1's flat shards" in found[0]), found
    faults = faults or duel.faults(False, "stock resumed", "stock", files=False)
    if not faults:
        assert duel.faults(False, "from patched", "patched", files=False) == []
    return faults


@pytest.mark.parametrize(
    "options",
    [pytest.param(o, marks=[pytest.mark.extra] * (at > 4)) for at, o in enumerate(REPORTED)],
    ids=str,
)
def test_a_fault_of_the_hosts_is_gone(options, tmp_path):
    faults = "\n".join(check(options, tmp_path))
    assert REPORTED[options] in faults, faults


def test_qlora_works_with_the_patch_as_it_does_without(tmp_path):
    assert check(Options("2", quantised=True), tmp_path) == []


@pytest.mark.parametrize("options", DRAWN, ids=str)
def test_patched_is_right_and_never_worse_than_stock(options, tmp_path):
    check(options, tmp_path)
