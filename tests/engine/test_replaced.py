"""Parameters that were taken from a model before it was sharded."""

import pytest
import torch
from harness import device, needs_fsdp2, oracle
from harness.layouts import batch, lora_llama, refusal, seeded
from harness.ranks import run_ranks

import fsdpfix

pytestmark = [pytest.mark.stack, pytest.mark.device(extra=True)]


def flat(model):
    return fsdpfix.apply_fsdp1(model, {"use_orig_params": False, "device_id": device()})


@pytest.mark.parametrize("shard", [pytest.param(fsdpfix.apply_fsdp2, marks=needs_fsdp2), flat])
def test_they_clip_what_replaced_them_and_are_refused_in_an_optimizer(shard):
    def on_rank(rank):
        model = seeded(lora_llama)
        early = [param for param in model.parameters() if param.requires_grad]
        (model := shard(model))(**batch(0, rank)).loss.backward()
        norm = fsdpfix.clip_grad_norm_(model, 1e9)
        torch.testing.assert_close(fsdpfix.clip_grad_norm_(early, 0.01), norm)
        assert norm > 0.1 and fsdpfix.clip_grad_norm_(model, 1e9).item() == pytest.approx(
            0.01, 1e-3
        )
        assert "before the model was sharded" in refusal(oracle.adamw(early).step)
        if shard is flat:
            assert "before the model was sharded" in refusal(fsdpfix.clip_grad_norm_, early[:1], 1)

    run_ranks(on_rank)
