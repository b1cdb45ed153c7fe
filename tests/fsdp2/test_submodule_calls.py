"""A head that is called on chunks, from outside the model."""

import contextlib

import pytest
import torch
from harness import RankError, needs_fsdp2, run_ranks
from harness.layouts import giving_up_after
from harness.oracle import Fsdp2, Scenario, assert_equals_oracle
from scenarios import in_turn
from scenarios import models as m
from torch.utils.checkpoint import checkpoint

import fsdpfix
from fsdpfix.compat import tensors

from .test_residency import counted, ids, step

pytestmark = needs_fsdp2
MODELS = {
    "frozen": lambda: m.lora(m.llama()),
    "tied": lambda: m.lora(m.llama(True)),
    "adapted": lambda: m.lora(m.llama(), ["q_proj", "lm_head"]),
    "saved": lambda: m.lora(m.llama(), modules_to_save=["lm_head"]),
    "full": m.llama,
}


def parts(model):
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    return inner.model, inner.lm_head


def chunked_step(model, chunks):
    body, head = parts(model)
    hidden = body(input_ids=ids()).last_hidden_state
    sum(head(part).square().mean() for part in hidden.chunk(chunks, 1)).backward()
    model.zero_grad()


@pytest.mark.device
@pytest.mark.parametrize("resident", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", MODELS)
def test_more_chunks_send_nothing_more(kind, resident):
    def rank(_):
        model = fsdpfix.apply_fsdp2(MODELS[kind](), resident=resident)
        chunked_step(model, 1)
        one, four = (counted(chunked_step, model, chunks) for chunks in (1, 4))
        assert (four.calls, four.bytes) == (one.calls, one.bytes)
        if kind == "frozen":
            assert one.bytes["allgather"] == counted(step, model).bytes["allgather"]

    run_ranks(rank)


def loop(between=None, call=lambda head, part: head(part), each=False, chunks=lambda rank: 3):
    def train(run):
        body, head = parts(run.inner)

        def loss(number, rank):
            hidden = body(input_ids=run.batch(number, rank)["input_ids"]).last_hidden_state
            leaf, total = hidden.detach().requires_grad_() if each else hidden, 0
            for part in leaf.chunk(chunks(rank), 1):
                term = call(head, part).sin().mean()
                total += term
                if each:
                    (term / len(run.ranks)).backward()
                if between:
                    between(run)
            return (hidden * leaf.grad).sum() * len(run.ranks) if each else total

        optimizer = run.optimizer()
        for number in range(3):
            run.step(optimizer, number, loss)

    return train


def evaluate(run):
    with torch.no_grad():
        run.forward(9, 0)


LOOPS = {
    "ranks differ in chunks": loop(chunks=lambda rank: 2 + rank),
    "checkpointed": loop(call=lambda head, part: checkpoint(head, part, use_reentrant=False)),
    "reentrant": loop(call=lambda head, part: checkpoint(head, part, use_reentrant=True)),
    "a backward for each": loop(each=True),
    "a whole pass between": loop(evaluate),
}
CASES = [pytest.param(kind, name) for kind in MODELS for name in LOOPS]


@pytest.mark.slow
@pytest.mark.device
@pytest.mark.parametrize("options", [{}, {"resident": True}], ids=["sharded", "resident"])
@pytest.mark.parametrize(("kind", "name"), in_turn(CASES, 0, 4))
def test_training_equals_one_process(kind, name, options):
    assert_equals_oracle(Scenario(MODELS[kind], m.text, LOOPS[name]), Fsdp2(**options))


def with_task_heads():
    model = m.lora(m.llama())
    heads = (torch.nn.Linear(m.WIDTH, size) for size in (2, 2, 5))
    model.get_base_model().tasks = torch.nn.ModuleList(heads)
    return model


def train_own_task(run):
    body, tasks = parts(run.inner)[0], run.inner.get_base_model().tasks

    def loss(number, rank):
        hidden = body(input_ids=run.batch(number, rank)["input_ids"]).last_hidden_state
        return sum(tasks[(number + rank * turn) % 3](hidden).sin().mean() for turn in (1, 2))

    optimizer = run.optimizer()
    for number in range(3):
        run.step(optimizer, number, loss)


@pytest.mark.device
def test_ranks_may_call_different_heads():
    assert_equals_oracle(Scenario(with_task_heads, m.text, train_own_task), Fsdp2())


def test_one_rank_may_read_the_head_from_a_hook_or_its_shard_with_numpy():
    def rank(rank):
        body, head = parts(fsdpfix.apply_fsdp2(MODELS["frozen"]()))
        seen = []
        if rank == 0:
            body.norm.register_forward_hook(lambda _, args, out: seen.append(out @ head.weight.T))
        logits = head(hidden := body(input_ids=ids()).last_hidden_state)
        if rank == 0:
            torch.testing.assert_close(logits, seen[0])
            tensors.local(head.weight.data).cpu().numpy()
        assert counted(head, hidden).total == 0

    run_ranks(rank)


@pytest.mark.slow
@pytest.mark.device
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("everywhere", [True, False])
def test_an_edit_between_chunks_takes_effect_or_is_refused(everywhere, resident):
    def rank(rank):
        giving_up_after(30 if everywhere else 0.5).start()
        body, head = parts(fsdpfix.apply_fsdp2(MODELS["frozen"](), resident=resident))
        hidden = body(input_ids=ids()).last_hidden_state
        before = head(hidden)
        if everywhere or rank == 0:
            tensors.local(head.weight.data).mul_(2)
        torch.testing.assert_close(head(hidden), (1 + everywhere) * before)

    refused = pytest.raises(RankError, match="Linear after editing its weights")
    with contextlib.nullcontext() if everywhere else refused:
        run_ranks(rank)
