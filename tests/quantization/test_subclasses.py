"""Tensor subclasses that fsdpfix has never heard of, and those that are trained."""

import pytest
import torch
import torch.nn.functional as F
from harness import device, needs_fsdp2, run_alone, run_ranks
from harness.layouts import logits, refusal, seeded
from scenarios import models
from torch import nn

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

from .schemes import bits, llama
from .training import assert_close, train

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.device(extra="if slow"),
    needs_fsdp2,
]


class Sum(torch.Tensor):
    """`coarse * step + rest`. It implements little more than a linear layer needs."""

    def __new__(cls, coarse, step, rest):
        return cls._make_wrapper_subclass(cls, coarse.shape, dtype=step.dtype, device=step.device)

    def __init__(self, coarse, step, rest):
        self.coarse, self.step, self.rest = coarse, step, rest

    @classmethod
    def of(cls, weight, depth):
        step = weight.abs().max() / 7
        coarse = (weight / step).round().to(torch.int8).T.contiguous().T  # by columns
        rest = weight - coarse * step
        return cls(coarse, step, cls.of(rest, depth - 1) if depth else rest[:1].half())

    def __tensor_flatten__(self):
        return ["coarse", "step", "rest"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, strides):
        return Sum(**inner)

    def decode(self):
        rest = self.rest.decode() if isinstance(self.rest, Sum) else self.rest
        return self.coarse * self.step + rest

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            assert args[1].coarse.T.is_contiguous()
            return F.linear(args[0], args[1].decode(), *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is not torch.ops.aten.detach.default:
            raise NotImplementedError(func)
        return Sum(args[0].coarse.detach(), args[0].step.detach(), args[0].rest.detach())


def build(seed=0, where=None):
    model = seeded(lambda: models.lora(models.llama()), seed).to(where or device())
    for name, layer in model.named_modules():
        if name.endswith("base_layer"):
            layer.weight = nn.Parameter(Sum.of(layer.weight.data, 1), False)
    return model


@pytest.mark.stack
def test_a_nested_subclass_is_sharded():
    def on_rank(rank):
        model = build(rank, "cpu")  # every rank starts from the first one's weights
        fsdpfix.apply_fsdp2(model)
        assert all(map(tensors.is_dtensor, model.parameters()))
        with fsdpfix.gathered(model):
            loaded = bits(model)
        fsdpfix.adapter_state_dict(model)
        assert "Sum cannot be dequantised" in refusal(dict, fsdpfix.iter_merged_weights(model))
        return loaded, train(model, [rank])

    loaded, got = run_ranks(on_rank, 3)[2]
    assert loaded == run_alone(lambda: bits(build(where="cpu")))  # a GPU rounds `Sum.of` otherwise
    assert_close(got, run_alone(lambda: train(build(), range(3))))


@pytest.mark.slow
@pytest.mark.stack
def test_integers_under_larger_shards_and_on_meta():
    def on_rank(rank):
        model = build()
        fsdpfix.apply_fsdp2(model, {"reshard_after_forward": 2})
        empty = fsdpfix.apply_fsdp2(build(where="meta")).to_empty(device=device())
        empty.load_state_dict(build().state_dict())
        for ours, theirs in zip(empty.buffers(), model.buffers(), strict=True):
            ours.copy_(theirs)
        assert logits(empty).equal(logits(model))
        return train(model, [rank])

    assert_close(run_ranks(on_rank, 4)[3], run_alone(lambda: train(build(), range(4))))


@pytest.mark.slow
def test_fsdp1_keeps_it_whole_and_gives_the_cost():
    def on_rank(rank):
        with pytest.warns(UserWarning, match=r"6 quantised .* holds them whole: \d.* KiB"):
            model = fsdpfix.apply_fsdp1(build(), {"device_id": device()})
        assert logits(model).equal(logits(build()))

    run_ranks(on_rank)


@pytest.mark.slow
def test_a_state_dict_of_other_values_loads_and_one_of_another_kind_is_refused():
    def on_rank(rank):
        model, other = fsdpfix.apply_fsdp2(build(), resident=True), build(1)
        logits(model)
        model.load_state_dict(state := other.state_dict())
        assert logits(model).equal(logits(other))
        name = next(key for key, value in state.items() if isinstance(value, Sum))
        state[name] = Sum.of(state[name].decode(), 0)
        assert name in refusal(model.load_state_dict, state)

    run_ranks(on_rank)


@pytest.mark.slow
@pytest.mark.extra
def test_a_trained_subclass_with_fsdp2s_extensions_trains_as_under_plain_fsdp2(tmp_path):
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)

    def run(shard, rank):
        model = seeded(llama).to(device())
        float8.convert_to_float8_training(model.model.layers, config=config)
        shard(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ids = torch.arange(16, device=device()).view(1, 16) + rank
        losses = []
        for _ in range(3):
            losses.append(model(input_ids=ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, torch.stack(losses).detach().cpu()

    def plain(model):
        for module in *model.model.layers, model:
            fsdp2.api().fully_shard(module)

    def on_rank(rank):
        model, losses = run(fsdpfix.apply_fsdp2, rank)
        torch.testing.assert_close(losses, run(plain, rank)[1])
        with fsdpfix.gathered(model), torch.no_grad():
            model(input_ids=torch.arange(16, device=device()).view(1, 16))

    run_ranks(on_rank, timeout=120)
