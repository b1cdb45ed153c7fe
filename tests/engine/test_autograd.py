"""Each use of autograd equals one process or is refused, with each other option."""

import functools
from dataclasses import replace
from itertools import product

import pytest
import torch
from harness import BACKEND, RankError, device, needs_fsdp2, run_ranks, stock
from harness.fsdp1 import Fsdp1
from harness.layouts import batch, lora_llama, refusal, seeded
from harness.oracle import Fsdp2, Scenario, assert_equals_oracle, distance, sgd
from scenarios import in_turn
from scenarios import models as m
from scenarios.autograd import STOCK_LAYERS, USES, adapted, trained
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fsdpfix
from fsdpfix.compat import fsdp2
from fsdpfix.engine import calls

pytestmark = pytest.mark.device(extra="if slow")
ENGINES = {
    "sharded": Fsdp2,
    "replicated": functools.partial(Fsdp2, replicate_adapters=True),
    "fsdp1": Fsdp1,
}
REPLICATE = "replicate_adapters=True"
QUICK = ("hooks-after-sharding", "grad", "input-penalty", "step-without-sync", "writes-in-forward")
OTHERS = [case for case in product(USES, ENGINES) if case[0] not in QUICK]
REFUSED = {
    "sharded": dict.fromkeys(["squares", "norms", "squared-squares"], REPLICATE),
    "replicated": {},
    "fsdp1": {
        **dict.fromkeys(["hooks-before-sharding", "hooks-after-sharding"], "hook changes"),
        "hooks-without-sync": "hook changes",
        **dict.fromkeys(["hooks-and-grad", "grad", "weight-gradient-penalty"], "autograd.grad"),
        "optimizer-in-backward": "post-accumulate",
        **dict.fromkeys(["norms", "squared-squares"], REPLICATE),
    },
}


def checkpointed(cls):
    model = adapted(cls)
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
    return model


def experts(cls):
    """Ranks meet their first adapter in different blocks, and one adapter is never used."""
    return m.lora(cls(m.ExpertBlock), ["experts.0", "experts.3"])


def offload():
    return {"offload_policy": fsdp2.api().CPUOffloadPolicy(pin_memory=device().type != "cpu")}


PLAIN = Scenario(adapted, m.text)
OPTIONS = {
    "plain": PLAIN,
    "every-weight": replace(PLAIN, build=lambda cls: cls()),
    "experts": replace(PLAIN, build=experts, batch=m.own_first_adapter),
    "checkpointed": replace(PLAIN, build=checkpointed),
    "bf16": replace(PLAIN, param_dtype=torch.bfloat16, optimizer=sgd, tolerance=0.1),
    "hybrid": replace(PLAIN, world=4, replicas=2),
    "three-ranks-offloaded": replace(PLAIN, world=3, fsdp_kwargs=offload),
    "resident": PLAIN,
}


def applies(use, engine, option):
    if use.startswith("frozen") and option in ("bf16", "checkpointed"):
        return False  # the oracle's casts are no leaves, and a recomputation is no longer frozen
    if use == "frozen-anywhere" and option == "every-weight":
        return False  # it has no adapters to freeze
    if option != "plain" and (use in REFUSED[engine] or (engine, option) == ("fsdp1", "resident")):
        return False
    return (use, option) not in {
        ("writes-in-forward", "bf16"),  # the oracle writes to its casts
        ("recomputed-output-changed-in-place", "bf16"),  # and they are gone when it recomputes
        ("failed-micro-batch", "bf16"),  # and a failure comes before its casts' nodes
        ("failed-micro-batch", "experts"),  # on some rank, its hook's block is not in the graph
        ("frozen-anywhere", "experts"),
        ("writes-in-forward", "experts"),
        ("squares-alone", "three-ranks-offloaded"),  # a device's group cannot sum DTensors on CPU
        ("loss-from-a-hook", "experts"),
        ("output-in-an-object", "experts"),
        ("hidden-state-fed-back", "experts"),
        ("probe-on-one-rank", "experts"),
        ("probe-on-one-rank", "checkpointed"),  # its hook is gone when torch recomputes
    } and (engine, option) != ("replicated", "every-weight")


def check(scenario, engine, refused=None, **options):
    if engine != "fsdp1" and fsdp2.api() is None:
        pytest.skip("this torch has no FSDP2")
    if not refused:
        return assert_equals_oracle(scenario, ENGINES[engine](**options))
    with pytest.raises(RankError) as caught:
        distance(scenario, ENGINES[engine](**options))
    for report in str(caught.value).split("\nrank "):
        last = report.strip().splitlines()[-1]
        assert "FsdpFixError" in last and refused in last
        assert "apply_fsdp2" in last


@pytest.mark.stack
@pytest.mark.skipif(torch.__version__ < "2.1", reason="needs torch 2.1")
@pytest.mark.parametrize(
    ("use", "engine"),
    [
        *product(QUICK, ENGINES),
        *in_turn([pytest.param(*case, marks=pytest.mark.slow) for case in OTHERS], 0, 2),
    ],
)
def test_use(use, engine):
    check(USES[use](PLAIN), engine, REFUSED[engine].get(use))


PAIRS = [
    pytest.param(use, engine, option)
    for option in list(OPTIONS)[1:]
    for engine in ENGINES
    for use in USES
    if applies(use, engine, option)
]


@pytest.mark.slow
@pytest.mark.parametrize(("use", "engine", "option"), in_turn(PAIRS, int(BACKEND == "sim"), 13))
def test_use_with_option(use, engine, option):
    options = {"resident": True} if option == "resident" else {}
    check(USES[use](OPTIONS[option]), engine, **options)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layer", STOCK_LAYERS)
def test_torchs_own_layers(layer, engine):
    if (layer, BACKEND) == ("lstm", "sim"):
        pytest.skip("the simulated device has no LSTM kernel")
    check(STOCK_LAYERS[layer], engine)


@needs_fsdp2
@pytest.mark.slow
@pytest.mark.parametrize(
    "use", ["hooks-after-sharding", "backward-inputs", "grad", "step-without-sync"]
)
def test_plain_fsdp2_is_silently_wrong(use):
    assert distance(USES[use](PLAIN), Fsdp2(stock.per_block))[0] > 0.3


@needs_fsdp2
@pytest.mark.slow
@pytest.mark.parametrize("use", ["loss-from-a-hook", "two-penalties", "output-changed-in-place"])
def test_plain_fsdp2_reads_freed_weights(use):
    with pytest.raises(RankError, match=r"(?i)storage|died|signal|not allocated"):
        distance(USES[use](PLAIN), Fsdp2(stock.per_block), timeout=5)


@needs_fsdp2
@pytest.mark.parametrize("replicate", [False, True])
def test_clipping_what_is_not_yet_in_grad_is_refused(replicate):
    def rank(r):
        model = fsdpfix.apply_fsdp2(seeded(lora_llama).to(device()), replicate_adapters=replicate)
        optimizer = sgd(trained(model))
        model.set_requires_gradient_sync(False)
        model(**batch(0, r)).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained(model), 0.01)
        torch.ones((), requires_grad=True).exp().backward()  # which must not hide the edit
        assert "fsdpfix.clip_grad_norm_" in refusal(optimizer.step)
        assert not optimizer.state
        optimizer.zero_grad()
        model(**batch(1, r)).loss.backward()
        optimizer.step()
        assert optimizer.state

    run_ranks(rank)


@needs_fsdp2
def test_a_write_in_forward_keeps_the_precision_of_what_it_leaves():
    def zero_first_column(layer, args):
        layer.weight.data[:, 0] = 0

    def rank(r):
        for replicate in False, True:
            model = seeded(adapted).to(device())
            layer = model.blocks[0].up.lora_A["default"]
            before = layer.weight.detach().clone()
            layer.register_forward_pre_hook(zero_first_column)
            policy = fsdp2.api().MixedPrecisionPolicy(torch.bfloat16)
            fsdpfix.apply_fsdp2(model, {"mp_policy": policy}, replicate_adapters=replicate)
            model(**batch(0, r)).backward()
            before[:, 0] = 0
            saved = fsdpfix.adapter_state_dict(model)["base_model.model.blocks.0.up.lora_A.weight"]
            assert saved.equal(before.cpu())

    run_ranks(rank)


@needs_fsdp2
@pytest.mark.parametrize("engine", ENGINES)
def test_an_optimizer_on_autograds_own_node_is_refused(engine):
    from torch.distributed.optim import _apply_optimizer_in_backward

    def rank(r):
        model = ENGINES[engine]().shard(seeded(adapted), PLAIN)
        _apply_optimizer_in_backward(torch.optim.SGD, trained(model), {"lr": 0.1})
        assert "post_accumulate" in refusal(model(**batch(0, r)).backward)

    run_ranks(rank)


@needs_fsdp2
def test_a_penalty_from_inside_gathered_is_refused():
    def rank(_):
        model = fsdpfix.apply_fsdp2(seeded(adapted).to(device()))
        with fsdpfix.gathered(model):
            penalty = sum(param.norm() for param in trained(model))
        assert "gathered()" in refusal(penalty.backward)

    run_ranks(rank)


@needs_fsdp2
def test_the_search_for_entries_visits_few_nodes_and_none_of_another_models(monkeypatch):
    visited = []
    inputs_of = calls.inputs_of
    monkeypatch.setattr(calls, "inputs_of", lambda node: visited.append(node) or inputs_of(node))

    def visits(model):
        visited.clear()
        model(**batch(0)).backward()
        return len(visited)

    def rank(_):
        short, deep, plain = (m.lora(m.Plain(depth=n), ["up"]).to(device()) for n in (2, 8, 8))
        assert visits(fsdpfix.apply_fsdp2(short)) == visits(fsdpfix.apply_fsdp2(deep)) > 0
        assert visits(plain) == 0

    run_ranks(rank)
