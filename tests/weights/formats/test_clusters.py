"""Saves and loads on a cluster: its disks, its bad copies, and folders that others have written."""

import collections
import contextlib
import datetime
import io
import json
import os
import pickle
import shutil
import sys
import warnings
from unittest import mock

import numpy
import peft
import pytest
import torch
import torch.distributed as dist
from harness import BACKEND, device, needs_fsdp2
from harness.layouts import assert_same, logits, lora_llama, refusal, seeded
from harness.ranks import run_alone, run_ranks
from scenarios import models
from transformers import dynamic_module_utils

import fsdpfix
from fsdpfix import load_adapter, load_checkpoint, save_adapter, save_checkpoint
from fsdpfix.compat import dcp, unpickling, watching
from fsdpfix.distributed.consistency import ALONE
from fsdpfix.weights.formats import commit, folders
from fsdpfix.weights.loading import diffusers_source

from ..adapters.test_adapters import retrained
from ..disks import DISKS

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.device(extra="if slow")]
slow = pytest.mark.slow


def sharded():
    return fsdpfix.apply_fsdp2(seeded(lora_llama))


@needs_fsdp2
@slow
@pytest.mark.parametrize("disk", ["nfs", "gcsfuse", "mountpoint"])
def test_each_save_works_on_an_imitated_disk(disk, tmp_path):
    def on_rank(rank):
        model = sharded()
        with DISKS["local" if disk == "nfs" and rank == 0 else disk]():
            for _ in range(2):
                save_checkpoint(retrained(model), None, tmp_path / "new/checkpoint")
                save_adapter(model, tmp_path / "new/adapter")
                fsdpfix.save_merged(model, tmp_path / "new/merged", max_shard_size=30_000)
            load_checkpoint(resumed := sharded(), None, tmp_path / "new/checkpoint")
            load_adapter(loaded := sharded(), tmp_path / "new/adapter")
        for each in resumed, loaded:
            assert_same(fsdpfix.adapter_state_dict(each), fsdpfix.adapter_state_dict(model))

    run_ranks(on_rank)
    assert not list(tmp_path.rglob(".fsdpfix*"))


def test_each_merged_file_is_opened_once(tmp_path):
    def check():
        opened = collections.Counter()

        def note(event, args):
            if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
                opened[os.path.basename(str(args[0]))] += 1

        model = seeded(lora_llama)
        sys.addaudithook(note)
        fsdpfix.save_merged(model, tmp_path, max_shard_size=30_000)
        return [count for name, count in opened.items() if name.endswith(".safetensors")]

    counts = run_alone(check)
    assert len(counts) > 1 and set(counts) == {1}


@pytest.mark.skipif(BACKEND == "gloo", reason="the process group is on the CPU anyway")
@pytest.mark.device(extra=False)
@needs_fsdp2
def test_a_checkpoint_is_coordinated_off_the_device(tmp_path):
    def on_rank(rank):
        with mock.patch.object(dcp, "save", wraps=dcp.save) as save:
            save_checkpoint(sharded(), None, tmp_path)
        return dist.get_backend(save.call_args.args[2])

    assert run_ranks(on_rank) == ["gloo", "gloo"]


@needs_fsdp2
@slow
def test_a_damaged_byte_in_any_file_of_a_checkpoint_is_refused(tmp_path):
    def on_rank(rank):
        save_checkpoint(model := sharded(), None, tmp_path)
        files = sorted((tmp_path / "fsdpfix-checkpoint-1").iterdir())
        for file in files:
            raw = file.read_bytes()
            dist.barrier()
            if rank == 0:
                file.write_bytes(raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:])
            dist.barrier()
            assert "cut off or damaged" in refusal(load_checkpoint, model, None, tmp_path)
            if rank == 0:
                file.write_bytes(raw)
            dist.barrier()
        load_checkpoint(model, None, tmp_path)
        if rank == 0:
            files[-1].unlink()
        assert "checksums.json is missing" in refusal(load_checkpoint, model, None, tmp_path)
        return len(files)

    assert run_ranks(on_rank) == [4, 4]


def test_a_checkpoint_that_fails_as_it_is_committed_leaves_the_last_one(tmp_path):
    def check():
        save_checkpoint(model := seeded(lora_llama), None, tmp_path, extra=1)
        with mock.patch.object(folders, "flush") as flush:
            flush.side_effect = [None, OSError("No space left"), *[None] * 9]
            assert "No space" in refusal(save_checkpoint, model, None, tmp_path)
        return load_checkpoint(model, None, tmp_path)

    assert run_alone(check) == 1


@pytest.mark.skipif(not hasattr(peft, "ShadowConfig"), reason="needs peft 0.22")
@slow
def test_a_checkpoint_of_one_llama_adapter_does_not_go_to_another(tmp_path):
    def check():
        config = peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM")
        (model := peft.get_peft_model(seeded(models.llama), config)).add_adapter("b", config)
        assert "inactive adapter 'b'" in refusal(save_checkpoint, model, None, tmp_path)
        model.requires_grad_(False).set_adapter("b")
        save_checkpoint(model, None, tmp_path)
        load_checkpoint(model, None, tmp_path)
        model.set_adapter("default")
        assert "Call set_adapter" in refusal(load_checkpoint, model, None, tmp_path)

    run_alone(check)


def test_two_groups_of_ranks_save_into_one_folder_at_once(tmp_path):
    def on_rank(rank):
        for turn in range(2):
            dist.barrier()
            if turn == rank:
                staging = stack.enter_context(commit.saving(tmp_path, "adapter", ALONE, "save"))
                (staging.path / str(rank)).touch()
        dist.barrier()
        stack.close()

    stack = contextlib.ExitStack()
    run_ranks(on_rank)
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.stack
@pytest.mark.parametrize("where", ["index", "tensor", "extra"])
def test_a_checkpoint_runs_no_code(where, tmp_path):
    def check():
        model, call = seeded(lora_llama), MakesFolder(tmp_path / "made")
        save_checkpoint(model, None, tmp_path, extra=call if where == "extra" else None)
        save = tmp_path / "fsdpfix-checkpoint-1"
        if where == "index":
            (save / ".metadata").write_bytes(pickle.dumps(call))
        elif where == "tensor":
            torch.save(call, raw := io.BytesIO())
            index = pickle.loads((save / ".metadata").read_bytes())
            for place in index.storage_data.values():
                vars(place).update(offset=0, length=raw.tell())
            (save / ".metadata").write_bytes(pickle.dumps(index))
            (save / "__0_0.distcp").write_bytes(raw.getvalue())
            (save / "checksums.json").write_text("{}")
        assert "mkdir, and unpickling" in refusal(load_checkpoint, model, None, tmp_path)

    run_alone(check)
    assert not (tmp_path / "made").exists()


@pytest.mark.stack
def test_usual_contents_of_extra_need_no_permission(tmp_path):
    def check():
        model = seeded(lora_llama)
        optimizer = torch.optim.AdamW(model.parameters())
        extra = {
            "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2]).state_dict(),
            "plain": [{1}, b"x", range(2), 1j, tmp_path, datetime.datetime(2020, 1, 1)],
            "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2])],
            "tables": [collections.defaultdict(list, a=[1]), collections.deque([1], 2)],
            "mean": numpy.float32(2),
        }
        save_checkpoint(model, optimizer, tmp_path, extra=(extra, numpy.arange(3)))
        back, array = load_checkpoint(model, optimizer, tmp_path)
        assert back == extra and array.tolist() == [0, 1, 2]

    run_alone(check)


def test_a_torchscript_archive_is_refused():
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), raw := io.BytesIO())
    assert "did not write" in refusal(unpickling.load, raw.getvalue())


@pytest.mark.stack
@pytest.mark.parametrize("shape", [(7, 3), (300, 64), (32000, 64), (9000, 1030)])
def test_a_checksum_sees_a_reordering(shape):
    def check():
        weight = seeded(lambda: torch.randn(shape)).to(device())
        found = {watching.checksum(weight)}
        for view, pair in (weight, [1, 5]), (weight.T, [0, 2]), (weight.view(-1), [4, -3]):
            view[pair] = view[pair[::-1]]
            found.add(watching.checksum(weight))
        return len(found)

    assert run_alone(check) == 4


@needs_fsdp2
@slow
@pytest.mark.parametrize("at_first", [True, False], ids=["from the start", "later"])
def test_save_adapter_names_what_was_trained_and_then_frozen(at_first, tmp_path):
    def on_rank(rank):
        model = seeded(lora_llama)
        model.get_base_model().model.norm.requires_grad_(at_first)
        logits(fsdpfix.apply_fsdp2(model))
        norm = model.get_base_model().model.norm.requires_grad_()
        ids = torch.arange(3, 11, device=device())[None]
        model(ids, labels=ids).loss.backward()
        torch.optim.AdamW(norm.parameters(), 0.1).step()
        norm.requires_grad_(False)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            save_adapter(model, tmp_path)
        return " ".join(str(each.message) for each in said)

    assert "model.norm.weight: trainable or trained" in run_ranks(on_rank)[0]


@pytest.mark.skipif(not hasattr(peft.PeftModel, "delete_adapter"), reason="an older PEFT")
def test_saving_after_an_adapter_is_deleted(tmp_path):
    def check():
        (model := seeded(lora_llama)).add_adapter("other", models.lora_config())
        save_adapter(model, tmp_path / "both")
        model.delete_adapter("other")
        save_adapter(model, tmp_path / "one")

    run_alone(check)
    assert len(list((tmp_path / "one").iterdir())) == 2


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("r", "8"),
        ("r", "eight"),
        ("lora_dropout", "0.1"),
        ("alpha_pattern", {"q_proj": "4"}),
        ("peft_type", "lora"),
    ],
)
def test_a_misspelt_entry_of_a_config_is_named(key, value, tmp_path):
    def check():
        save_adapter(model := seeded(lora_llama), tmp_path)
        file = tmp_path / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
        return refusal(load_adapter, model, tmp_path)

    assert f"{key}={value!r}" in run_alone(check)


def test_load_adapter_gives_the_hub_its_options(tmp_path):
    def check():
        save_adapter(model := seeded(lora_llama), tmp_path)
        with mock.patch("huggingface_hub.snapshot_download", return_value=tmp_path) as download:
            load_adapter(model, "owner/name", revision="v2", token="secret")
        assert download.call_args.kwargs.items() >= {"revision": "v2", "token": "secret"}.items()
        with mock.patch("huggingface_hub.snapshot_download", side_effect=OSError("no route")):
            assert "no route" in refusal(load_adapter, model, "owner/name")

    run_alone(check)


def test_a_failed_download_of_a_model_is_named():
    with mock.patch("huggingface_hub.hf_hub_download", side_effect=OSError("no room in the cache")):
        assert "no room in the cache" in refusal(diffusers_source.find, "owner/name", {})


REMOTE = """
import transformers as hf

class Config(hf.LlamaConfig):
    pass

class Model(hf.LlamaForCausalLM):
    config_class = Config
"""


@needs_fsdp2
@slow
def test_only_the_first_rank_copies_remote_code_to_a_cold_cache(tmp_path, monkeypatch):
    def write():
        seeded(models.llama).save_pretrained(source := tmp_path / "source")
        (source / "own.py").write_text(REMOTE)
        entries = json.loads((source / "config.json").read_text())
        auto = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        entries |= {"architectures": ["Model"], "auto_map": auto}
        (source / "config.json").write_text(json.dumps(entries))

    def on_rank(rank):
        with mock.patch.object(shutil, "copyfile", wraps=shutil.copyfile) as copy:
            model = fsdpfix.from_pretrained(tmp_path / "source", trust_remote_code=True)
        return type(model).__name__, copy.called

    run_alone(write)
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "cache"))
    assert run_ranks(on_rank) == [("FSDPModel", True), ("FSDPModel", False)]
