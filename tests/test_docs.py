"""The docs' Python runs, their links lead somewhere, and the reference lists every public name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from harness import BACKEND, needs_fsdp2, run_alone, run_ranks
from scenarios import models as m
from torch.distributed.fsdp import FullyShardedDataParallel

import fsdpfix

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = [
    pytest.param(page, code, id=f"{page.relative_to(ROOT)}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if page.name != "multi-node.md"  # test_multi_node runs it under torchrun
]


def _context():
    """The names that a fragment takes for granted."""
    model = m.lora(m.llama())
    ids = torch.ones(1, 4, dtype=torch.long)
    return {
        "torch": torch,
        "peft": peft,
        "fsdpfix": fsdpfix,
        "FSDP": lambda *args, **kw: FullyShardedDataParallel(*args, **kw, device_id=ids.device),
        "model": model,
        "batch": {"input_ids": ids, "labels": ids},
        "inputs": {"input_ids": ids, "max_new_tokens": 2},
        "config": None,
        "is_lora": True,
        "step": 1,
    }


@needs_fsdp2
@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "gloo", reason="the fragments' inputs are on CPU")
@pytest.mark.parametrize(("page", "code"), BLOCKS)
def test_code_runs(page, code, tmp_path):
    if "__main__" in code:
        (tmp_path / "script.py").write_text(code)
        subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
        return

    def run(rank=0):
        os.chdir(tmp_path)
        if dist.is_initialized():  # a tiny model in place of the hub's
            if rank == 0:
                m.llama().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
            dist.barrier()
        exec(code, _context())

    run_alone(run) if page.parent.name == "hosts" else run_ranks(run)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in fsdpfix.__all__ if not re.search(rf"`{name}\b", reference)] == []


def test_the_architecture_page_names_real_files():
    text = (ROOT / "docs" / "dev" / "architecture.md").read_text()
    files = re.findall(r"`([\w/]+\.py)`", text)
    assert files and [name for name in files if not (ROOT / "src/fsdpfix" / name).exists()] == []
