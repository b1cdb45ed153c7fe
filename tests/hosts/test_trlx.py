"""PPO on two DDP ranks, with a small trainer that makes trlx's accesses."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("accelerate")

from harness import RankError, run_alone, run_ranks
from scenarios import models
from torch.nn.parallel import DistributedDataParallel

import fsdpfix

from .common import distance

pytestmark = pytest.mark.slow
KINDS = {"lora": (-1, True), "top layers": (1, False), "all layers": (-1, False)}


def base():
    torch.manual_seed(0)
    return models.llama()


def tokens(step):
    return torch.randint(1, models.VOCAB, (4, 6), generator=torch.Generator().manual_seed(step))


def ppo(kind, rows, *, aligned=False):
    """`aligned` gives the oracle a true copy of the base model as its reference."""
    sys.path.insert(0, str(Path(__file__).with_name("small_trlx")))
    os.environ.update(LOCAL_WORLD_SIZE=os.environ.get("WORLD_SIZE", "1"), MASTER_ADDR="127.0.0.1")
    module = importlib.import_module("trlx.trainer.accelerate_ppo_trainer")
    unfrozen, lora = KINDS[kind]
    config = {"base": base, "peft_config": models.lora_config() if lora else None}
    trainer = module.AcceleratePPOTrainer(
        {**config, "num_layers_unfrozen": 1 if aligned else unfrozen}
    )
    model = fsdpfix.unwrap(trainer.model)
    assert isinstance(trainer.model, DistributedDataParallel) == torch.distributed.is_initialized()

    def weights():
        return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}

    start, errors = weights(), []
    for step in range(2):
        want = module.log_probs(base()(tokens(step)[rows]).logits, tokens(step)[rows])
        errors.append((trainer.learn(tokens(step)[rows]) - want).abs().max().item())
    return weights(), start, max(errors)


@pytest.mark.parametrize("kind", KINDS)
def test_ppo_on_two_ranks(kind):
    def run(rank):
        return ppo(kind, slice(rank, None, 2))

    with pytest.raises(
        RankError, match="'DistributedDataParallel' object has no attribute 'peft_type'"
    ):
        run_ranks(run)
    expected = run_alone(lambda: ppo(kind, slice(None), aligned=True))
    assert "trlx" in fsdpfix.patch("trlx").pending
    for weights, _, reference_error in run_ranks(run):
        assert reference_error < 1e-5
        assert distance(weights, *expected[:2]) < 2e-4


def test_one_process_does_not_use_the_misaligned_head():
    assert run_alone(lambda: ppo("all layers", slice(None)))[2] > 0.1
    fsdpfix.patch("trlx")
    assert run_alone(lambda: ppo("all layers", slice(None)))[2] < 1e-5


def test_other_ddp_models_are_unchanged():
    def run(rank):
        before = dict(vars(DistributedDataParallel))
        fsdpfix.patch("trlx")
        ppo("lora", slice(rank, None, 2))
        other = torch.nn.Linear(2, 2)
        other.peft_type = "LORA"
        return vars(DistributedDataParallel) == before, hasattr(
            DistributedDataParallel(other), "peft_type"
        )

    assert run_ranks(run) == [(True, False)] * 2
