"""A resume restores all that training changed, or says what it cannot."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from harness import device, needs_fsdp2, oracle
from harness.layouts import (
    LAYOUTS,
    assert_same,
    batch,
    layouts,
    logits,
    lora_llama,
    refusal,
    seeded,
)
from harness.ranks import run_alone, run_ranks
from scenarios import models
from torch import nn

import fsdpfix
from fsdpfix import load_checkpoint, save_checkpoint
from fsdpfix.compat import dcp, tensors

from .test_checkpoints import start, train

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.device(extra=True),
    pytest.mark.slow,
]
BOTH = pytest.mark.parametrize(
    "layout", layouts(stack=["fsdp1", "fsdp2"], names=["fsdp1", "fsdp2"])
)


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def assert_equal(got, want):
    got, want = ([tensors.local(each).cpu() for each in side] for side in (got, want))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("layout", layouts(names=["fsdp1", "fsdp1-stock-original", "fsdp2"]))
def test_resuming_twice(layout, tmp_path):
    def on_rank(rank):
        want, run = train(*start(layout), range(6)), start(layout)
        for steps in [0], [1, 2, 3]:
            train(*run, steps)
            save_checkpoint(*run, tmp_path)
            load_checkpoint(*(run := start(layout)), tmp_path)
        assert_same(train(*run, [4, 5]), want)

    run_ranks(on_rank)


class Average:
    def __init__(self, params):
        self.shadow, self.decay = [param.detach() * 0.5 for param in params], 0.5


@BOTH
def test_shards_in_extra(layout, tmp_path):
    def save(rank):
        train(*(run := start(layout)), [0])
        save_checkpoint(
            *run, tmp_path, extra={"ema": (ema := Average(trainable(run[0]))), "step": 1}
        )
        assert "add_safe_globals([Average])" in refusal(load_checkpoint, *start(layout), tmp_path)
        fsdpfix.add_safe_globals([Average])
        back = load_checkpoint(*start(layout), tmp_path)
        assert_equal(back["ema"].shadow, ema.shadow)
        assert [type(each) for each in back["ema"].shadow] == [type(each) for each in ema.shadow]

    def on_three(rank):
        getattr(torch.serialization, "add_safe_globals", fsdpfix.add_safe_globals)([Average])
        model, optimizer = start(layout)
        if layout == "fsdp1":
            assert "as plain tensors" in refusal(load_checkpoint, model, optimizer, tmp_path)
            assert not optimizer.state
            with pytest.warns(UserWarning, match="None is returned"):
                assert load_checkpoint(model, None, tmp_path) is None
        else:
            back = load_checkpoint(model, optimizer, tmp_path)["ema"]
            assert_equal(back.shadow, Average(trainable(model)).shadow)

    run_ranks(save)
    run_ranks(on_three, 3)


@needs_fsdp2
def test_extra_is_the_first_ranks_unless_its_tensors_differ(tmp_path):
    def on_rank(rank):
        model, optimizer = start("fsdp2")

        def through(extra):
            save_checkpoint(model, optimizer, tmp_path, extra=extra)
            return load_checkpoint(model, optimizer, tmp_path)

        assert through({"rank": rank, "same": torch.ones(2)})["rank"] == 0
        assert through(None if rank else {"loss": torch.tensor(7)})["loss"] == 7
        assert through({"loss": torch.tensor(rank)})["loss"] == rank
        shard = trainable(model)[1].detach()
        unlike = [shard[:, :1] * 2, shard.sum()]  # laid out like no parameter
        assert_equal(map(tensors.full_tensor, through(unlike)), map(tensors.full_tensor, unlike))
        assert "a DTensor" in refusal(through, None if rank else shard)

    run_ranks(on_rank)


def norms(model):
    return [param for name, param in model.named_parameters() if "post_attention" in name]


@BOTH
@pytest.mark.parametrize("how", ["trained", "edited"])
def test_weights_that_changed_and_are_frozen(layout, how, tmp_path):
    def build():
        for param in norms(model := lora_llama()):
            param.requires_grad_(how == "trained")
        return model

    def on_rank(rank):
        model, optimizer = start(layout, build)
        train(model, optimizer, [0])
        for param in norms(model):
            param.requires_grad_(False).detach().mul_(1 + 1e-3 * (how == "edited"))
        want = dict(fsdpfix.iter_merged_weights(model))
        for _ in range(2):  # a run that only loaded them must save them too
            save_checkpoint(model, None, tmp_path)
            load_checkpoint(model := start(layout)[0], None, tmp_path)
            assert_same(dict(fsdpfix.iter_merged_weights(model)), want)
            logits(model)

    run_ranks(on_rank)
    stored, _ = dcp.contents(tmp_path / "fsdpfix-checkpoint-2")
    assert len([key for key in stored if key.startswith("model/") and "lora_" not in key]) == 3


def test_such_a_weight_is_missed_by_name_where_fsdpfix_did_not_see_it_run(tmp_path):
    def check():
        model, fresh = start("unwrapped")[0], start("unwrapped")[0]
        norms(model)[1].detach().mul_(1 + 1e-6)
        save_checkpoint(model, None, tmp_path)
        assert "layers.1.post_attention_layernorm" in refusal(
            load_checkpoint, fresh, None, tmp_path
        )
        load_checkpoint(fresh, None, tmp_path, check_base=False)
        save_checkpoint(fresh, None, tmp_path)
        load_checkpoint(fresh.bfloat16().float(), None, tmp_path)  # a rounded copy is the same base

    run_alone(check)


@BOTH
def test_an_adapter_that_is_merged_at_the_save_is_not_applied_twice(layout, tmp_path):
    def tied():
        return models.lora(models.llama(tied=True), ["q_proj", "lm_head"])

    def on_rank(rank):
        want = logits(model := start(layout, tied)[0])
        model.merge_adapter()
        save_checkpoint(model, None, tmp_path)
        load_checkpoint(model := start(layout, tied)[0], None, tmp_path)
        torch.testing.assert_close(logits(model), want)

    run_ranks(on_rank)


class Remembers(nn.Module):
    """All that it keeps depends on this rank's data."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(2)), nn.BatchNorm1d(4))
        self.register_buffer("queue", torch.zeros(2**20 + 4))
        self.register_buffer("counts", torch.zeros(2**20 + 1, dtype=torch.int8))
        self.register_buffer("mask", torch.ones(2**20 + 1, dtype=torch.bool))
        self.register_buffer("seen", torch.zeros(0, 4))
        self.register_buffer("first", None)
        self.calls = 0

    def forward(self, x):
        self.queue[-4:] += x[0]
        self.counts += 1
        self.seen, self.calls = torch.cat([self.seen, x]), self.calls + len(x)
        self.first = x[0] if self.first is None else self.first
        return self.layers(x)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@BOTH
def test_each_ranks_buffers_and_extra_state(layout, tmp_path):
    def kept(model):
        inner = fsdpfix.unwrap(model)
        return {name.rpartition(".")[2]: each for name, each in inner.named_buffers()}, inner.calls

    def save(rank):
        model, optimizer = start(layout, Remembers)
        torch.manual_seed(rank)
        model(torch.randn(3 + rank, 4).to(device())).sum().backward()
        save_checkpoint(model, optimizer, tmp_path)
        load_checkpoint(*(fresh := start(layout, Remembers)), tmp_path)
        assert_same(kept(fresh[0])[0], kept(model)[0])
        assert kept(fresh[0])[1] == 3 + rank

    def on_three(rank):
        with pytest.warns(UserWarning, match="differed among the 2 ranks"):
            load_checkpoint(*(fresh := start(layout, Remembers)), tmp_path)
        return kept(fresh[0])[1]

    run_ranks(save)
    assert run_ranks(on_three, 3) == [3, 3, 3]
    size = sum(file.stat().st_size for file in tmp_path.rglob("*.distcp"))
    assert 9 * 2**20 < size < 9.5 * 2**20  # both ranks' queues, the counts once, and no mask


@BOTH
def test_going_back_to_an_earlier_save(layout, tmp_path):
    def on_rank(rank):
        model, optimizer = start(layout, Remembers)
        save_checkpoint(model, optimizer, tmp_path)
        model(torch.randn(3, 4).to(device()))
        load_checkpoint(model, optimizer, tmp_path)
        inner = fsdpfix.unwrap(model)
        assert (inner.first, len(inner.seen), inner.calls) == (None, 0, 0)
        assert not inner.queue.any() and not inner.counts.any()

    run_ranks(on_rank)


@BOTH
def test_a_changed_buffer_that_is_not_persistent_is_named(layout, tmp_path):
    def build():
        (model := lora_llama()).register_buffer("total", torch.zeros(2), persistent=False)
        return model

    def on_rank(rank):
        logits(model := start(layout, build)[0])
        fsdpfix.unwrap(model).total.add_(1)
        with pytest.warns(UserWarning, match="total: changed, but not saved"):
            save_checkpoint(model, None, tmp_path)

    run_ranks(on_rank)


@BOTH
@pytest.mark.parametrize("build", [models.llama, lora_llama])
def test_a_frozen_average_that_never_ran(layout, build, tmp_path):
    def pair():
        return [start(layout)[0], LAYOUTS[layout](seeded(build).requires_grad_(False))]

    def on_rank(rank):
        for param in norms((before := pair())[1]):
            param.detach().mul_(1 + 1e-5)
        save_checkpoint(before, None, tmp_path)
        load_checkpoint(after := pair(), None, tmp_path)
        assert_equal(after[1].parameters(), before[1].parameters())

    run_ranks(on_rank)


def test_an_extra_state_that_fails_to_load_changes_nothing(tmp_path):
    def check():
        pairs = [start("unwrapped", lambda: nn.Sequential(Remembers(), Remembers())) for _ in "ab"]
        (model, optimizer), (fresh, new) = pairs
        sum(each(torch.randn(3, 4).to(device())).sum() for each in model).backward()
        optimizer.step()
        save_checkpoint(model, optimizer, tmp_path)
        fresh[1].set_extra_state = lambda state: 1 / 0
        assert "ZeroDivisionError" in refusal(load_checkpoint, fresh, new, tmp_path)
        assert not new.state and [each.calls for each in fresh] == [0, 0]

    run_alone(check)


def test_pythons_random_numbers_go_on(tmp_path):
    def check():
        save_checkpoint(*(run := start("unwrapped")), tmp_path)
        want = random.random()
        load_checkpoint(*run, tmp_path)
        assert random.random() == want

    run_alone(check)


@needs_fsdp2
@pytest.mark.parametrize("given", [list, dict])
def test_several_models_and_optimizers(given, tmp_path):
    def build():
        actor = seeded(lora_llama)
        actor.add_adapter("other", copy.deepcopy(actor.peft_config["default"]))
        actor.base_model.set_adapter(["default", "other"])
        found = {
            "actor": LAYOUTS["fsdp2"](models.shake(actor)),
            "eval": start("fsdp1", models.llama)[0],
        }
        named = list(found["actor"].named_parameters())
        optimizers = {
            "default": oracle.adamw([p for name, p in named if ".default." in name]),
            "other": oracle.sgd([p for name, p in named if ".other." in name]),
            "critic": oracle.adamw(list(found["eval"].parameters())),
        }
        return found, optimizers

    def step(found, optimizers, number):
        for model in found.values():
            model(**batch(number, dist.get_rank())).loss.backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        return [logits(model) for model in found.values()]

    def passed(*tables):
        return [each if given is dict else list(each.values()) for each in tables]

    def on_rank(rank):
        step(*(first := build()), 0)
        save_checkpoint(*passed(*first), tmp_path)
        found, optimizers = second = build()
        assert "lacks" in refusal(load_checkpoint, found["actor"], None, tmp_path)
        assert "one optimizer" in refusal(
            load_checkpoint, *passed(found), optimizers["other"], tmp_path
        )
        load_checkpoint(*passed(*second), tmp_path)
        assert_equal(step(*second, 1), step(*first, 1))

    run_ranks(on_rank)
