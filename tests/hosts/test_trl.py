"""TRL's trainers under FSDP, patched, against one process. Plain PEFT loads what they save."""

# ruff: noqa: E402

import pytest
import torch

trl = pytest.importorskip("trl", "1.0")

import datasets
import peft
import tokenizers
import transformers
from harness import run_alone, run_ranks
from scenarios import models
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import fsdpfix
from fsdpfix.fsdp2.step import steps_in

from . import hf
from .common import distance, run_example, trainables, units

pytestmark = pytest.mark.slow


def tokenizer():
    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, models.VOCAB))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def dataset(*columns):
    generator = torch.Generator().manual_seed(0)

    def text():
        return "".join(f" w{n}" for n in torch.randint(2, models.VOCAB, (4,), generator=generator))

    return datasets.Dataset.from_list([{column: text() for column in columns} for _ in range(12)])


def reward(completion_ids, **unused):
    return [float(sum(ids) % 7) for ids in completion_ids]


def sample_by_row():
    """Draw by the distribution and the row's place in its group, so that ranks do not matter."""

    def multinomial(probabilities, num_samples, **unused):
        marks = 0.3 + 0.4 * (torch.arange(len(probabilities)) % 2)
        return (probabilities.cumsum(-1) < marks[:, None]).sum(-1, keepdim=True)

    torch.multinomial = multinomial


METHODS = {
    "sft": (SFTTrainer, SFTConfig, ["text"], {}, {}),
    "dpo": (DPOTrainer, DPOConfig, ["prompt", "chosen", "rejected"], {}, {}),
    "grpo": (
        GRPOTrainer,
        GRPOConfig,
        ["prompt"],
        {"num_generations": 2, "max_completion_length": 4, "beta": 0.1},
        {"reward_funcs": reward},
    ),
}


def base():
    torch.manual_seed(0)
    return models.llama()


def train(method, folder, fsdp):
    cls, config, columns, options, extras = METHODS[method]
    sample_by_row()
    args = hf.arguments(config, folder, fsdp, bf16=False, **options)
    lora = models.lora_config(["q_proj", "v_proj"], task_type="CAUSAL_LM")
    trainer = cls(
        base(),
        args=args,
        train_dataset=dataset(*columns),
        processing_class=tokenizer(),
        peft_config=lora,
        **extras,
    )
    start = trainables(trainer.model)
    trainer.train()
    trainer.save_model()
    if torch.distributed.is_initialized():
        assert {fsdpfix.fsdp_version(unit) for unit in units(trainer.model)} == {fsdp}
        assert bool(steps_in(trainer.model)) == (fsdp == 2)
    return trainables(trainer.model), start, hf.grad_norms(trainer)


@pytest.mark.parametrize("fsdp", [2, 1])
@pytest.mark.parametrize("method", METHODS)
def test_trains_like_one_process_and_saves_a_plain_adapter(method, fsdp, tmp_path):
    want, start, norms = run_alone(lambda: train(method, tmp_path / "alone", fsdp))
    report = fsdpfix.patch("trl")
    assert set(report.patched) == {"transformers", "accelerate", "peft"}
    for weights, _, got in run_ranks(lambda rank: train(method, tmp_path, fsdp), timeout=30):
        assert distance(weights, want, start) < 1e-3
        assert got == pytest.approx(norms, rel=1e-3)
    loaded = run_alone(lambda: trainables(peft.PeftModel.from_pretrained(base(), tmp_path)))
    assert distance(loaded, want, start) < 1e-3


def test_the_example(tmp_path):
    run_example("trl", tmp_path)
    assert (tmp_path / "out/trl/adapter_model.safetensors").exists()
