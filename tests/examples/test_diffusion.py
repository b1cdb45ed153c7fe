"""`examples/diffusion.py`, unchanged, on a tiny UNet."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from harness import needs_fsdp2, run_ranks
from harness.layouts import assert_same
from safetensors.torch import load_file

EXAMPLES = Path(__file__).parents[2] / "examples"


@needs_fsdp2
@pytest.mark.slow
@pytest.mark.extra
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    from PIL import Image, ImageChops

    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks)
    diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).save_pretrained(tmp_path / "base")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def on_rank(rank):
        runpy.run_path(str(EXAMPLES / "diffusion.py"), run_name="__main__")

    for out, steps in ("whole", "4"), ("resumed", "2"), ("resumed", "4"):
        monkeypatch.setattr(sys, "argv", ["", "--model", "base", "--out", out, "--steps", steps])
        run_ranks(on_rank)
    file = "lora/pytorch_lora_weights.safetensors"
    assert_same(load_file(f"resumed/{file}"), load_file(f"whole/{file}"))
    grid = Image.open("resumed/validation.png")
    before, after, merged = (grid.crop((0, 128 * at, 256, 128 * (at + 1))) for at in range(3))
    assert ImageChops.difference(after, merged).convert("L").getextrema()[1] <= 2
    assert ImageChops.difference(after, before).convert("L").getextrema()[1] > 10
