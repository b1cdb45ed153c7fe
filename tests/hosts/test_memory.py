"""What a device holds while the patched accelerate shards a model."""

import gc

import pytest
from harness import needs_simulated, run_ranks, simulated
from harness.layouts import seeded
from harness.oracle import adamw
from scenarios import models

import fsdpfix

from .common import make_accelerator

pytestmark = [needs_simulated, pytest.mark.slow]


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("efficient", [False, True])
def test_peak_in_prepare(efficient, offload):
    def run(rank):
        gc.disable()
        accelerator = make_accelerator(cpu_ram_efficient_loading=efficient, cpu_offload=offload)
        model = seeded(lambda: models.lora(models.llama(num_hidden_layers=8), models.LLAMA_LINEARS))
        size = sum(param.nbytes for param in model.parameters())
        accelerator.prepare(model, adamw(model.parameters()))  # which holds the old parameters
        return simulated.peak() / size

    fsdpfix.patch("accelerate")
    assert max(run_ranks(run, backend="sim")) <= 0.5 * (not offload) + 0.05
