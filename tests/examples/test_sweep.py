"""`examples/sweep.py`, as a user runs it, on a tiny model."""

import re
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from harness import needs_fsdp2, run_alone

from .test_finetune import EXAMPLES, loss_on_the_data, save_tiny_model


@needs_fsdp2
@pytest.mark.slow
def test_each_learning_rate_gives_an_adapter_that_plain_peft_loads(tmp_path):
    source, out = tmp_path / "model", tmp_path / "out"
    run_alone(lambda: save_tiny_model(source), backend="gloo")
    options = "--model", source, "--out", out, "--steps", "6", "--lr", "1e-4", "1e-3", "1e-2"
    done = subprocess.run(
        [sys.executable, EXAMPLES / "sweep.py", *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    first, *_, last = re.findall(r"^ +\d+ +(\S+) +(\S+) +(\S+)$", done.stdout, re.MULTILINE)
    assert len(set(first)) == 1 and len(set(last)) == 3

    def loss(name):
        base = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return loss_on_the_data(peft.PeftModel.from_pretrained(base, out / name), source)

    losses = run_alone(lambda: list(map(loss, ["lr1e-4", "lr1e-3", "lr1e-2"])), backend="gloo")
    assert losses[0] > losses[1] > losses[2]
