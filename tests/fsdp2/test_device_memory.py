"""What a device holds while a model is sharded, against plain per-block FSDP2."""

import gc

import pytest
import torch
from harness import device, needs_simulated, run_ranks, simulated, stock
from harness.layouts import seeded
from scenarios import models
from torch.distributed.fsdp import CPUOffload

import fsdpfix
from fsdpfix.compat import fsdp2

pytestmark = needs_simulated
MARGIN = 0.05


def build(tied=False, rank=3, layers=8, **sizes):
    import peft

    config = peft.LoraConfig(r=rank, target_modules=models.LLAMA_LINEARS)
    return peft.get_peft_model(models.llama(tied, num_hidden_layers=layers, **sizes), config)


MODELS = {
    "small adapters": build,
    "large adapters": lambda: build(rank=16),
    "large tied embedding": lambda: build(tied=True, vocab_size=1024),
}


def offload(on):
    return {"offload_policy": fsdp2.api().CPUOffloadPolicy()} if on else {}


def size(model):
    return sum(param.nbytes for param in model.parameters())


def shares(make, shard, holds=False):
    """The peak while sharding and what is left, as shares of the model."""
    gc.disable()
    before = simulated.used()
    model = seeded(make)
    whole, held = size(model), list(model.parameters()) if holds else []
    simulated.peak()
    sharded = shard(model)
    result = (simulated.peak() - before) / whole, (simulated.used() - before) / whole
    del held, sharded
    return result


@pytest.mark.parametrize(
    ("name", "offloads"),
    [
        ("large adapters", True),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in MODELS),
    ],
)
def test_peak_while_sharding_whoever_holds_the_old_parameters(name, offloads):
    def case(rank):
        kwargs = offload(offloads)
        plain, _ = shares(MODELS[name], lambda model: stock.per_block(model, kwargs))
        held, _ = shares(MODELS[name], lambda model: stock.per_block(model, kwargs), holds=True)
        ours, _ = shares(MODELS[name], lambda model: fsdpfix.apply_fsdp2(model, kwargs), holds=True)
        assert held >= 1, "plain FSDP2 no longer moves the old parameters"
        assert ours <= min(plain, 0.5 * (not offloads) + MARGIN)

    run_ranks(case, backend="sim")


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_starts_on_the_device_is_freed_as_it_is_sharded(name):
    def case(rank):
        def make():
            return MODELS[name]().to(device())

        plain, _ = shares(make, stock.per_block)
        peak, left = shares(make, fsdpfix.apply_fsdp2)
        assert peak <= plain + MARGIN and left <= 0.5 + MARGIN

    run_ranks(case, backend="sim")


@pytest.mark.slow
@pytest.mark.parametrize("offloads", [False, True])
def test_peak_in_from_pretrained(tmp_path, offloads):
    base = models.llama(num_hidden_layers=8)
    base.save_pretrained(tmp_path)

    def case(rank):
        gc.disable()
        fsdpfix.from_pretrained(
            tmp_path, adapter=models.lora_config(), fsdp_kwargs=offload(offloads)
        )
        assert simulated.peak() / size(base) <= 0.25 * (not offloads) + MARGIN

    run_ranks(case, 4, backend="sim")


@pytest.mark.slow
@pytest.mark.parametrize("originals", [True, False])
@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_fsdp1_peak_whoever_holds_the_old_parameters(name, offloads, originals):
    def case(rank):
        kwargs = {"use_orig_params": originals, "cpu_offload": CPUOffload(offloads)}
        plain, _ = shares(MODELS[name], lambda model: stock.per_block(model, offload(offloads)))
        peak, left = shares(MODELS[name], lambda model: fsdpfix.apply_fsdp1(model, kwargs), True)
        # FSDP1 allocates each flat parameter whole for a moment, and one holds all the adapters.
        model = MODELS[name]()
        adapters = sum(p.nbytes for p in model.parameters() if p.requires_grad) / size(model)
        assert peak <= max(plain, left + adapters) + MARGIN
        assert left <= 0.5 * (not offloads) + MARGIN

    run_ranks(case, backend="sim")


@pytest.mark.parametrize("apply", [fsdpfix.apply_fsdp2, fsdpfix.apply_fsdp1])
def test_a_model_on_the_device_is_not_moved_to_the_cpu_for_gloo(apply):
    def case(rank):
        simulated.start()  # gloo does not know this device
        model = models.Plain().to("meta" if rank else simulated.device())
        with pytest.raises(fsdpfix.FsdpFixError, match=r"model is on sim.*backend, gloo"):
            apply(model)
        assert {param.device.type for param in model.parameters()} == {"meta" if rank else "sim"}
        assert not any(isinstance(p, torch.distributed.tensor.DTensor) for p in model.parameters())

    simulated.build()
    run_ranks(case, backend="gloo")
