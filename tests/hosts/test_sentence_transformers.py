"""sentence-transformers' trainer, whose own loading of a checkpoint knows no FSDP."""

# ruff: noqa: E402

import pytest
import torch
import torch.distributed as dist

st = pytest.importorskip("sentence_transformers", "6.0")

import transformers
from harness import run_alone, run_ranks
from safetensors.torch import load_file
from scenarios import models
from sentence_transformers.sentence_transformer import losses, modules

import fsdpfix

from . import hf
from .common import SILENT, assert_stock_fault, distance, trainables
from .test_trl import dataset, tokenizer

pytestmark = pytest.mark.slow
# The earliest checkpoint counts as the best.
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
BEST |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}


def train(folder, fsdp, resume=None, **options):
    """Its loss mixes the rows of a batch, so one process takes the ranks' batches in turn."""
    options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    options |= {"gradient_accumulation_steps": 1 if dist.is_initialized() else 2}
    args = hf.arguments(st.SentenceTransformerTrainingArguments, folder / "out", fsdp, **options)
    parts = [modules.Transformer(str(folder / "base")), modules.Pooling(models.WIDTH)]
    model = st.SentenceTransformer(modules=parts, device="cpu")
    torch.manual_seed(1)
    model.add_adapter(models.lora_config(["query", "value"], init_lora_weights=False))
    data, loss = dataset("anchor", "positive"), losses.MultipleNegativesRankingLoss(model)
    start, trainer = trainables(model), st.SentenceTransformerTrainer(model, args, data, data, loss)
    trainer.train(resume_from_checkpoint=resume and str(folder / "out" / resume))
    trainer.save_model(str(folder / "final"))
    return trainables(trainer.model), start


@pytest.fixture
def folder(tmp_path):
    def save():
        torch.manual_seed(0)
        transformers.BertModel(models.bert().config).save_pretrained(tmp_path / "base")
        tokenizer().save_pretrained(tmp_path / "base")

    run_alone(save)
    return tmp_path


@pytest.mark.parametrize("fsdp", [2, pytest.param(1, marks=pytest.mark.extra)])
def test_it_resumes_and_saves(fsdp, folder):
    want, start = run_alone(lambda: train(folder, None))
    saved = load_file(folder / "final/adapter_model.safetensors")
    saved = {key: value.clone() for key, value in saved.items()}
    fsdpfix.patch("trainer")
    run_ranks(lambda rank: train(folder, fsdp, save_strategy="steps", save_steps=2))

    def is_right():
        got = run_ranks(lambda rank: train(folder, fsdp, "checkpoint-2"), timeout=20)[0][0]
        return distance(got, want, start) < 1e-3

    assert is_right()
    torch.testing.assert_close(load_file(folder / "final/adapter_model.safetensors"), saved)
    fsdpfix.unpatch()
    assert_stock_fault("takes 2 positional arguments but 3", is_right)


def test_it_loads_its_best_model_under_fsdp1(folder):
    def is_right():
        got = run_ranks(lambda rank: train(folder, 1, **BEST), timeout=20)[0][0]
        return distance(got, want, start) < 1e-3

    want, start = run_alone(lambda: train(folder, None, **BEST))
    assert_stock_fault(SILENT, is_right)
    fsdpfix.patch("trainer")
    assert is_right()
