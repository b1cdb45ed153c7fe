"""Each adapter of a mixed batch equals the same adapter trained alone in one process."""

import functools
from collections import Counter
from dataclasses import replace

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from harness import (
    count_collectives,
    device,
    needs_bitsandbytes,
    needs_fsdp2,
    needs_simulated,
    run_alone,
    run_ranks,
    simulated,
)
from harness.compiling import Compiled, needs_compile
from harness.memory import track_memory
from harness.oracle import Engine, Fsdp2, Scenario, sgd
from scenarios import checkpointing, offload
from scenarios import models as m
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fsdpfix

from .jobs import BASE, CONFIGS, MIXES, Jobs, activate, add, own, rows, train_step, weights

pytestmark = [needs_fsdp2, pytest.mark.filterwarnings("ignore")]
slow, extra, stack = pytest.mark.slow, pytest.mark.extra, pytest.mark.stack
needs_new_peft = pytest.mark.skipif(
    not hasattr(peft.PeftModel, "set_requires_grad"), reason="needs PEFT 0.18"
)


def wrap_blocks(model):
    model.config.use_cache, blocks = False, model.base_model.model.model.layers
    for at, block in enumerate(blocks):
        blocks[at] = checkpoint_wrapper(block)


def checkpoint_mlps(model, reentrant=False):
    for block in model.base_model.model.model.layers:
        block.mlp.forward = functools.partial(
            checkpoint, block.mlp.forward, use_reentrant=reentrant
        )


def nested_checkpoints(model):
    checkpointing(True)(model)
    checkpoint_mlps(model, reentrant=True)


def fsdp2(**options):
    return functools.partial(Fsdp2, **options)


def compiled(compile=True, **options):
    return functools.partial(Compiled, compile, **{"whole": True, **options})


def sharding(**fields):
    return Scenario(None, None, **fields)


def targeting(*targets):
    """The same ranks and scales, on another architecture."""
    lists = targets, targets[:1], targets[1:]
    return {
        name: {"r": each["r"], "lora_alpha": each["lora_alpha"], "target_modules": list(modules)}
        for (name, each), modules in zip(CONFIGS.items(), lists, strict=True)
    }


def with_b(**options):
    return CONFIGS | {"b": CONFIGS["b"] | options}


def with_images(number, rank, names):
    batch = rows(number, rank, names, width=9)
    batch["input_ids"][:, 5:], batch["labels"][:, 5:] = m.VOCAB - 1, -100
    pixels = torch.randn(len(names), 3, 8, 8, generator=torch.Generator().manual_seed(number))
    return batch | {"pixel_values": pixels.to(device())}


class FusedLoss(hf.LlamaForCausalLM):
    """As under Liger, a call with labels gives no logits."""

    def forward(self, input_ids, labels=None, **options):
        output = super().forward(input_ids, labels=labels, **options)
        return output if labels is None else type(output)(loss=output.loss)


def masked(number, rank, names):
    batch = rows(number, rank, names)
    return batch | {"shift_labels": batch["labels"]}


def with_convolutions():
    for block in (model := m.llama()).model.layers:
        block.mlp = Convolution()
    return model


class Convolution(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(m.WIDTH, m.WIDTH, 1)

    def forward(self, x):
        return self.conv(x.mT).mT


def qlora():
    return m.quantized(m.llama())


BF16 = {"sharding": sharding(param_dtype=torch.bfloat16), "optimizer": sgd, "tolerance": 0.08}
RECOMPUTED = {"change": checkpointing(False)}
HEAD_ALONE = {name: {"r": 2, "target_modules": ["lm_head"]} for name in CONFIGS}
EMBEDDING_ALONE = {name: {"r": 2, "target_modules": ["embed_tokens"]} for name in CONFIGS}
SQUARE = functools.partial(rows, width=3)  # as many tokens as rows
WAYS = {
    "default": (Jobs(), [stack]),
    "checkpointing-accumulated": (Jobs(**RECOMPUTED, accumulate=2), [slow, stack]),
    "replicated-resident": (Jobs(engine=fsdp2(replicate_adapters=True, resident=True)), [slow]),
    "nested-checkpoints": (Jobs(change=nested_checkpoints), [slow, stack]),
    "qlora": (Jobs(qlora, **RECOMPUTED), [slow, needs_bitsandbytes]),
    "compiled": (Jobs(engine=compiled(), **RECOMPUTED), [slow, stack, needs_compile]),
    "head-alone": (Jobs(configs=HEAD_ALONE), [extra]),
    "embedding-alone": (Jobs(configs=EMBEDDING_ALONE), [extra]),
    "square": (Jobs(batch=SQUARE), [extra]),
    "square-compiled": (Jobs(engine=compiled(), batch=SQUARE), [extra, needs_compile]),
    "reentrant": (Jobs(change=checkpointing(True)), [extra]),
    "checkpoint-wrapper": (Jobs(change=wrap_blocks), [extra]),
    "checkpoint-inside-block": (Jobs(change=checkpoint_mlps), [extra]),
    "resident": (Jobs(engine=fsdp2(resident=True), accumulate=2), [extra]),
    "in-blocks": (Jobs(engine=fsdp2(is_lora=False), **RECOMPUTED), [extra]),
    "hybrid": (Jobs(sharding=sharding(world=4, replicas=2), accumulate=2), [extra]),
    "three-ranks": (Jobs(sharding=sharding(world=3)), [extra]),
    "offload": (Jobs(sharding=sharding(fsdp_kwargs=offload)), [extra]),
    "bf16": (Jobs(**BF16), [extra]),
    "fused-loss": (Jobs(lambda: FusedLoss(m.llama_config())), [extra]),
    "convolution": (Jobs(with_convolutions, targeting("conv", "q_proj")), [extra, needs_new_peft]),
    "masked": (
        Jobs(lambda: m.bert("BertForMaskedLM"), targeting("query", "value"), batch=masked),
        [extra],
    ),
    "tied": (Jobs(lambda: m.llama(tied=True)), [extra]),
    "gpt2": (Jobs(m.gpt2, targeting("c_attn", "c_fc", "c_proj")), [extra]),
    "t5": (Jobs(m.t5, targeting("q", "wi", "v")), [extra]),
    "llava": (Jobs(m.llava, targeting("q_proj", "linear_1"), batch=with_images), [extra]),
    "embedding-and-head": (
        Jobs(configs=with_b(target_modules=["embed_tokens", "lm_head"]), **RECOMPUTED),
        [extra],
    ),
    "saved-head": (Jobs(configs=with_b(modules_to_save=["lm_head"])), [extra, needs_new_peft]),
    "lora-bias": (Jobs(configs=with_b(lora_bias=True), **RECOMPUTED), [extra, needs_new_peft]),
}
COMPILED = {
    "sharded": Jobs(engine=compiled(replicate_adapters=False, resident=True), accumulate=2),
    "graphs": Jobs(engine=compiled("reduce-overhead"), accumulate=2),
    "reentrant": Jobs(engine=compiled(whole=False), change=checkpointing(True)),
    "checkpoint-wrapper": Jobs(engine=compiled(), change=wrap_blocks),
    "in-blocks": Jobs(engine=compiled(is_lora=False)),
    "lora-bias": Jobs(configs=with_b(lora_bias=True), engine=compiled(whole=False), **RECOMPUTED),
    "inductor-bf16": Jobs(engine=compiled(inductor=True), **BF16),
}
WAYS |= {f"compiled-{name}": (each, [extra, needs_compile]) for name, each in COMPILED.items()}
WAYS["compiled-qlora"] = Jobs(qlora, engine=compiled()), [extra, needs_compile, needs_bitsandbytes]


@pytest.mark.device(extra="if slow")
@pytest.mark.parametrize("way", [pytest.param(name, marks=row[1]) for name, row in WAYS.items()])
def test_each_adapter_equals_itself_alone(way):
    WAYS[way][0].assert_each_equals_itself_alone()


@extra
def test_plain_peft_refuses_to_train_a_mixed_batch():
    with pytest.raises(ValueError, match="training mode"):
        Jobs().build()(**rows(0, 0, ["a", "b"]))


@slow
@pytest.mark.device(extra=True)
@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=extra)])
def test_each_recomputation_has_the_mix_of_its_own_call(reentrant):
    """Two mixed calls and a plain one, all before one backward pass."""

    def gradients(change):
        model, *_ = Jobs(change=change).start()
        batches = [rows(at, 0, names) for at, names in enumerate([["a", "b"], ["c", "a"], "ab"])]
        del batches[2]["adapter_names"]
        sum(model(**batch).loss for batch in [*batches, batches[0]]).backward()
        return [Engine().whole(param.grad) for param in model.parameters() if param.requires_grad]

    for plain, recomputed in run_ranks(
        lambda _: [gradients(change) for change in (lambda model: None, checkpointing(reentrant))]
    ):
        torch.testing.assert_close(recomputed, plain)


@extra
@pytest.mark.device
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_two_mixed_calls_inside_one_checkpoint(outer, inner):
    def loss(model, scale):
        return scale * sum(model(**rows(0, 0, list(names))).loss for names in ("ab", "ca"))

    def on_rank(_):
        plain, recomputed = Jobs().start()[0], Jobs(change=checkpointing(inner)).start()[0]
        scale = torch.ones((), device=device(), requires_grad=True)
        loss(plain, scale).backward()
        checkpoint(loss, recomputed, scale, use_reentrant=outer).backward()
        for name in CONFIGS:
            got, want = ([*own(model, name).values()] for model in (recomputed, plain))
            torch.testing.assert_close(
                *([Engine().whole(p.grad) for p in ps] for ps in (got, want))
            )

    run_ranks(on_rank)


@extra
@stack
@needs_new_peft
def test_the_names_outrank_whatever_is_active():
    """PEFT 0.18 turns off a saved head that the active adapter lacks, and aLoRA adds a keyword."""
    alora = CONFIGS["c"] | {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}
    jobs = Jobs(configs={"b": with_b(modules_to_save=["lm_head"])["b"], "c": alora})

    def on_rank(_):
        model, ids = jobs.start()[0], rows(0, 0, "bb")["input_ids"]
        model.set_adapter("c")
        want = jobs.build(["b"]).to(device())(ids).logits
        for called in model, model.get_base_model():
            torch.testing.assert_close(called(ids, adapter_names=["b", "b"]).logits, want)

    run_ranks(on_rank)


@slow
@pytest.mark.device(extra=True)
@pytest.mark.parametrize("replicated", [False, pytest.param(True, marks=extra)])
def test_a_nan_stays_with_its_adapter(replicated):
    jobs = Jobs(engine=fsdp2(replicate_adapters=replicated))

    def poison(model):
        for param in own(model, "a").values():
            param.detach().fill_(torch.nan)

    def on_rank(rank):
        healthy, poisoned = jobs.mixed(rank), replace(jobs, change=poison).mixed(rank)
        assert poisoned.pop("a")[1].isnan().all() and healthy.pop("a")[1].isfinite().all()
        torch.testing.assert_close(poisoned, healthy, atol=0, rtol=0)

    run_ranks(on_rank)


@slow
def test_each_row_has_its_own_dropout():
    """With factors that pass the input on, the output shows each row's mask and scale."""
    dropouts = {"none": 0.0, "quarter": 0.25, "all": 1.0}

    def on_rank(_):
        model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False))
        model[0].weight.detach().zero_()
        for name, p in dropouts.items():
            model = add(model, name, r=8, lora_alpha=8, target_modules=["0"], lora_dropout=p)
            for param in own(model, name).values():
                param.detach().copy_(torch.eye(8))
        fsdpfix.apply_fsdp2(model.to(device())).train()
        ones = torch.ones(3, 1000, 8, device=device())
        none, quarter, nothing = model(ones, adapter_names=list(dropouts)).cpu()
        assert (none == 1).all() and not nothing.any()
        torch.testing.assert_close(quarter.unique(), torch.tensor([0, 4 / 3]))
        assert (quarter == 0).float().mean() == pytest.approx(0.25, abs=0.03)
        assert (model.eval()(ones, adapter_names=list(dropouts)) == 1).all()

    run_ranks(on_rank)


class count_operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[str(func)] += 1
        return func(*args, **(kwargs or {}))


EIGHT = Jobs(configs={f"job{at}": CONFIGS["a"] for at in range(8)})


@slow
def test_eight_adapters_cost_the_operators_and_the_all_gathers_of_two():
    def on_rank(_):
        model, *_ = EIGHT.start()
        in_block, block = count_operators(), model.base_model.model.model.layers[1].mlp
        block.register_forward_pre_hook(lambda *_: in_block.__enter__() and None)
        block.register_forward_hook(lambda *_: in_block.__exit__(None, None, None))
        found = []
        for count in 2, 8, 2, 8:  # the first two fill caches
            in_block.calls.clear()
            names = [f"job{at % count}" for at in range(8)]
            with count_collectives() as sent, count_operators() as everywhere:
                model(**rows(0, 0, names)).loss.backward()
            products = {name: n for name, n in everywhere.calls.items() if "mm" in name}
            found.append((dict(in_block.calls), products, sent.calls, sent.bytes["allgather"]))
            model.zero_grad()
        assert found[2] == found[3] and found[3][0]["aten.bmm.default"] == 6
        assert found[3][2]["allgather"] == 2 * 3 + 3  # as for one adapter: see the architecture

    run_ranks(on_rank)


@slow
@needs_compile
def test_neither_a_new_mix_nor_a_new_adapter_compiles_again():
    def on_rank(rank):
        configs = CONFIGS | {"b": CONFIGS["b"] | {"lora_dropout": 0.1}}
        model, engine, _ = Jobs(configs=configs, engine=compiled()).start()

        def graphs_after(names, width=6):
            batch = rows(0, rank, names, width)
            model(batch["input_ids"], adapter_names=names).logits.sum().backward()
            assert not engine.graphs.lines
            return len(engine.graphs.compiled)

        first = graphs_after(["a", "b", "c"])
        assert {graphs_after(mixes[rank]) for mixes in MIXES} == {first}
        add(model, "d", **CONFIGS["c"])
        assert graphs_after(["d", "a", BASE]) == first == 1
        dynamic = graphs_after(list("abcda"), 7)
        assert graphs_after(list("dbcaaaa"), 9) == graphs_after(list("cccccc"), 11) == dynamic

    run_ranks(on_rank, timeout=180)


@slow
@pytest.mark.device(extra=True)
def test_adapters_join_and_leave_between_steps():
    jobs = Jobs(**RECOMPUTED)

    def on_rank(rank):
        want = jobs.mixed(rank)
        first = CONFIGS["a"] | {"task_type": "CAUSAL_LM"}
        model, _, optimizers = replace(jobs, configs={"first": first} | CONFIGS).start(
            ["first", "a", "c"]
        )
        train_step(model, {"first": optimizers.pop("first")}, [rows(9, rank, ["first", BASE])])
        model.delete_adapter("first")
        add(model, "b", **CONFIGS["b"])
        activate(model, "abc")
        optimizers["b"] = jobs.optimizer(fsdpfix.adapter_parameters(model, "b"))
        for step in jobs.steps():
            train_step(model, optimizers, jobs.batches(step, rank))
        for name, (expected, _) in want.items():
            torch.testing.assert_close(weights(model, name), expected)

    run_ranks(on_rank)


@extra
@pytest.mark.device
def test_evaluation_and_generation_equal_peft():
    def outputs(model):
        batch = rows(0, 0, ["b", BASE, "a", "c"])
        prompt = {"input_ids": batch["input_ids"], "adapter_names": batch["adapter_names"]}
        with torch.no_grad():
            found = [model.eval()(**batch).logits, model(input_ids=batch["input_ids"]).logits]
        found += [model.generate(**prompt, max_new_tokens=4, num_beams=beams) for beams in (1, 2)]
        with model.disable_adapter():
            found.append(model(**batch).logits.detach())
        return [each.cpu() for each in found]

    def on_rank(_):
        model, *_ = Jobs().start()
        with fsdpfix.gathered(model):
            inside = outputs(model)
        return inside, outputs(model)

    want = run_alone(lambda: outputs(Jobs().build().to(device())))
    for results in run_ranks(on_rank):
        torch.testing.assert_close(results, (want, want))


@extra
def test_adapters_that_transformers_has_added():
    """Its models ignore an `adapter_names`, and would give every row the active adapters."""

    def on_rank(_):
        reference, *_ = Jobs().start()
        torch.manual_seed(0)
        model = m.llama()
        for name, options in CONFIGS.items():
            model.add_adapter(peft.LoraConfig(**options), name)
            for param, value in zip(
                own(model, name).values(), weights(reference, name).values(), strict=True
            ):
                param.detach().copy_(value)
        fsdpfix.apply_fsdp2(model.to(device())).train()
        batch = rows(0, 0, ["b", BASE, "a"])
        torch.testing.assert_close(model(**batch).logits, reference(**batch).logits)

    run_ranks(on_rank)


@slow
def test_the_losses_hold_no_full_logits():
    vocab, width = 2**13, 512

    def on_rank(rank):
        model, *_ = Jobs(lambda: m.llama(vocab_size=vocab, num_hidden_layers=1)).start(["a", "b"])
        batch, peaks = rows(0, rank, ["a", "b", "a", "b"], width), []

        def from_logits():
            logits = model(batch["input_ids"], adapter_names=batch["adapter_names"]).logits
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

        for loss in from_logits, lambda: sum(fsdpfix.adapter_losses(model, batch).values()):
            with track_memory() as memory:
                loss().backward()
            peaks.append(memory.peak)
        assert peaks[1] < 4 * (4 * width * vocab) / 2 < peaks[0] / 4

    run_ranks(on_rank)


@needs_simulated
@slow
def test_a_new_mix_never_waits_for_the_device():
    def on_rank(rank):
        model, *_ = Jobs(configs=with_b(lora_dropout=0.1)).start()
        waits = []
        for number, mixes in enumerate([MIXES[0], *MIXES]):
            batch = rows(number, rank, mixes[rank])
            simulated.take("sync")
            if number == 1:  # what the model itself does
                model(input_ids=batch["input_ids"]).logits.sum().backward()
            else:
                sum(fsdpfix.adapter_losses(model, batch).values()).backward()
            waits.append(len(simulated.take("sync")))
        assert set(waits[1:]) == {waits[1]}

    run_ranks(on_rank, backend="sim")
