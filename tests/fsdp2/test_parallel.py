"""Models that transformers has sharded, and tensor and expert parallelism, against one process."""

import peft
import pytest
import torch
from harness import layouts, parallel, run_ranks

import fsdpfix

pytestmark = parallel.needs_transformers
TOLERANCE = {"rtol": 2e-4, "atol": 2e-5}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return parallel.saved(parallel.llama, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return parallel.saved(parallel.moe, tmp_path_factory.mktemp("moe"))


def adapted(base, config, seed=1):
    torch.manual_seed(seed)
    return peft.get_peft_model(base, config) if config else base


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "placements") else tensor).detach().cpu()


def trained(model):
    return {name: whole(p).clone() for name, p in model.named_parameters() if p.requires_grad}


def train(model, numbers, steps=2, optimizer=torch.optim.SGD):
    """SGD, since Adam would hide a gradient of the wrong scale. Returns the norms."""
    stepper, norms = optimizer([p for p in model.parameters() if p.requires_grad], lr=0.1), []
    for step in range(steps):
        for number in numbers:
            (model(**layouts.batch(step, number)).loss / len(numbers)).backward()
        norms.append(fsdpfix.clip_grad_norm_(model.parameters(), 0.5).item())
        stepper.step()
        stepper.zero_grad()
    return norms


def assert_trains_alike(model, oracle, layout, **options):
    every, own = parallel.batches(layout)
    layouts.assert_same(trained(model), trained(oracle))
    norms, expected = train(model, [own], **options), train(oracle, every, **options)
    assert norms == pytest.approx(expected, rel=1e-4)
    layouts.assert_same(trained(model), trained(oracle), **TOLERANCE)
    torch.testing.assert_close(layouts.logits(model), layouts.logits(oracle), **TOLERANCE)


def pair(folder, layout, config, **options):
    model = fsdpfix.apply_fsdp2(adapted(parallel.load(folder, layout), config), **options)
    return model, adapted(parallel.load(folder), config)


@pytest.mark.parametrize("layout", parallel.SIZES)
@pytest.mark.parametrize("replicate", [False, True])
def test_it_equals_one_process(llama, moe, layout, replicate):
    def check(rank):
        config = parallel.lora_config(experts="ep" in layout)
        model, oracle = pair(
            moe if "ep" in layout else llama, layout, config, replicate_adapters=replicate
        )
        assert_trains_alike(model, oracle, layout)

    run_ranks(check, 4)
