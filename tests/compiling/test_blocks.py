"""Compiled blocks equal one process, are compiled once, and say when they are not compiled."""

import shutil
from dataclasses import replace

import peft
import pytest
import torch
import torch.distributed as dist
from harness import BACKEND, RankError, device, needs_bitsandbytes, needs_fsdp2, run_ranks
from harness.compiling import Compiled, Graphs, needs_compile
from harness.layouts import lora_llama, refusal, seeded
from harness.oracle import Scenario, adamw, assert_equals_oracle
from scenarios import CHECKPOINTED, TABLE, in_turn, rows
from scenarios import models as m
from scenarios.autograd import USES, adapted
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

pytestmark = [needs_fsdp2, needs_compile, pytest.mark.device(extra="if slow")]
slow, extra = pytest.mark.slow, pytest.mark.extra
WHOLE = ["lora", "dora", "qlora", "checkpointing", "checkpointing-reentrant"]
WHOLE += ["bf16-base-with-policy", "t5", "generate", "reference-between-checkpointing"]
SECOND_ORDER = ["input-penalty", "two-penalties", "weight-gradient-penalty"]


def ids(length=8):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(1, m.VOCAB, (2, length), generator=generator).to(device())


def loss(model, length=8, **options):
    return model(input_ids=ids(length), labels=ids(length), **options).loss


def pair(build=lora_llama, **options):
    """A compiled, sharded model, and the same one as it is."""
    model, plain = (seeded(build).to(device()) for _ in range(2))
    return fsdpfix.apply_fsdp2(model, **{"compile": True} | options), plain


def assert_same_gradients(model, plain):
    for (name, got), want in zip(model.named_parameters(), plain.parameters(), strict=True):
        grad = tensors.full_tensor(got.grad) if tensors.is_dtensor(got.grad) else got.grad
        torch.testing.assert_close({name: grad}, {name: want.grad}, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", [*rows(WHOLE[:1]), *in_turn(rows(WHOLE[1:], slow), 0, 2)])
def test_every_block_is_compiled(name):
    assert_equals_oracle(TABLE[name], Compiled(whole=True))


@slow
@pytest.mark.parametrize("name", in_turn(rows(), 3 * (BACKEND == "sim"), 24))
def test_scenarios(name):
    assert_equals_oracle(TABLE[name], Compiled())


@slow
@pytest.mark.parametrize(
    "options",
    [{"resident": True}, {"resident": "45kB"}, {"replicate_adapters": False}, {"is_lora": False}],
    ids=str,
)
@extra
def test_with_other_options(options):
    assert_equals_oracle(CHECKPOINTED, Compiled(whole=True, **options))


@slow
@pytest.mark.parametrize(
    "use", in_turn([pytest.param(use) for use in USES if use not in SECOND_ORDER], 2, 8)
)
def test_uses_of_autograd(use):
    assert_equals_oracle(USES[use](Scenario(adapted, m.text)), Compiled())


@slow
@pytest.mark.parametrize("use", in_turn(list(map(pytest.param, SECOND_ORDER)), 0, 3))
def test_a_double_backward_is_refused(use):
    with pytest.raises(RankError, match="create_graph=True reached compiled code"):
        assert_equals_oracle(USES[use](Scenario(adapted, m.text)), Compiled())


@slow
def test_a_write_to_an_adapters_cast_is_kept():
    """The block that writes is not compiled, so its write is noticed."""

    def rank(_):
        graphs, policy = Graphs(), fsdp2.api().MixedPrecisionPolicy(torch.bfloat16)
        model = fsdpfix.apply_fsdp2(seeded(adapted), {"mp_policy": policy}, compile=True)
        layer = model.blocks[1].up.lora_A["default"]
        layer.register_forward_pre_hook(lambda own, _: [own.weight.data.fill_(0.5), None][1])
        model(ids(), ids()).backward()
        assert layer.weight.eq(0.5).all()
        return graphs.lines

    (line,) = run_ranks(rank)[0]
    assert "Block without compiling it: it writes to a weight" in line


@slow
@pytest.mark.parametrize("replicates", [True, pytest.param(False, marks=extra)])
def test_a_write_before_or_after_a_compiled_block_is_kept(replicates):
    def rank(_):
        graphs, policy = Graphs(), fsdp2.api().MixedPrecisionPolicy(torch.bfloat16)
        options = {"compile": "reduce-overhead", "replicate_adapters": replicates}
        model = fsdpfix.apply_fsdp2(seeded(adapted), {"mp_policy": policy}, **options)

        def fill(block, *unused):
            block.up.lora_A["default"].weight.data.fill_(0.5)

        model.blocks[0].register_forward_hook(fill)
        model.blocks[1].register_forward_pre_hook(fill)
        model(ids(), ids()).backward()
        weights = (tensors.local(each.up.lora_A["default"].weight) for each in model.blocks)
        return [bool(each.eq(0.5).all()) for each in weights], graphs.lines

    assert run_ranks(rank, timeout=180)[0] == ([True, True, False], [])


@slow
def test_positions_without_a_mask_mean_what_they_mean_uncompiled():
    def rank(_):
        Graphs()
        packed = torch.arange(4, device=device()).repeat(2, 2)
        torch.testing.assert_close(*(loss(each, position_ids=packed) for each in pair()))

    run_ranks(rank)


@slow
@pytest.mark.skipif(not shutil.which("g++") or BACKEND == "sim", reason="inductor has no code")
def test_inductor():
    assert_equals_oracle(TABLE["plain"], Compiled(inductor=True, whole=True))


@pytest.mark.parametrize("recomputes", [False, pytest.param(True, marks=slow)])
def test_all_blocks_and_lengths_share_two_graphs(recomputes):
    def rank(_):
        graphs, counts = Graphs(), []
        model, plain = pair(CHECKPOINTED.build if recomputes else lora_llama)
        for length in 9, 9, 12, 7, 14, 9, 11:
            for each in model, plain:
                each(input_ids=ids(length)).logits.square().mean().backward()
            counts.append(len(graphs.compiled))
        assert_same_gradients(model, plain)
        nodes = [str(node.target) for graph in graphs.compiled for node in graph.graph.nodes]
        assert sum("checkpoint" in node for node in nodes) == 2 * recomputes
        return counts, graphs.lines

    assert run_ranks(rank)[0] == ([1, 1, 2, 2, 2, 2, 2], [])


@slow
def test_a_checkpoint_around_the_block_recomputes_with_the_same_code():
    class Outside(m.Plain):
        def hidden(self, input_ids, experts=None):
            x = self.embed(input_ids)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    def rank(_):
        graphs = Graphs()
        model, plain = pair(lambda: adapted(Outside))
        for each in model, plain:
            sum(each(ids(length), ids(length)) for length in (6, 9, 11)).backward()
        assert_same_gradients(model, plain)
        assert not graphs.lines

    run_ranks(rank)


class Streams(m.Block):
    """As in Qwen-Image, each block has a second stream, and the loss ignores the last one's."""

    def __init__(self):
        super().__init__()
        self.other = torch.nn.Linear(m.WIDTH, m.WIDTH)

    def forward(self, x, y, mixes):
        return super().forward(x + y if mixes else x).view(x.shape), self.other(y).tanh()


class TwoStreams(m.Plain):
    def hidden(self, input_ids, experts=None):
        x = y = self.embed(input_ids)
        for index, block in enumerate(self.blocks):
            x, y = block(x, y, index < 2)
        return x


@pytest.mark.parametrize("recomputes", [False, pytest.param(True, marks=slow)])
def test_what_only_an_ignored_output_needs_gets_no_gradient(recomputes):
    def build():
        model = m.lora(TwoStreams(Streams), ["up", "other"])
        for index, block in enumerate(model.blocks if recomputes else ()):
            model.blocks[index] = checkpoint_wrapper(block)
        return model

    def rank(_):
        graphs = Graphs()
        model, plain = pair(build)
        for each in model, plain:
            each(ids(), ids()).backward()
        assert_same_gradients(model, plain)
        return sum(p.grad is None for p in plain.parameters() if p.requires_grad), graphs.lines

    assert run_ranks(rank)[0] == (4, [])


def test_a_block_that_cannot_be_compiled_gets_one_line():
    class Branching(m.Block):
        def forward(self, x, expert=None):
            return super().forward(x if x.sum() > 0 else -x)

    def rank(_):
        graphs = Graphs()
        model, plain = pair(lambda: m.lora(m.Plain(Branching), ["up"]))
        for each in model, plain, model, plain:
            each(ids(), ids()).backward()
        assert_same_gradients(model, plain)
        return graphs.lines

    (line,) = run_ranks(rank)[0]
    assert line.startswith("fsdpfix runs Branching without compiling it: ") and "\n" not in line


@slow
def test_what_changes_after_compiling_is_noticed():
    def rank(_):
        Graphs()
        models = pair()

        def assert_alike():
            torch.testing.assert_close(*(loss(each) for each in models))

        assert_alike()
        for each in models:
            each.model.model.layers[1].mlp.register_forward_hook(lambda *all: 3 * all[2])
        assert_alike()
        for each in models:
            each.model.model.layers[2].self_attn.q_proj.scale_layer(4.0)
        assert_alike()
        with models[0].disable_adapter(), models[1].disable_adapter():
            assert_alike()

    run_ranks(rank)


@slow
@pytest.mark.skipif(BACKEND.startswith("nccl"), reason="CUDA's dropout is drawn otherwise")
def test_dropout_is_the_same_in_a_recomputation():
    def build():
        model = m.lora(m.llama(use_cache=False), lora_dropout=0.5)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.train()

    def rank(_):
        graphs = Graphs()
        model, plain = pair(build)
        assert loss(model) != loss(model)
        for each in model, plain:
            seeded(lambda each=each: loss(each)).backward()
        assert_same_gradients(model, plain)
        assert not graphs.lines

    run_ranks(rank)


@extra
@needs_bitsandbytes
def test_dora_on_nf4():
    def build():
        config = m.lora_config(use_dora=True)
        return m.shake(peft.get_peft_model(m.quantized(m.llama()), config))

    assert_equals_oracle(replace(TABLE["qlora"], build=build), Compiled(whole=True))


@slow
def test_a_cache_is_filled_on_request_and_is_never_silently_empty():
    def rank(_):
        graphs = Graphs()
        model, plain = pair()
        cache = model(input_ids=ids()).past_key_values
        with pytest.raises(
            (fsdpfix.FsdpFixError, ValueError), match=r"use_cache=True|`Cache` object"
        ):
            model(input_ids=ids(3), past_key_values=cache)  # transformers 4 checks its class first
        assert not graphs.lines
        logits = []
        for each in model, plain:
            cache = each(input_ids=ids(), use_cache=True).past_key_values
            logits.append(each(input_ids=ids(3), past_key_values=cache).logits)
        torch.testing.assert_close(*logits)
        return graphs.lines

    (line,) = run_ranks(rank)[0]
    assert "pass use_cache=False" in line


@slow
def test_files_pass_between_compiled_and_other_models(tmp_path):
    def rank(_):
        Graphs()
        model, plain = pair()
        optimizers = [adamw(each.parameters()) for each in (model, plain)]
        for each, optimizer in zip((model, plain), optimizers, strict=True):
            loss(each).backward()
            optimizer.step()
        fsdpfix.save_checkpoint(model, optimizers[0], tmp_path / "checkpoint")
        fsdpfix.save_merged(model, tmp_path / "merged")
        resumed = fsdpfix.apply_fsdp2(seeded(lora_llama))
        fsdpfix.load_checkpoint(resumed, adamw(resumed.parameters()), tmp_path / "checkpoint")
        loaded = fsdpfix.from_pretrained(tmp_path / "merged", compile=True)
        torch.testing.assert_close([loss(resumed), loss(loaded)], [loss(plain)] * 2)

    run_ranks(rank)


@slow
def test_a_graph_may_be_retained():
    def rank(_):
        Graphs()
        model, plain = pair()
        for each in model, plain:
            (value := loss(each)).backward(retain_graph=True)
            value.backward()
        assert_same_gradients(model, plain)

    run_ranks(rank)


def test_only_small_adapters_are_replicated_and_only_by_default():
    def is_sharded(**options):
        model = fsdpfix.apply_fsdp2(seeded(lora_llama), compile=True, **options)
        return {tensors.is_dtensor(p) for p in model.parameters() if p.requires_grad}

    def rank(_):
        found = [is_sharded(), is_sharded(replicate_adapters=False), is_sharded(is_lora=False)]
        fsdpfix.fsdp2.apply.MOST_REPLICATED = 100
        return [*found, is_sharded()]

    assert run_ranks(rank)[0] == [{False}, {True}, {True}, {True}]


def test_a_wrong_mode_and_ranks_that_differ_are_refused():
    def rank(_):
        model = seeded(m.llama)
        assert "'reduce-overhead'" in refusal(fsdpfix.apply_fsdp2, model, compile="fast")
        assert "compile=" in refusal(fsdpfix.apply_fsdp2, model, compile=dist.get_rank() == 0)

    run_ranks(rank)
