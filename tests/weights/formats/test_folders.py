"""Saving into a folder that holds something already, and ranks that see different folders."""

import logging
import shutil
import time

import pytest
import torch
import transformers as hf
from harness import needs_fsdp2
from harness.layouts import lora_llama, refusal, seeded
from harness.ranks import run_alone, run_ranks
from scenarios import models

import fsdpfix
from fsdpfix import load_checkpoint, save_checkpoint
from fsdpfix.compat import dcp

pytestmark = pytest.mark.filterwarnings("ignore")


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("holds", ["a copy", "torch's own", "a link", "a dangling link"])
def test_the_new_save_loads_and_what_was_there_is_unharmed(holds, tmp_path):
    def check():
        model, other, folder = seeded(lora_llama), tmp_path / "other", tmp_path / "run"
        save_checkpoint(model, None, other, extra=1)
        saved = other / "fsdpfix-checkpoint-1"
        if holds == "a copy":
            shutil.copytree(saved, folder)
        elif holds == "torch's own":
            dcp.save({"x": torch.ones(1)}, folder, None)
        else:
            folder.mkdir()
            (folder / saved.name).symlink_to(saved if holds == "a link" else tmp_path / "gone")
        before = files(tmp_path)
        save_checkpoint(model, None, folder, extra=2)
        assert load_checkpoint(model, None, folder) == 2
        assert load_checkpoint(model, None, other) == 1
        assert before.items() <= files(tmp_path).items()
        (tmp_path / "best").symlink_to(saved)
        assert "one save of" in refusal(save_checkpoint, model, None, tmp_path / "best")

    run_alone(check)


@needs_fsdp2
def test_ranks_that_see_different_saves_are_refused(tmp_path):
    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(seeded(lora_llama))
        for node in range(2):
            save_checkpoint(model, None, tmp_path / str(node))
        return refusal(load_checkpoint, model, None, tmp_path / str(rank))

    assert all("the same model and files" in message for message in run_ranks(on_rank))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_goes_beside_its_base_and_no_other_model(dtype, tmp_path):
    def check():
        for name in "base", "copy":
            seeded(models.llama).save_pretrained(tmp_path / name, safe_serialization=True)
        model = models.lora(hf.LlamaForCausalLM.from_pretrained(tmp_path / "base"), dtype=dtype)
        fsdpfix.save_adapter(model, tmp_path / "copy")
        before = files(tmp_path)
        assert "loaded from this folder" in refusal(fsdpfix.save_merged, model, tmp_path / "base")
        assert files(tmp_path) == before
        for name in "merged", "base/merged", "base/merged":
            fsdpfix.save_merged(model, tmp_path / name)
            before = files(tmp_path)
            assert "not this adapter's base" in refusal(
                fsdpfix.save_adapter, model, tmp_path / name
            )
            assert files(tmp_path) == before
        again = hf.LlamaForCausalLM.from_pretrained(tmp_path / "base", subfolder="merged")
        message = refusal(fsdpfix.save_merged, models.lora(again), tmp_path / "base/merged")
        assert "loaded from this folder" in message

    run_alone(check)


@needs_fsdp2
def test_a_rank_that_saves_alone_says_so_and_waits(tmp_path, monkeypatch):
    def on_rank(rank):
        logging.getLogger("fsdpfix").addHandler(logging.FileHandler(tmp_path / f"{rank}.log"))
        model = fsdpfix.apply_fsdp2(seeded(lora_llama))
        while rank and "Rank 0 called save_adapter()" not in (tmp_path / "0.log").read_text():
            time.sleep(0.01)
        fsdpfix.save_adapter(model, tmp_path)

    monkeypatch.setenv("FSDPFIX_WAIT_SECONDS", "0.05")
    run_ranks(on_rank, timeout=10)
    assert (tmp_path / "adapter_model.safetensors").exists()
