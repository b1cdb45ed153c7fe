"""`purge_fsdp`, `gathered` and `clip_grad_norm_` on FSDP1 models, whoever wrapped them."""

from dataclasses import replace

import pytest
import torch
from harness import count_collectives, device, run_ranks
from harness.fsdp1 import ByPolicy, flat_parameters, wrap
from harness.oracle import assert_equals_oracle, distance
from scenarios import TABLE
from scenarios import models as m
from torch import nn
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

import fsdpfix
from fsdpfix import FsdpFixError, fsdp_handles, fsdp_version, gathered, purge_fsdp

pytestmark = pytest.mark.device(extra=True)
IDS = torch.arange(3, 9).view(2, 3)


def plain():
    torch.manual_seed(0)
    return m.Plain()


def by_hand(model, **kwargs):
    return wrap(model, fsdpfix.fsdp_auto_wrap_policy(model), **kwargs)


@torch.no_grad()
def evaluate(model):
    return model(IDS.to(device()), IDS.to(device())).item()


def halve(model, assign=False):
    for param in model.parameters():
        if assign:
            param.data = 0.5 * param.data
        else:
            param.data.mul_(0.5)
    return model


@pytest.mark.stack
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_stale_weights_after_a_no_grad_forward(use_orig_params):
    def rank(rank):
        expected = evaluate(halve(plain().to(device())))
        for strategy in ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP:
            model = by_hand(plain(), use_orig_params=use_orig_params, sharding_strategy=strategy)
            evaluate(model)
            assert evaluate(halve(model)) != pytest.approx(expected)
            purge_fsdp(nn.Sequential(model))
            assert evaluate(model) == pytest.approx(expected)

    run_ranks(rank)


@pytest.mark.stack
def test_purging_is_safe_at_any_time():
    def rank(rank):
        expected = evaluate(halve(plain().to(device())))
        for kwargs in (
            {"use_orig_params": True},
            {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
            {"use_orig_params": True, "sharding_strategy": ShardingStrategy.NO_SHARD},
        ):
            model = by_hand(plain(), **kwargs)
            purge_fsdp(model)
            value = model(IDS.to(device()), IDS.to(device()))
            purge_fsdp(model)
            value.backward()
            evaluate(model)
            halve(model, assign="sharding_strategy" not in kwargs)
            purge_fsdp(model)
            purge_fsdp(model)
            assert evaluate(model) == pytest.approx(expected), kwargs
        model = by_hand(plain(), mixed_precision=MixedPrecision(torch.bfloat16))
        evaluate(model)
        purge_fsdp(model)
        sizes = [f._full_param_padded.untyped_storage().size() for f in flat_parameters(model)]
        assert sizes == [0] * 4
        with gathered(model), pytest.raises(FsdpFixError, match="Call it afterwards"):
            purge_fsdp(model)

    run_ranks(rank)


@pytest.mark.stack
def test_handles_are_a_list_on_every_torch():
    def rank(rank):
        model = by_hand(plain())
        if torch.__version__ >= (2, 1):
            with pytest.raises(AttributeError, match="_handles"):
                _ = model._handles  # audiocraft's fault
        assert [type(handle).__name__ for handle in fsdp_handles(model)] == ["FlatParamHandle"]
        assert fsdp_handles(wrap(nn.Sequential(model))) == []
        assert fsdp_handles(model.module) == []
        assert (fsdp_version(model), fsdp_version(model.module)) == (1, 0)

    run_ranks(rank)


def test_an_unsharded_model_is_left_alone():
    model = plain().to(device())
    before = evaluate(model)
    purge_fsdp(model)
    assert (evaluate(model), fsdp_version(model), fsdp_handles(model)) == (before, 0, [])
    with pytest.raises(FsdpFixError, match=r"Pass a torch\.nn\.Module"):
        purge_fsdp(model.state_dict())


@pytest.mark.stack
@pytest.mark.parametrize("shard", [by_hand, fsdpfix.apply_fsdp1])
def test_gathered(shard):
    def rank(rank):
        other, model, ids = plain().to(device()), shard(plain()), IDS.to(device())
        evaluate(model)
        halve(model), halve(other)  # under stock FSDP1 the root's copy is now stale
        with gathered(model), gathered(model), count_collectives() as counted:
            assert torch.equal(model.generate(ids, 3 * rank), other.generate(ids, 3 * rank))
            assert torch.equal(model.embed(ids), other.embed(ids))
            assert evaluate(model) == pytest.approx(evaluate(other))
            with pytest.raises(FsdpFixError, match="Backward ran through"):
                model(ids, ids).backward()
        assert counted.total == 0
        with pytest.raises(KeyError), gathered(model):
            halve(model, assign=True)
            raise KeyError
        assert evaluate(model) == pytest.approx(evaluate(halve(other)))
        model(ids, ids).backward()

    run_ranks(rank)


def test_gathered_needs_the_outermost_wrapper():
    def rank(rank):
        model = by_hand(plain())
        with pytest.raises(FsdpFixError, match="outermost wrapper"), gathered(model.module):
            pass

    run_ranks(rank)


@pytest.mark.stack
def test_clipping():
    class Torchs(ByPolicy):
        def clip(self, model, max_norm):
            return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)

    row = replace(TABLE["clipping"], build=TABLE["plain"].build)
    assert distance(row, Torchs())[0] > 0.1
    assert_equals_oracle(row, ByPolicy(use_orig_params=True))


def test_clipping_refuses_shards_whose_group_is_unknown():
    def rank(rank):
        model = by_hand(plain())
        with pytest.raises(FsdpFixError, match="Pass the wrapped model itself"):
            fsdpfix.clip_grad_norm_(model.parameters(), 1.0)

    run_ranks(rank)
