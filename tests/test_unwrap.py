"""Reaching through wrappers, with trlx's shape of model."""

import functools
from unittest import mock

import pytest
import torch
from harness import device, needs_fsdp2, run_ranks
from harness.fsdp1 import wrap
from scenarios import models as m
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel as DDP

import fsdpfix
from fsdpfix import FsdpFixError, call_method, get_attr, has_attr, unwrap
from fsdpfix.compat import fsdp2, tensors

# torch 2.0 cannot compile on Python 3.11.
compiled = functools.partial(torch.compile, backend="eager")
needs_compile = pytest.mark.skipif(torch.__version__ < (2, 1), reason="needs torch 2.1")


class Hydra(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.module = nn.Embedding(5, 4)  # the user's own child, not a wrapper's
        self.frozen_head = nn.Linear(4, 3)
        self.peft_type = None

    def forward(self, ids):
        return self.frozen_head(self.module(ids))

    def forward_hydra(self, ids, name=2):
        return name * self.frozen_head(self.module(ids).tanh())

    def twice(self, ids):
        return self(ids) + self(ids + 1)

    def total(self):
        return sum(t.sum() for t in (self.module.weight, *self.frozen_head.parameters()))


class DeepSpeedEngine(nn.Module):
    """Keeps its model as DeepSpeed's does. DeepSpeed itself is not installed."""

    __module__ = "deepspeed.runtime.engine"

    def __init__(self, model):
        super().__init__()
        self._modules["module"] = vars(self)["module"] = model
        self.config, self.calls = "the engine's", 0

    def forward(self, *args, **kwargs):
        self.calls += 1
        return self.module(*args, **kwargs)


def data_parallel(model):
    """With no devices, whatever this machine has: the test process must not start CUDA."""
    with mock.patch("torch.cuda.is_available", lambda: False):
        return nn.DataParallel(model)


@pytest.mark.parametrize(
    "nest",
    [
        lambda model: model,
        data_parallel,
        DeepSpeedEngine,
        lambda model: data_parallel(checkpoint_wrapper(model)),
        pytest.param(lambda m: compiled(DeepSpeedEngine(compiled(m))), marks=needs_compile),
    ],
)
def test_any_nesting(nest):
    inner = Hydra()
    inner.config = "the model's"
    model, ids = nest(inner), torch.tensor([1, 2])
    assert unwrap(model) is inner
    assert get_attr(model, "peft_type", "absent") is None and has_attr(model, "peft_type")
    assert get_attr(model, "config") == "the model's"
    assert get_attr(model, "module") is inner.module
    assert get_attr(model, "frozen_head.out_features") == 3
    assert get_attr(model, "nothing", None) is None and not has_attr(model, "nothing")
    with pytest.raises(AttributeError, match="'Hydra' object has no attribute 'nothing'"):
        get_attr(model, "nothing")
    with pytest.raises(FsdpFixError, match="not a method"):
        call_method(model, "peft_type")
    with pytest.raises(IndexError):
        call_method(model, "forward_hydra", ids + 9)
    assert torch.equal(
        call_method(model, "forward_hydra", ids, name=3), inner.forward_hydra(ids, 3)
    )
    assert torch.equal(call_method(model, "twice", ids), inner.twice(ids))
    assert torch.equal(call_method(model, "total"), inner.total())
    assert unwrap(model) is inner and "forward" not in vars(inner)


def test_the_wrapper_runs_and_its_own_attributes_are_found():
    engine = DeepSpeedEngine(Hydra())
    call_method(engine, "total")
    assert get_attr(engine, "calls") == 1


def test_a_peft_model_stays_one():
    model = m.lora(m.Plain(), ["up"])
    assert unwrap(data_parallel(model)) is model


def _mean_gradient():
    model = Hydra()
    for rank in 0, 1:
        (model.forward_hydra(torch.tensor([rank])).sum() / 2).backward()
    return model.module.weight.grad


@pytest.mark.stack
@pytest.mark.parametrize("between", [lambda m: m, pytest.param(compiled, marks=needs_compile)])
def test_ddp(between):
    def rank(rank):
        inner, ids = Hydra().to(device()), torch.tensor([rank], device=device())
        if between is not compiled:
            stock = DDP(Hydra().to(device()))
            assert not hasattr(stock, "frozen_head")
            with pytest.raises(AttributeError, match="has no attribute 'peft_type'"):
                _ = stock.peft_type
            stock.module.forward_hydra(ids).sum().backward()
            assert not torch.allclose(stock.module.module.weight.grad.cpu(), _mean_gradient())
        model = DDP(between(inner))
        assert has_attr(model, "frozen_head") and get_attr(model, "peft_type") is None
        call_method(model, "forward_hydra", ids).sum().backward()
        torch.testing.assert_close(inner.module.weight.grad.cpu(), _mean_gradient())

    run_ranks(rank)


@pytest.mark.stack
def test_fsdp1():
    def rank(rank):
        model, ids = wrap(Hydra(), use_orig_params=True), torch.tensor([rank], device=device())
        reference = Hydra().to(device())
        with pytest.raises(RuntimeError, match="'weight' must be 2-D"):
            model.forward_hydra(ids)
        call_method(model, "forward_hydra", ids).sum().backward()
        with model.summon_full_params(model, with_grads=True):
            torch.testing.assert_close(unwrap(model).module.weight.grad.cpu(), _mean_gradient())
        with model.summon_full_params(model), torch.no_grad():
            assert torch.equal(call_method(model, "twice", ids), reference.twice(ids))
        with torch.no_grad():
            assert torch.equal(call_method(model, "total"), reference.total())
        ours = fsdpfix.apply_fsdp1(Hydra())
        assert torch.equal(call_method(ours, "twice", ids), reference.twice(ids))

    run_ranks(rank)


@needs_fsdp2
@pytest.mark.parametrize("ours", [False, True])
def test_fsdp2(ours):
    def rank(rank):
        inner, ids = Hydra(), torch.tensor([rank], device=device())
        (fsdpfix.apply_fsdp2 if ours else fsdp2.api().fully_shard)(inner)
        model = compiled(inner)
        assert unwrap(model) is inner and fsdpfix.fsdp_version(model) == 2
        call_method(model, "forward_hydra", ids).sum().backward()
        torch.testing.assert_close(
            tensors.full_tensor(inner.module.weight.grad).cpu(), _mean_gradient()
        )
        torch.testing.assert_close(call_method(model, "total").cpu(), Hydra().total())

    run_ranks(rank)
