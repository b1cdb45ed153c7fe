"""The script in docs/quickstart.md, with a tiny local model in place of the hub's."""

import contextlib
import io
import os
import re
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers as hf
from harness import BACKEND, needs_fsdp2, run_ranks
from safetensors.torch import load_file
from scenarios import models as m

import fsdpfix

PAGE = Path(__file__).parents[2] / "docs" / "quickstart.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [
    needs_fsdp2,
    pytest.mark.slow,
    pytest.mark.skipif(BACKEND != "gloo", reason="the tolerances are for float32"),
]


class Stopped(Exception):
    pass


def script():
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return code


def save_tiny_model(folder, **options):
    """Its tokenizer has one token for each character, and no padding token."""
    vocabulary = {char: index for index, char in enumerate(["<end>", *"Count:, 0123456789"])}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>")
    tokenizer.save_pretrained(folder / MODEL)
    torch.manual_seed(0)
    m.llama(**options).save_pretrained(folder / MODEL)


def run(folder, code, *, world=2, stop_after_a_save=False):
    """Return the step, loss and gradient norm of each line that the first rank printed."""

    def on_rank(rank):
        os.chdir(folder)
        # The harness owns the process group.
        dist.init_process_group = dist.destroy_process_group = lambda *args: None
        if stop_after_a_save:
            save = fsdpfix.save_checkpoint

            def save_and_stop(*args, **kwargs):
                save(*args, **kwargs)
                raise Stopped

            fsdpfix.save_checkpoint = save_and_stop
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(Stopped):
            exec(code, {})
        return printed.getvalue()

    lines = re.findall(r"step (\d+): loss (\S+), gradient norm (\S+)", run_ranks(on_rank, world)[0])
    return [tuple(map(float, line)) for line in lines]


def adapter(folder):
    return load_file(folder / "out/adapter/adapter_model.safetensors")


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    for folder in unbroken, resumed:
        save_tiny_model(folder, attention_dropout=0.1)  # so that the random state matters
    expected = run(unbroken, script())
    before = run(resumed, script(), stop_after_a_save=True)
    assert 0 < len(before) < len(expected)
    assert before + run(resumed, script()) == expected
    torch.testing.assert_close(adapter(resumed), adapter(unbroken), rtol=0, atol=0)

    # Plain PEFT and transformers load the exports, which compute the same logits.
    base = hf.AutoModelForCausalLM.from_pretrained(resumed / MODEL)
    merged = hf.AutoModelForCausalLM.from_pretrained(resumed / "out/merged")
    ids = hf.AutoTokenizer.from_pretrained(resumed / "out/merged")("Count: 7", return_tensors="pt")
    untrained = base(ids.input_ids).logits
    trained = peft.PeftModel.from_pretrained(base, resumed / "out/adapter")(ids.input_ids).logits
    torch.testing.assert_close(merged(ids.input_ids).logits, trained, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(trained, untrained, atol=1e-2)


def test_accumulation_on_two_ranks_equals_one_large_batch(tmp_path):
    """The texts differ in length, so this fails if the script scales its losses wrongly."""
    two, one = tmp_path / "two", tmp_path / "one"
    for folder in two, one:
        save_tiny_model(folder)
    one_batch = script().replace("MICRO_BATCH = 2, 2", "MICRO_BATCH = 1, 8")
    actual, expected = run(two, script()), run(one, one_batch, world=1)
    assert len(actual) == 12
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), rtol=0, atol=5e-4)
    torch.testing.assert_close(adapter(two), adapter(one), rtol=0, atol=1e-4)
