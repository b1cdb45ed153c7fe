"""The docs' Python runs, their links lead somewhere, and the reference lists every public name."""

import re
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from harness import BACKEND, needs_fsdp2, run_alone, run_ranks
from scenarios import models as m
from torch.distributed.fsdp import FullyShardedDataParallel

import fsdpfix

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
USER_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [
    pytest.param(code, id=f"{page.relative_to(ROOT)}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if page.name != "quickstart.md"  # examples/test_quickstart.py runs it
]


def _unet():
    from scenarios import diffusion

    return diffusion.unet()


TINY_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": m.llama,
    "Qwen/Qwen3-0.6B": lambda: m.llama(vocab_size=64),  # tensor parallelism splits the head
    "stabilityai/stable-diffusion-xl-base-1.0": _unet,
}


def _context():
    """The names that a fragment takes for granted."""
    ids = torch.ones(1, 4, dtype=torch.long)
    return {
        "__name__": "__main__",
        "torch": torch,
        "dist": dist,
        "peft": peft,
        "transformers": transformers,
        "fsdpfix": fsdpfix,
        "FSDP": lambda *args, **kw: FullyShardedDataParallel(*args, **kw, device_id=ids.device),
        "model": m.lora(m.llama()),
        "batch": {"input_ids": ids, "labels": ids},
        "inputs": {"input_ids": ids, "max_new_tokens": 2},
    }


@needs_fsdp2
@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "gloo", reason="the fragments' inputs are on CPU")
@pytest.mark.parametrize("code", BLOCKS)
def test_code_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, build in TINY_MODELS.items():
        if name in code:  # a local folder of that name takes the place of the hub's model
            build().save_pretrained(name)

    def run(rank=0):
        exec(code, _context())

    starts_its_own_ranks = "fsdpfix.verify" in code
    run_alone(run) if starts_its_own_ranks else run_ranks(run)


def test_no_python_block_escapes_the_tests():
    """Only blocks marked `python` are run, so one marked `py`, or not at all, would be missed."""
    for page in USER_PAGES:
        languages = re.findall(r"^ *```(.*)", page.read_text(), re.MULTILINE)[::2]
        assert set(languages) <= {"python", "bash", "console", "text"}, page.name


def test_no_user_page_names_a_test_file():
    for page in USER_PAGES:
        assert not re.findall(r"\btests/(?!run\.sh)\S*|\btest_\w+", page.read_text()), page.name


def test_the_chart_has_the_figures_of_the_table():
    table = (ROOT / "docs" / "performance.md").read_text()
    cell = r" \**(\d+)\** \(\S+\) \|"
    rows = re.findall(rf"^\|[^|]+\|{cell * 3}", table, re.MULTILINE)
    drawn = re.findall(r">(\d+)</text>", (ROOT / "docs" / "step-time.svg").read_text())
    assert drawn and drawn == [time for row in rows for time in row]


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
