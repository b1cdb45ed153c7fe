"""Tensors among the arguments are moved and cast. Everything else arrives as the same object."""

import collections
import dataclasses

import pytest
import torch
import transformers
from harness import device, needs_fsdp2, needs_simulated, run_ranks
from harness.layouts import seeded
from scenarios import models, offload
from torch import nn
from torch.distributed.fsdp import CPUOffload, MixedPrecision

import fsdpfix
from fsdpfix.compat import fsdp2
from fsdpfix.engine.arguments import Arguments

Pair = collections.namedtuple("Pair", "tensor other")


@dataclasses.dataclass(frozen=True)
class Frozen:
    tensor: torch.Tensor
    other: object


def doubled(*args, **kwargs):
    call = Arguments(args, kwargs)
    call.convert(lambda found: [t.double() if t.is_floating_point() else t for t in found])
    return call


@pytest.mark.stack
def test_only_containers_with_a_replaced_tensor_are_copied():
    x, same = torch.ones(2), [torch.arange(2), {"a": []}]
    packed = nn.utils.rnn.pack_sequence([x])
    output = transformers.modeling_outputs.BaseModelOutput(x, same)
    same.append(same)
    call = doubled(x, same, Pair(x, same), Frozen(x, same), packed, output, table={0: x, 1: same})
    y, kept, pair, frozen, new_packed, new_output = call.args
    table = call.kwargs["table"]
    assert y.dtype == new_packed.data.dtype == torch.float64 and kept is same
    assert all(t is y for t in (pair.tensor, frozen.tensor, new_output.last_hidden_state, table[0]))
    assert all(o is same for o in (pair.other, frozen.other, new_output.hidden_states, table[1]))
    assert new_packed.batch_sizes is packed.batch_sizes and output.last_hidden_state is x


def test_what_a_call_does_to_a_copy_reaches_the_caller():
    x = torch.ones(2)
    items, table = [x, "gone"], {"x": x, "gone": 0, "inner": [x]}
    call = doubled(items, table, items)
    assert call.args[0] is call.args[2]
    call.args[0][1:] = ["new"]
    del call.args[1]["gone"]
    call.args[1]["inner"].append("new")
    call.write_back()
    assert items[0] is table["x"] is table["inner"][0] is x
    assert (items[1:], table["inner"][1:], list(table)) == (["new"], ["new"], ["x", "inner"])


@dataclasses.dataclass
class State:
    total: torch.Tensor
    calls: int = 0


def test_edits_of_a_dataclass_and_of_a_cast_tensor_reach_the_caller():
    state = State(total := torch.ones(2))
    call = doubled(state)
    (given,) = call.args
    given.total.add_(1)
    given.calls, given.note = 1, "new"
    call.write_back()
    assert state.total is total and (total.tolist(), state.calls, state.note) == ([2, 2], 1, "new")


def test_a_dataclass_is_not_moved():
    call = Arguments((state := State(torch.ones(2)), [state.total]), {})
    call.move(torch.device("meta"))
    assert call.args[0] is state and call.args[1][0].is_meta


class Penalised(models.Block):
    def forward(self, x, penalties):
        penalties.append(self.up(x).float().square().mean())
        return super().forward(x)


class Collecting(models.Plain):
    """Its blocks and its methods add to the caller's list."""

    def __init__(self):
        super().__init__(Penalised)

    def forward(self, ids, penalties):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, penalties)
        return self.head(x).float().mean()

    def generate(self, ids, penalties):
        return self.forward(ids, penalties)


def fsdp2_bf16(model, apply=fsdpfix.apply_fsdp2, output_dtype=None, **options):
    policy = fsdp2.api().MixedPrecisionPolicy(torch.bfloat16, output_dtype=output_dtype)
    return apply(model, {"mp_policy": policy}, **options)


def fsdp1_bf16(model):
    policy = MixedPrecision(torch.bfloat16, cast_forward_inputs=True)
    return fsdpfix.apply_fsdp1(model, {"mixed_precision": policy})


BF16 = [
    pytest.param(fsdp2_bf16, marks=needs_fsdp2, id="fsdp2"),
    pytest.param(
        lambda model: fsdp2_bf16(model, resident=True),
        marks=[needs_fsdp2, pytest.mark.slow],
        id="resident",
    ),
    pytest.param(fsdp1_bf16, marks=pytest.mark.slow, id="fsdp1"),
]


def collected(model, method):
    ids, first = torch.ones(1, 2, dtype=torch.long, device=device()), torch.zeros(())
    penalties = [first]  # which is cast, so that the list is copied
    loss = method(ids, penalties)
    assert penalties[0] is first
    return [loss, *penalties[1:]]


@pytest.mark.stack
@pytest.mark.device
@pytest.mark.parametrize("shard", BF16)
def test_a_list_that_blocks_add_to_is_complete(shard):
    def build():
        return seeded(lambda: models.lora(Collecting(), ["up"]).base_model.model)

    def losses_and_norm(model):
        losses = collected(model, model)
        assert len(losses) == 4
        sum(loss.float() for loss in losses).backward()
        norm = fsdpfix.clip_grad_norm_(model.parameters(), torch.inf)
        return [each.item() for each in (*losses, norm)]

    def case(rank):
        model, whole = shard(build()), build().to(device(), torch.bfloat16)
        assert losses_and_norm(model) == pytest.approx(losses_and_norm(whole), rel=0.02)
        assert len(collected(model, model.generate)) == 4
        with fsdpfix.gathered(model):
            assert len(collected(model, model.generate)) == 4

    run_ranks(case)


@needs_fsdp2
@pytest.mark.slow
def test_plain_fsdp2_loses_what_blocks_add_to_a_list():
    def case(rank):
        model = fsdp2_bf16(Collecting(), lambda m, kwargs: fsdp2.api().fully_shard(m, **kwargs))
        return len(collected(model, model))

    assert run_ranks(case) == [1, 1]


PROMPT = {"input_ids": torch.tensor([[5, 9, 11]]), "max_new_tokens": 6, "do_sample": False}


def tokens(model, where):
    prompt = {**PROMPT, "input_ids": PROMPT["input_ids"].to(where)}
    return model.generate(**prompt).cpu().tolist()


@pytest.mark.stack
@pytest.mark.parametrize("shard", BF16)
def test_generate_keeps_its_cache_under_mixed_precision(shard):
    """In transformers 4.53 the cache is a pytree."""

    def build():
        return seeded(lambda: models.llama(initializer_range=0.5)).eval()

    def case(rank):
        whole = build().to(device())
        for param in whole.parameters():
            param.data = param.data.bfloat16()
        model, expected = shard(build()), tokens(whole, device())
        assert tokens(model, device()) == expected and len(set(expected[0][3:])) > 2

    run_ranks(case)


@needs_fsdp2
@pytest.mark.stack
@pytest.mark.slow
def test_output_dtype_leaves_a_cache_alone():
    def case(rank):
        model = fsdp2_bf16(seeded(models.llama), output_dtype=torch.float32)
        ids, cache = PROMPT["input_ids"].to(device()), transformers.DynamicCache()
        for _ in range(2):
            with torch.no_grad():
                output = model(input_ids=ids, past_key_values=cache, use_cache=True)
            assert output.past_key_values is cache and output.logits.dtype == torch.float32
        assert cache.get_seq_length() == 6

    run_ranks(case)


OFFLOADED = {
    "fsdp2": lambda model: fsdpfix.apply_fsdp2(model, offload()),
    "resident": lambda model: fsdpfix.apply_fsdp2(model, offload(), resident=True),
    "fsdp1": lambda model: fsdpfix.apply_fsdp1(model, {"cpu_offload": CPUOffload(True)}),
    "fsdp1 flat": lambda model: fsdpfix.apply_fsdp1(
        model, {"cpu_offload": CPUOffload(True), "use_orig_params": False}
    ),
}


@needs_simulated
@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", OFFLOADED)
def test_generate_under_offload(name, tied):
    def build():
        return seeded(lambda: models.lora(models.llama(tied))).eval()

    def case(rank):
        model, expected = OFFLOADED[name](build()), tokens(build(), "cpu")
        assert tokens(model, device()) == tokens(model, model.device) == expected
        with fsdpfix.gathered(model):
            assert tokens(model, "cpu") == expected

    run_ranks(case, backend="sim")
