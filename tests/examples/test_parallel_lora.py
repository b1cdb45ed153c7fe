"""`examples/parallel_lora.py`, unchanged, on four ranks."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from harness import parallel, run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [parallel.needs_transformers, pytest.mark.slow]


@pytest.mark.parametrize(
    "flags", ["--ep 2 --tp 2", pytest.param("--ep 4", marks=pytest.mark.extra)]
)
def test_plain_peft_goes_on_from_where_it_stopped(flags, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["", "--steps", "2", "--out", str(tmp_path), *flags.split()])

    def rank(rank):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            names = runpy.run_path(str(EXAMPLES / "parallel_lora.py"))
        return printed.getvalue(), names["data"]

    printed, data = run_ranks(rank, 4)[0]
    first, second = map(float, re.findall(r"loss ([\d.]+)", printed))
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    with torch.no_grad():
        # The ranks' batches together are the data, each row once.
        assert base(data, labels=data).loss.item() == pytest.approx(first, abs=1e-3)
        model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", torch_device="cpu")
        assert model(data, labels=data).loss.item() < second < first
    factors = [p for name, p in model.named_parameters() if "experts" in name and "lora_B" in name]
    assert len(factors) == 4 and all(p.any(0).all() for p in factors)  # every expert has learned
