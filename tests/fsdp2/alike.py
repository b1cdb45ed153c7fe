"""Training a model on ranks beside one process that sees every batch."""

import peft
import pytest
import torch
from harness import layouts, parallel

import fsdpfix
from fsdpfix.compat import tensors

TOLERANCE = {"rtol": 2e-4, "atol": 2e-5}


def adapted(base, config, seed=1):
    torch.manual_seed(seed)
    return peft.get_peft_model(base, config) if config else base


def whole(tensor):
    return (tensors.full_tensor(tensor) if tensors.is_dtensor(tensor) else tensor).detach().cpu()


def trained(model):
    return {name: whole(p).clone() for name, p in model.named_parameters() if p.requires_grad}


def train(model, numbers, steps=2):
    """SGD, since Adam would hide a gradient of the wrong scale. Returns the norms."""
    optimizer, norms = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1), []
    for step in range(steps):
        for number in numbers:
            (model(**layouts.batch(step, number)).loss / len(numbers)).backward()
        norms.append(fsdpfix.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms


def assert_alike(model, oracle):
    layouts.assert_same(trained(model), trained(oracle), **TOLERANCE)
    torch.testing.assert_close(layouts.logits(model), layouts.logits(oracle), **TOLERANCE)


def assert_trains_alike(model, oracle, layout):
    every, own = parallel.batches(layout)
    layouts.assert_same(trained(model), trained(oracle), **TOLERANCE)
    assert train(model, [own]) == pytest.approx(train(oracle, every), rel=1e-4)
    assert_alike(model, oracle)


def pair(folder, layout, config, **options):
    """The model that transformers shards, taken over; and the oracle."""
    model = fsdpfix.apply_fsdp2(adapted(parallel.load(folder, layout), config), **options)
    return model, adapted(parallel.load(folder), config)
