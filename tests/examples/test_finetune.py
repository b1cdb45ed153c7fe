"""`examples/finetune.py`, unchanged, on four simulated devices."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers as hf
from harness import needs_bitsandbytes, needs_simulated, run_alone, simulated
from scenarios import models as m

import fsdpfix

EXAMPLES = Path(__file__).parents[2] / "examples"
RANKS = 4
MOST = 0.55  # of the model, on one device, while it loads

pytestmark = [needs_simulated, pytest.mark.slow]


def finetune(out, *arguments, timeout):
    """Run the example, which starts its own ranks. Return what each of them observed."""

    def rank_on_a_device(rank, function, *args):
        torch.set_num_threads(1)
        simulated.start()
        seen = {}
        watch_loading(seen)
        watch_checkpoints(seen)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            function(rank, *args)
        simulated.require_no_hazard()
        (out / f"rank{rank}.json").write_text(json.dumps(seen | {"printed": printed.getvalue()}))

    def spawn(function, args, count):
        # Forked, to spare the imports. This process has not started the device.
        torch.multiprocessing.start_processes(
            rank_on_a_device, (function, *args), count, start_method="fork"
        )

    def launcher():
        torch.multiprocessing.spawn = spawn
        sys.argv = ["finetune.py", *map(str, ("--ranks", RANKS, "--out", out, *arguments))]
        runpy.run_path(str(EXAMPLES / "finetune.py"), run_name="__main__")

    simulated.build()
    run_alone(launcher, timeout=timeout, backend="gloo")
    return [json.loads((out / f"rank{rank}.json").read_text()) for rank in range(RANKS)]


def watch_loading(seen):
    load = fsdpfix.from_pretrained

    def watched(*args, **kwargs):
        model = load(*args, **kwargs)
        size = sum(param.numel() * param.element_size() for param in model.parameters())
        seen["peak"], seen["held"] = simulated.peak() / size, simulated.used() / size
        return model

    fsdpfix.from_pretrained = watched


def watch_checkpoints(seen):
    save = fsdpfix.save_checkpoint

    def watched(*args, extra):
        seen["losses"] = list(extra["losses"])
        return save(*args, extra=extra)

    fsdpfix.save_checkpoint = watched


def check(ranks, source, out):
    first = ranks[0]
    print(
        first["printed"], *({k: v for k, v in r.items() if k != "printed"} for r in ranks), sep="\n"
    )
    assert f"on {RANKS} sim ranks" in first["printed"]
    for rank in ranks:
        assert 0.9 / RANKS < rank["held"] <= rank["peak"] <= MOST
        assert rank["losses"] == first["losses"]

    # What plain PEFT loads has learnt what the ranks learnt.
    assert "Loaded with plain PEFT" in first["printed"]
    base = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    before = loss_on_the_data(base, source)
    after = loss_on_the_data(peft.PeftModel.from_pretrained(base, out / "adapter"), source)
    print(f"In one CPU process, the loss goes from {before:.3f} to {after:.3f}", flush=True)
    assert before == pytest.approx(first["losses"][0], rel=0.01)  # the same eight rows
    assert after < first["losses"][-1] * 1.15 and after < 0.75 * before


def loss_on_the_data(model, source):
    example = runpy.run_path(str(EXAMPLES / "finetune.py"))
    tokenizer, losses = hf.AutoTokenizer.from_pretrained(source), []
    for row in rows()[:8]:
        asked = example["encode_prompt"](tokenizer, row["prompt"])
        reply = tokenizer.encode(row["response"], add_special_tokens=False)
        reply.append(tokenizer.eos_token_id)
        ids, labels = torch.tensor([[asked + reply], [[-100] * len(asked) + reply]])
        with torch.no_grad():
            losses.append(model(input_ids=ids, labels=labels).loss.item())
    return sum(losses) / len(losses)


def rows():
    return [json.loads(line) for line in (EXAMPLES / "lighthouse.jsonl").read_text().splitlines()]


def save_tiny_model(folder):
    """Like SmolLM2, it is stored in bf16 and its tied embedding is about a fifth of it."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["<end>"], show_progress=False)
    words.train_from_iterator((text for row in rows() for text in row.values()), trainer)
    hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
    m.llama(tied=True, **sizes).bfloat16().save_pretrained(folder)


def test_a_tiny_model(tmp_path):
    source, out = tmp_path / "model", tmp_path / "out"
    run_alone(lambda: save_tiny_model(source), backend="gloo")
    ranks = finetune(out, "--model", source, "--steps", 6, "--lr", 1e-2, timeout=300)
    run_alone(lambda: check(ranks, source, out), backend="gloo")


@needs_bitsandbytes
@pytest.mark.extra
def test_a_tiny_model_in_4_bits(tmp_path):
    source, out = tmp_path / "model", tmp_path / "out"
    run_alone(lambda: save_tiny_model(source), backend="gloo")
    options = "--steps", 6, "--lr", 1e-2, "--quantize", "nf4", "--merge", "--accumulate", 2
    first, *_ = finetune(out, "--model", source, *options, timeout=300)
    assert first["losses"][-1] < 0.9 * first["losses"][0]
    assert "Loaded with plain PEFT" in first["printed"]
    assert "quantization_config" not in (out / "merged/config.json").read_text()


@pytest.mark.extra
def test_smollm2(tmp_path):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the example's default
    # The device computes on the CPU, where bf16 can be many times slower. The tiny model has it.
    ranks = finetune(tmp_path, "--steps", 8, "--dtype", "float32", timeout=1800)
    run_alone(lambda: check(ranks, source, tmp_path), backend="gloo")
