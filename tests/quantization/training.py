"""Training and comparing, for models that come from a folder."""

import torch
from harness.layouts import batch

from fsdpfix.compat import modules, tensors

RATE = 0.02  # a larger one amplifies rounding


def trained(model):
    found = {modules.plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
    whole = (
        tensors.full_tensor(p) if tensors.is_dtensor(p) else p.detach().clone()
        for p in found.values()
    )
    return {name: value.cpu() for name, value in zip(found, whole, strict=True)}


def train(model, ranks, steps=2, between=None, replicas=1):
    """The update of each trained weight, from the batches of `ranks`.

    Gradients are summed within each of the `replicas` first, as on a hybrid mesh. On a device an
    int8 layer rounds its inputs, which turns the last bit of a sum into percents of the update.
    """
    start = trained(model)
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer, size = torch.optim.SGD(params, RATE), len(ranks) // replicas
    for step in range(steps):
        for first in range(0, len(ranks), size):
            earlier = [(p, p.grad) for p in params if p.grad is not None]
            for param, _ in earlier:
                param.grad = None
            for rank in ranks[first : first + size]:
                (model(**batch(step, rank), use_cache=False).loss / len(ranks)).backward()
            for param, grad in earlier:
                param.grad += grad
        optimizer.step()
        optimizer.zero_grad()
        between and between(model)
    return {name: value - start[name] for name, value in trained(model).items()}


def assert_close(got, want, share=1e-3):
    assert got.keys() == want.keys()
    flat = [torch.cat([each[name].flatten().float() for name in want]) for each in (got, want)]
    assert flat[1].norm() > 0
    off = ((flat[0] - flat[1]).norm() / flat[1].norm()).item()
    assert off <= share, f"off by {off:.2g} of the update"
