"""The estimate of hidden all-gathers, on models small enough to work out by hand."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fsdpfix.planning import plan_sharding
from fsdpfix.planning.sizes import budget_text, least_budget, parse_budget, within_budget
from fsdpfix.tools.plan import overlap
from fsdpfix.tools.plan.costs import Costs, Job

MATRIX = 32 * 32  # 2 KiB in bf16, and 2,048 FLOPs a token


def linear():
    return nn.Linear(32, 32, bias=False)


class Block(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in {"dense": linear(), **parts}.items():
            setattr(self, name, part)

    def forward(self, x):
        return x


def listed():
    return Block(members=nn.ModuleList(linear() for _ in range(8)))


def fused():
    return Block(stacked=nn.Parameter(torch.empty(8, 32, 32)))


def flat():
    return Block(experts=nn.Linear(32, 8 * 32, bias=False))


def job(blocks, trained=False, config=None, **changes):
    """Frozen bf16 blocks on 4 ranks, under an embedding that stays in the root."""
    model = nn.Module()
    model.layers, model.table = nn.ModuleList(blocks), nn.Parameter(torch.empty(64, 32))
    model.config = SimpleNamespace(**config or {"num_experts": 8, "num_experts_per_tok": 2})
    model.to(torch.bfloat16).requires_grad_(trained)
    plan = plan_sharding(model, {"transformer_layer_cls_to_wrap": ["Block"]})
    return Costs(model, plan, Job(4, 4)).under(**changes), overlap.block_flops(model, plan)


def rates(tokens, *node):
    return overlap.Rates(tokens, 1e6, 1e3, *node)  # a ratio of 1,000


def test_a_bf16_block_hides_from_the_ratio_of_the_rates():
    given = job([Block(), Block()])
    found = overlap.estimate(*given, rates(500))
    assert (found.hidden, found.hidden_from_tokens) == (False, 750)  # a rank has a quarter already
    times = found.gather_seconds, found.compute_seconds, found.wait_seconds
    assert times == pytest.approx((2 * 1.536, 2 * 1.024, 2 * 0.512))
    assert found.other_gather_seconds == pytest.approx(3.072)
    assert [overlap.estimate(*given, rates(n)).hidden for n in (749, 750)] == [False, True]


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({"param_dtype": torch.float32}, 1500),
        ({"shards": 2}, 500),
        ({"shards": 1}, 0),
        ({"budget": 2 * MATRIX}, 750),  # the second block is as late as ever
        ({"budget": 4 * MATRIX}, 0),
    ],
)
def test_the_job_sets_the_bytes(changes, tokens):
    found = overlap.estimate(*job([Block(), Block()], **changes), rates(1))
    assert found.hidden_from_tokens == tokens


@pytest.mark.parametrize("block", [listed, fused, flat])
@pytest.mark.parametrize(
    ("config", "active"),
    [
        ({"num_local_experts": 8, "num_experts_per_tok": 2}, 3),
        ({"ffn_config": SimpleNamespace(moe_num_experts=8, moe_top_k=4)}, 5),
        ({"num_experts": [8], "moe_topk": [2]}, 3),
        ({"num_experts": 8, "top_k": 50}, 2),  # that is for sampling
        ({"num_experts": None}, 9),
    ],
)
def test_only_the_chosen_experts_compute(block, config, active):
    found = overlap.estimate(*job([block()], config=config), rates(1))
    assert found.hidden_from_tokens == 750 * 9 / active


def test_as_many_blocks_as_experts():
    assert [*job([Block() for _ in range(8)])[1].values()] == [2 * MATRIX] * 8


def test_embeddings_and_vectors_are_sent_but_do_not_compute():
    block = Block(table=nn.Embedding(32, 32), scale=nn.Parameter(torch.empty(MATRIX)))
    assert overlap.estimate(*job([block]), rates(1)).hidden_from_tokens == 3 * 750


def test_the_budget_ends_at_the_last_late_block():
    costs, flops = job([Block(), fused(), Block()])
    found = overlap.with_resident(costs, flops, rates(1000))
    assert found["budget"] == "20KiB" and found["hidden_from_tokens"] == 750
    assert not overlap.estimate(costs.under(budget=20 * 1024 - 1), flops, rates(1000)).hidden


def test_a_budget_is_not_rounded_up_to_let_the_wrong_block_in():
    late = Block(table=nn.Embedding(2, 1))  # 2,052 bytes, which round up to 2,058
    early = Block(dense=nn.Linear(1, 1028, bias=False))  # 2,056 bytes
    costs, flops = job([early, late], shards=2)
    assert overlap.with_resident(costs, flops, rates(500))["budget"] == "2052"


def test_no_budget_hides_trained_weights():
    assert overlap.with_resident(*job([Block()], trained=True), rates(1)) is None


def test_the_least_budget_against_every_budget():
    for sizes in itertools.product((0, 1, 2, 5), repeat=3):
        for wanted in itertools.product(*([False, True][: 1 + bool(size)] for size in sizes)):
            takes = (within_budget(sizes, budget) for budget in itertools.count())
            enough = (all(itertools.compress(taken, wanted)) for taken in takes)
            assert least_budget(sizes, wanted) == next(at for at, ok in enumerate(enough) if ok)


@pytest.mark.parametrize(
    ("size", "text"), [(1, "0.01KiB"), (2**20, "1MiB"), (2**30 + 1, "1.01GiB"), (2**41, "2048GiB")]
)
def test_a_budget_is_rounded_up(size, text):
    assert budget_text(size) == text and parse_budget(text) >= size


@pytest.mark.parametrize(
    ("tokens", "node", "expected"),
    [
        (75, (4, 1e4), ((2, 4), True, 75)),
        (74, (4, 1e4), ((4, 2), True, 50)),
        (49, (4, 1e4), ((2, 4), False, 75)),  # it only shortens the wait
        (49, (4, 1e2), None),
        (49, (1, 1e4), None),
        (49, (), None),
    ],
)
def test_the_hybrid_mesh(tokens, node, expected):
    found = overlap.with_hybrid(*job([Block()], world_size=8, shards=8), rates(tokens, *node))
    assert (found and (found["mesh"], found["hidden"], found["hidden_from_tokens"])) == expected


@pytest.mark.parametrize(("node_size", "tokens"), [(2, 750), (4, 75), (6, 75)])
def test_ranks_in_one_node_use_its_bandwidth(node_size, tokens):
    assert overlap.estimate(*job([Block()]), rates(1, node_size, 1e4)).hidden_from_tokens == tokens
