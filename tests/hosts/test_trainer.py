"""transformers' Trainer under FSDP1 and FSDP2, unpatched and patched, against one process."""

# ruff: noqa: E402

import functools
import os

import pytest
import torch

transformers = pytest.importorskip("transformers", "4.53")

import peft
import peft.utils.other
from harness import RankError, run_alone, run_ranks
from harness.compiling import Graphs, needs_compile
from scenarios import models
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

import fsdpfix

from . import hf
from .common import distance, run_example, trainables, units, version

pytestmark = pytest.mark.slow
VERSION = version("transformers")[:3]
PROMPT = torch.arange(3, 8).unsqueeze(0)


def make_trainer(folder, fsdp, fsdp_config=None, **options):
    args = hf.arguments(TrainingArguments, folder, fsdp, fsdp_config, **options)
    torch.manual_seed(0)
    model = models.lora(models.llama(), task_type="CAUSAL_LM")
    args.label_names = ["labels"]
    return Trainer(model, args, train_dataset=hf.rows(), eval_dataset=hf.rows(4))


def play(calls, folder, fsdp, fsdp_config=None, **options):
    """Make the trainer's `calls` in order. Return the weights, and what each call gave."""
    trainer = make_trainer(folder, fsdp, fsdp_config, **options)
    start, seen = trainables(trainer.model), []
    for call in calls.split():
        if call == "evaluate":
            seen.append(trainer.evaluate()["eval_loss"])
        elif call == "generate":
            tokens = trainer.model.generate(input_ids=PROMPT, max_new_tokens=4, do_sample=False)
            seen += tokens[0].tolist()
        else:
            trainer.train(
                resume_from_checkpoint=str(folder / "checkpoint-2") if call == "resume" else None
            )
            seen += hf.grad_norms(trainer)
    if torch.distributed.is_initialized():
        assert {fsdpfix.fsdp_version(unit) for unit in units(trainer.model)} == {fsdp}
    return trainables(trainer.model), start, seen


def assert_same(results, expected):
    for weights, _, seen in results:
        assert distance(weights, *expected[:2]) < 2e-4
        assert seen == pytest.approx(expected[2], rel=1e-4)


@pytest.mark.parametrize(
    ("calls", "stock_error"),
    [
        ("train", "storage of size 0" if VERSION == (4, 53, 0) else None),
        ("evaluate train evaluate", "uniform `requires_grad`"),
        ("train train", "storage of size 0" if VERSION < (5,) else None),
        ("train generate", "storage of size 0"),
    ],
)
def test_fsdp1_runs_the_wrapped_model(calls, stock_error, tmp_path):
    def run(rank):
        return play(calls, tmp_path, 1, {"use_orig_params": False})

    expected = run_alone(lambda: run(0))
    if stock_error is None:
        assert_same(run_ranks(run), expected)
    else:
        with pytest.raises(RankError, match=stock_error):
            run_ranks(run, timeout=20)
    fsdpfix.patch("trainer")
    assert_same(run_ranks(run), expected)


@pytest.mark.parametrize(("fsdp", "config"), [(1, {"use_orig_params": True}), (2, {})])
def test_any_order_of_calls_with_accumulation_and_checkpointing(fsdp, config, tmp_path):
    calls = "train evaluate generate train generate"
    if fsdp == 1 or version("accelerate") >= (1, 16):  # before, FSDP2 needs the optimizer at once
        calls = f"evaluate {calls}"

    def run(rank):
        options = {
            "gradient_checkpointing_kwargs": {"use_reentrant": False},
            "gradient_checkpointing": True,
        }
        if VERSION >= (5, 27):
            options = {"activation_checkpointing": True}
        return play(
            calls, tmp_path, fsdp, config, gradient_accumulation_steps=3, max_steps=2, **options
        )

    expected = run_alone(lambda: run(0))
    fsdpfix.patch("trainer")
    assert_same(run_ranks(run), expected)


@needs_compile
@pytest.mark.xfail(VERSION < (5,), reason="evaluates before it trains", run=False)
def test_compile(tmp_path):
    def run(rank):
        graphs = Graphs()
        options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
        options |= {"save_strategy": "steps", "save_steps": 2}
        play("train", tmp_path, 2, **options)
        result = play("evaluate resume evaluate generate", tmp_path, 2, **options)
        assert bool(graphs.compiled) == torch.distributed.is_initialized() and not graphs.lines
        return result

    expected = run_alone(lambda: run(0))
    fsdpfix.patch("trainer", compile="reduce-overhead")
    assert_same(run_ranks(run), expected)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_save_and_resume(fsdp, tmp_path):
    config = {"use_orig_params": False} if fsdp == 1 else {}

    def save(rank):
        return play("train", tmp_path, fsdp, config, save_strategy="steps", save_steps=2)

    def resume(rank):
        return play("resume", tmp_path, fsdp, config)

    def load():
        torch.manual_seed(0)
        return trainables(peft.PeftModel.from_pretrained(models.llama(), tmp_path / "checkpoint-3"))

    expected = run_alone(lambda: play("train", tmp_path, fsdp))
    fsdpfix.patch("trainer")
    assert_same(run_ranks(save), expected)
    assert distance(run_alone(load), *expected[:2]) < 2e-4
    assert_same(run_ranks(resume), expected)
    if fsdp == 1 and version("peft") >= (0, 22):
        fsdpfix.unpatch()
        assert distance(run_ranks(resume)[0][0], *expected[:2]) > 0.5  # no adapter was loaded
    if fsdp == 2 and version("accelerate") < (1, 11):
        fsdpfix.unpatch()
        run_ranks(save)
        fsdpfix.patch("trainer")
        with pytest.raises(RankError, match="only rank 0's shards"):
            run_ranks(resume)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_seq2seq_predicts_with_generate(fsdp, tmp_path):
    def run(rank):
        options = {
            "predict_with_generate": True,
            "generation_max_length": 5,
            "label_names": ["labels"],
        }
        args = hf.arguments(Seq2SeqTrainingArguments, tmp_path, fsdp, **options)
        torch.manual_seed(0)
        model = models.lora(models.t5(), ["q", "v"], task_type="SEQ_2_SEQ_LM")
        start, trainer = trainables(model), Seq2SeqTrainer(model, args, train_dataset=hf.rows())
        trainer.train()
        tokens = trainer.predict(hf.rows(4)).predictions.flatten().tolist()
        return trainables(trainer.model), start, tokens

    expected = run_alone(lambda: run(0))
    fsdpfix.patch("trainer")
    assert_same(run_ranks(run), expected)


@pytest.mark.parametrize("fsdp", [2, 1])
@pytest.mark.parametrize("name", ["bert", "t5"])
def test_a_model_that_ignores_the_count_of_tokens(name, fsdp, tmp_path):
    def run(rank):
        args = hf.arguments(TrainingArguments, tmp_path, fsdp, label_names=["labels"])
        args.average_tokens_across_devices, rows = True, hf.rows()
        torch.manual_seed(0)
        if name == "t5":
            model = models.lora(models.t5(), ["q", "v"], task_type="SEQ_2_SEQ_LM")
        else:
            model = models.lora(models.bert(), ["query", "value"], task_type="SEQ_CLS")
            rows = [row | {"labels": row["input_ids"][0] % 2} for row in rows]
        start, trainer = trainables(model), Trainer(model, args, train_dataset=rows)
        trainer.train()
        return trainables(trainer.model), start, hf.grad_norms(trainer)

    expected = run_alone(lambda: run(0))
    if fsdp == 1 and VERSION >= (5,):  # unpatched FSDP2 cannot run these models
        assert run_ranks(run)[0][2][0] == pytest.approx(2 * expected[2][0], rel=1e-3)
    fsdpfix.patch("trainer")
    assert_same(run_ranks(run), expected)


@pytest.mark.xfail(version("torch") < (2, 7), reason="FSDP2 needs a GPU", raises=RankError)
def test_a_rehearsal_on_cpu_needs_no_more_than_the_arguments_for_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(hf, "let_accelerate_shard", lambda: None)
    expected = run_alone(lambda: play("train evaluate", tmp_path, 2))
    fsdpfix.patch("trainer")
    options = {"use_cpu": False, "save_strategy": "steps", "save_steps": 2}
    config = {"cpu_ram_efficient_loading": True}
    assert_same(
        run_ranks(lambda _: play("train evaluate", tmp_path, 2, config, **options)), expected
    )


def test_a_fused_kernel_that_reads_a_kept_norm_under_fsdp1(tmp_path):
    def fused(norm, x):
        return torch.nn.functional.normalize(x, dim=-1) * norm.weight

    def run(rank):
        config = {"use_orig_params": False}
        args = hf.arguments(TrainingArguments, tmp_path, 1, config, label_names=["labels"])
        torch.manual_seed(0)
        model = models.lora(models.llama(), task_type="CAUSAL_LM", modules_to_save=["norm"])
        for name, module in model.named_modules():
            if name.endswith("norm"):
                module.forward = functools.partial(fused, module)
        start, trainer = trainables(model), Trainer(model, args, train_dataset=hf.rows())
        trainer.train()
        return trainables(trainer.model), start, hf.grad_norms(trainer)

    expected = run_alone(lambda: run(0))
    with pytest.raises(RankError, match=r"is a view and its base|storage of size 0"):
        run_ranks(run, timeout=20)
    fsdpfix.patch("trainer")
    assert_same(run_ranks(run), expected)


def test_pefts_policy_on_a_model_that_lacks_a_hinted_class(tmp_path):
    def run(rank):
        args = hf.arguments(
            TrainingArguments, tmp_path, 1, {"use_orig_params": False}, label_names=["labels"]
        )
        torch.manual_seed(0)
        base = models.llama()
        base._no_split_modules = ["LlamaDecoderLayer", "AbsentVisionLayer"]
        model = models.lora(base, task_type="CAUSAL_LM")
        start, trainer = trainables(model), Trainer(model, args, train_dataset=hf.rows())
        trainer.train()
        return trainables(trainer.model), start, hf.grad_norms(trainer)

    with pytest.raises(RankError, match="Could not find the transformer layer class"):
        run_ranks(run)
    fsdpfix.patch("trainer")
    assert_same(run_ranks(run), run_alone(lambda: run(0)))


@pytest.mark.parametrize("name", ["peft", "trainer"] if VERSION >= (5,) else ["peft"])
def test_the_example(name, tmp_path):
    assert "loss" in run_example(name, tmp_path)


@pytest.mark.extra
def test_a_model_that_is_loaded_on_the_first_rank_and_never_prepared(tmp_path):
    run_alone(lambda: models.llama().save_pretrained(tmp_path))

    def logits(finish=lambda model: model):
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="True")
        model = finish(transformers.LlamaForCausalLM.from_pretrained(tmp_path))
        try:
            return model(input_ids=PROMPT).logits.detach()
        except fsdpfix.FsdpFixError as error:
            return str(error)

    def broadcast(model):
        for each in (*model.parameters(), *model.buffers()):
            torch.distributed.broadcast(each.data, 0)
        return model

    def adapted(model):
        config = models.lora_config(modules_to_save=["layers.0.self_attn.k_proj"])
        return peft.get_peft_model(model, config)

    def sharded(model):
        fsdpfix.apply_fsdp2(model)
        return model

    def patched(rank):
        fsdpfix.patch("transformers")
        filled = [broadcast, lambda model: sharded(adapted(model))]
        return logits(), logits(adapted), list(map(logits, filled))

    right, stock = run_ranks(lambda rank: logits())
    is_empty = VERSION < (5, 21)  # 5.20.1 has the fault, and 5.27.1 does not
    assert torch.equal(stock, right) != is_empty
    for rank, (*unprepared, filled) in enumerate(run_ranks(patched)):
        for found in unprepared:
            if rank and is_empty:
                assert "has no weights for LlamaForCausalLM" in found
            else:
                torch.testing.assert_close(found, right)
        torch.testing.assert_close(filled, [right, right])
