"""accelerate's context parallelism, patched, against one process with whole sequences."""

# ruff: noqa: E402

import pytest
import torch
import torch.distributed as dist

accelerate = pytest.importorskip("accelerate", "1.12")

from harness import device, run_alone, run_ranks
from harness.layouts import refusal
from scenarios import models
from transformers import Trainer, TrainingArguments

import fsdpfix
from fsdpfix.fsdp2.runtime import runtimes_in

from . import hf
from .common import distance, trainables

pytestmark = pytest.mark.slow


def attend_on_cpu():
    """torch's ring attention has only CUDA's kernels. This gathers the sequence instead."""
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor.experimental._attention import _cp_options

    attend = torch.nn.functional.scaled_dot_product_attention

    def scaled_dot_product_attention(*args, **options):
        if not isinstance(query := args[0], DTensor):
            return attend(*args, **options)
        output = attend(*(each.full_tensor() for each in args), **options)
        whole = DTensor.from_local(output, query.device_mesh, [Replicate()])
        return whole.redistribute(placements=query.placements)

    _cp_options.enable_load_balance = False  # it reorders the tokens
    torch.nn.functional.scaled_dot_product_attention = scaled_dot_product_attention


def train(folder, sizes=None, resume=None):
    options = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    if sizes:
        if device().type == "cpu":
            attend_on_cpu()
        config = accelerate.ParallelismConfig(**sizes)
        batch = hf.BATCH // config.data_parallel_size
        options |= {"parallelism_config": config, "per_device_eval_batch_size": batch}
        options |= {"per_device_train_batch_size": batch}
    args = hf.arguments(TrainingArguments, folder, 2, **options)
    torch.manual_seed(0)
    model = models.lora(models.llama(), models.LLAMA_LINEARS, task_type="CAUSAL_LM")
    start = trainables(model)
    trainer = Trainer(model, args, train_dataset=hf.rows(24), eval_dataset=hf.rows(6))
    trainer.train(resume_from_checkpoint=resume)
    assert not sizes or runtimes_in(model)[0].ranks.size == dist.get_world_size()
    predicted = trainer.predict(hf.rows(6))
    losses = trainer.evaluate()["eval_loss"], predicted.metrics["test_loss"]
    return trainables(model), start, [*hf.grad_norms(trainer), *losses], predicted[:2]


@pytest.mark.extra
def test_a_mask_is_kept_in_predictions_and_refused_in_a_loss(tmp_path):
    def predict(**options):
        args = hf.arguments(TrainingArguments, tmp_path, 2, max_steps=1, **options)
        torch.manual_seed(0)
        model = models.lora(models.llama(), models.LLAMA_LINEARS, task_type="CAUSAL_LM")
        trainer = Trainer(model, args, train_dataset=hf.rows(8))
        trainer.train()
        masks = [{"attention_mask": (torch.arange(8) >= at % 3).long()} for at in range(4)]
        rows = [row | mask for row, mask in zip(hf.rows(4), masks, strict=True)]
        if options:
            assert "padding_side" in refusal(trainer.evaluate, rows)
            packed = [row | {"position_ids": torch.arange(8) % 4} for row in hf.rows(4)]
            packed = [{k: v for k, v in row.items() if k != "attention_mask"} for row in packed]
            assert "padding_free" in refusal(trainer.evaluate, packed)
        unlabelled = [{key: row[key] for key in ("input_ids", "attention_mask")} for row in rows]
        return trainer.predict(unlabelled).predictions[:, -1]

    def run(rank):
        attend_on_cpu()
        sizes = dict.fromkeys(
            ["per_device_eval_batch_size", "per_device_train_batch_size"], hf.BATCH
        )
        return predict(parallelism_config=accelerate.ParallelismConfig(cp_size=2), **sizes)

    want = run_alone(predict)
    fsdpfix.patch("trainer")
    torch.testing.assert_close(run_ranks(run)[0], want, atol=1e-4, rtol=0)


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.extra)


@pytest.mark.parametrize(
    ("world", "sizes"),
    [
        (2, {"cp_size": 2}),
        extra(4, {"dp_shard_size": 2, "cp_size": 2}),
        extra(8, {"dp_replicate_size": 2, "dp_shard_size": 2, "cp_size": 2}),
    ],
    ids=["cp", "shard-cp", "replicate-shard-cp"],
)
def test_trainer_trains_and_resumes(world, sizes, tmp_path):
    def run(rank):
        first = train(tmp_path, sizes)
        return first, train(tmp_path / "again", sizes, str(tmp_path / "checkpoint-2"))

    want, start, seen, predictions = run_alone(lambda: train(tmp_path / "alone"))
    fsdpfix.patch("trainer")
    for results in run_ranks(run, world):
        for weights, _, got, predicted in results:
            assert distance(weights, want, start) < 2e-4
            assert got == pytest.approx(seen, rel=1e-4)
            torch.testing.assert_close(predicted, predictions, atol=1e-4, rtol=0)
