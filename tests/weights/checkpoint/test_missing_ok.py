"""`load_checkpoint(missing_ok=True)` starts afresh only where nothing was ever saved."""

import itertools
import shutil

import pytest
import torch
import torch.distributed as dist
from harness import needs_fsdp2
from harness.layouts import assert_same, refusal
from harness.ranks import run_alone, run_ranks

import fsdpfix

from ..disks import DISKS
from ..formats.test_failed_saves import run_until, version
from .test_checkpoints import start, train

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.device(extra="if slow")]


def resume(model, optimizer, path):
    return fsdpfix.load_checkpoint(model, optimizer, path, missing_ok=True)


@needs_fsdp2
def test_a_job_starts_afresh_and_then_resumes(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "logged/runs").mkdir(parents=True)
    (tmp_path / "logged/train.log").touch()
    (tmp_path / "logged/runs/events.out.tfevents.1.node").touch()
    files = sorted(tmp_path.rglob("*"))

    def on_rank(rank):
        model, optimizer = start("fsdp2")
        before, generator = fsdpfix.adapter_state_dict(model), torch.get_rng_state()
        with DISKS["nfs" if rank else "local"]():
            for name in "new/absent", "empty", "logged":
                assert resume(model, optimizer, tmp_path / name) is None
            assert_same(fsdpfix.adapter_state_dict(model), before)
            assert not optimizer.state and torch.equal(torch.get_rng_state(), generator)
            assert sorted(tmp_path.rglob("*")) == files
            assert "missing_ok" in refusal(fsdpfix.load_checkpoint, model, None, tmp_path / "empty")
            train(model, optimizer, [0])
            fsdpfix.save_checkpoint(model, optimizer, tmp_path / "new/absent", extra={"step": 1})
            resumed, optimizer = start("fsdp2")
            assert resume(resumed, optimizer, tmp_path / "new/absent") == {"step": 1}
        assert_same(fsdpfix.adapter_state_dict(resumed), fsdpfix.adapter_state_dict(model))

    run_ranks(on_rank)


@needs_fsdp2
def test_what_may_be_saved_work_is_refused_on_every_rank(tmp_path):
    good, save = tmp_path / "run/step-5", "fsdpfix-checkpoint-1"

    def make_folders():
        for name in "no-index", "no-shard", "no-index-and-killed":
            shutil.copytree(good, tmp_path / name)
            (tmp_path / name / save / (".metadata" if "index" in name else "__1_0.distcp")).unlink()
        (tmp_path / "no-index-and-killed/.fsdpfix-partial-checkpoint-0-ab/new").mkdir(parents=True)
        shutil.copytree(tmp_path / "no-index" / save, tmp_path / "bare")
        (tmp_path / "only-folders" / save).mkdir(parents=True)
        (tmp_path / "trainer/checkpoint-500").mkdir(parents=True)
        torch.save({}, tmp_path / "trainer/checkpoint-500/optimizer.pt")
        (tmp_path / "link").symlink_to(tmp_path / "unmounted")
        (tmp_path / "file").touch()

    def on_rank(rank):
        model, optimizer = start("fsdp2")
        fsdpfix.save_checkpoint(model, optimizer, good)
        fsdpfix.save_adapter(model, tmp_path / "adapter")
        if rank == 0:
            make_folders()
        dist.barrier()
        causes = {
            "no-index": ".metadata is missing",
            "no-index-and-killed": ".metadata is missing",
            "bare": ".metadata is missing",
            "only-folders": ".metadata is missing",
            "no-shard": "__1_0.distcp is missing",
            "adapter": "load_adapter",
            "trainer": "optimizer.pt",
            "run": f"but {good} does",
            "run/step-5/fsdpfix-checkpoint-7": f"Pass {good}.",
            "link/checkpoint": "broken link",
            "file": "is a file",
            "file/checkpoint": "Not a directory",
        }
        for name, cause in causes.items():
            message = refusal(resume, model, optimizer, tmp_path / name)
            assert cause in message, (name, message)
        for blind in 0, 1:  # as on a disk that the nodes do not share
            path = tmp_path / "absent" if rank == blind else good
            assert "has no checkpoint" in refusal(resume, model, optimizer, path)

    run_ranks(on_rank)


@pytest.mark.parametrize("disk", ["local", pytest.param("mountpoint", marks=pytest.mark.slow)])
def test_a_first_save_killed_at_every_step(disk, tmp_path):
    def save(model, path):
        fsdpfix.save_checkpoint(model, None, path, extra="saved")

    def check():
        DISKS[disk]().start()
        model, results = version(1), []
        save(model, tmp_path / "imports")  # so that no import is counted among the changes
        _, changes = run_until(None, save, model, tmp_path / "finished")
        for count in range(len(changes)):
            run_until(count, save, model, path := tmp_path / str(count))
            results.append(resume(model, None, path))
            save(model, path)
            assert resume(model, None, path) == "saved"
        assert [result for result, _ in itertools.groupby(results)] == [None, "saved"]

    run_alone(check)
