"""Hand-written accelerate loops under both generations of FSDP, stock and patched."""

# ruff: noqa: E402

import functools
import logging.handlers
import os

import pytest
import torch

accelerate = pytest.importorskip("accelerate", "1.8")

import peft.optimizers
import transformers
from harness import (
    BACKEND,
    RankError,
    device,
    needs_bitsandbytes,
    needs_fsdp2,
    run_alone,
    run_ranks,
)
from harness.layouts import batch, logits, lora_llama, refusal, seeded
from harness.oracle import adamw, sgd
from scenarios import models

import fsdpfix

from . import combinations
from .combinations import Options
from .common import (
    SILENT,
    assert_stock_fault,
    distance,
    make_accelerator,
    make_gloo_average,
    units,
    version,
)

pytestmark = [pytest.mark.slow, needs_fsdp2]
V1, FLAT = {"fsdp_version": 1}, {"fsdp_version": 1, "use_orig_params": False}
SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}
MIXED = "got mixed torch.Tensor and DTensor"
GENERATIONS = [pytest.param({}, id="fsdp2"), pytest.param(V1, id="fsdp1")]


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def loop(plugin, build=lora_llama, make=lambda m: sgd(trainable(m)), clip=None, **more):
    """A job for one process or a rank. It gives the logits before and after, and the norms."""

    def run(rank=None, steps=range(3), load=None, save=None):
        model, norms = seeded(build), []
        if rank is None:
            accelerator, start = None, logits(model.to(device()).eval())
            optimizer, early = make(model), trainable(model)
        else:
            make_gloo_average()
            options, start, early = dict(plugin), None, trainable(model)
            if options.get("use_orig_params") is False:
                options["auto_wrap_policy"] = fsdpfix.fsdp_auto_wrap_policy(model)
            accelerator = make_accelerator(**options)
            if more.get("optimizer_later"):
                optimizer = accelerator.prepare(make(model := accelerator.prepare(model)))
            else:
                model, optimizer = accelerator.prepare(model, make(model))
            assert units(model)
        if load:
            accelerator.load_state(str(load))
        model.train()
        for step in steps:
            for each in range(2) if rank is None else [rank]:
                torch.manual_seed(10 * step + each)
                (model(**batch(step, each)).loss / (2 if rank is None else 1)).backward()
            if clip:
                params = {"early": early, "trainable": trainable(model)}[clip]
                norm = (accelerator or torch.nn.utils).clip_grad_norm_(params, 0.05)
                norms.append(float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm))
            optimizer.step()
            optimizer.zero_grad()
        if save:
            accelerator.save_state(str(save))
        return {"logits": logits(model.eval())}, {"logits": start}, norms

    return run


def is_right(results, expected, tolerance=1e-3):
    return all(
        distance(got, *expected[:2]) < tolerance and norms == pytest.approx(expected[2], tolerance)
        for got, _, norms in results
    )


def on_ranks(job, folder=None, timeout=60):
    """With a `folder`, the last step is taken by new ranks that resume from it."""
    if folder is None:
        return run_ranks(job, timeout=timeout)
    run_ranks(lambda rank: job(rank, steps=[0, 1], save=folder), timeout=timeout)
    return run_ranks(lambda rank: job(rank, steps=[2], load=folder), timeout=timeout)


def assert_fixed(job, fault, folder=None, tolerance=1e-3):
    """`fault` is that of the unpatched run, as for `assert_stock_fault`. None skips that run."""
    expected = run_alone(job)
    if fault:
        assert_stock_fault(
            fault,
            lambda: is_right(on_ranks(job, folder and folder / "stock", 10), expected, tolerance),
        )
    fsdpfix.patch("accelerate")
    assert is_right(on_ranks(job, folder), expected, tolerance)


@pytest.mark.parametrize(
    ("plugin", "build", "clip"),
    [
        ({}, lora_llama, "early"),
        ({}, models.llama, "early"),
        (V1, lora_llama, "trainable"),
        (V1, lora_llama, "early"),
        (FLAT, lora_llama, "early"),
    ],
    ids=["fsdp2", "fsdp2-no-adapter", "fsdp1-subset", "fsdp1", "fsdp1-flat"],
)
def test_clipping_any_list_of_parameters(plugin, build, clip):
    assert_fixed(loop(plugin, build, clip=clip), MIXED if build is models.llama else SILENT)


@pytest.mark.parametrize("adapted", [True, False])
def test_dropout_under_activation_checkpointing(adapted):
    def build():
        model = models.llama(use_cache=False, attention_dropout=0.3 * (not adapted))
        return models.lora(model, lora_dropout=0.3) if adapted else model

    assert_fixed(loop({"activation_checkpointing": True}, build), SILENT)


@pytest.mark.parametrize("pattern", [r".*lora_[AB]\.default", r".*layers\.1\.self_attn"])
@pytest.mark.parametrize("plugin", GENERATIONS)
def test_adapters_in_ignored_modules(plugin, pattern):
    def build():
        return models.lora(models.llama(use_cache=False))

    options = {"ignored_modules": pattern, "activation_checkpointing": "attn" in pattern}
    # Stock FSDP2 ignores nothing on older torch, nor once checkpointing has changed the names.
    ignores = version("torch") >= (2, 7) and not options["activation_checkpointing"]
    fault = SILENT if plugin or ignores else None
    assert_fixed(loop(plugin | options, build, clip="trainable"), fault)


@pytest.mark.parametrize("plugin", GENERATIONS)
def test_a_trained_head_in_ignored_modules_of_a_model_without_adapters(plugin):
    fault = SILENT if plugin or version("torch") >= (2, 7) else None
    assert_fixed(loop(plugin | {"ignored_modules": "lm_head"}, models.llama), fault)


@pytest.mark.parametrize("plugin", [V1, V1 | {"auto_wrap_policy": None}], ids=["blocks", "whole"])
def test_fp32_adapters_on_a_bf16_base_under_fsdp1(plugin):
    def build():
        return models.lora(models.llama(), dtype=torch.bfloat16)

    assert_fixed(loop(plugin, build), "Must flatten tensors with uniform dtype", tolerance=0.1)


@pytest.mark.parametrize("plugin", GENERATIONS)
def test_ignored_weights_that_differ_are_not_overwritten(plugin):
    def run(rank):
        accelerator, model = make_accelerator(**plugin), seeded(lora_llama, rank)
        layer = model.base_model.model.model.layers[0].self_attn.q_proj
        accelerator.state.fsdp_plugin.ignored_modules = [layer]
        return refusal(accelerator.prepare, model, sgd(trainable(model)))

    fsdpfix.patch("accelerate")
    assert all("differ between the ranks" in message for message in run_ranks(run))


def test_a_cache_is_not_filled_twice_under_activation_checkpointing():
    def build():
        return models.lora(models.t5(), ["q", "v"], task_type="SEQ_2_SEQ_LM")

    def prefixed(rank):
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        job = loop({"activation_checkpointing": True}, lambda: models.adapt(models.gpt2(), config))
        return refusal(job, rank)

    whole_blocks = version("accelerate") >= (1, 16)  # 1.10 recomputes the layers inside them
    assert_fixed(
        loop({"activation_checkpointing": True}, build),
        "is shared with a parameter" if whole_blocks else None,
    )
    assert "Prefix tuning" in run_ranks(prefixed)[0]


@pytest.mark.parametrize("plugin", [V1, FLAT], ids=["originals", "flat"])
def test_adaloras_penalty_under_fsdp1(plugin):
    def build():
        sizes = {"init_r": 3, "target_r": 2, "total_step": 9}
        config = peft.AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **sizes)
        return models.adapt(models.llama(), config)

    assert_fixed(
        loop(plugin, build, optimizer_later=True), SILENT if plugin is FLAT else r"eye\(\) missing"
    )


def test_shared_adapters_through_save_state(tmp_path):
    def build():
        return models.lora(models.llama(tied=True), trainable_token_indices=[3, 5])

    fault = "Invariant encountered" if version("accelerate") >= (1, 16) else SILENT
    assert_fixed(loop({}, build, lambda model: adamw(trainable(model))), fault, tmp_path)


def adafactor(model):
    return transformers.Adafactor(trainable(model), 0.01, relative_step=False)


def adam_8bit(model):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(trainable(model), 0.01, eps=1e-3, min_8bit_size=16)


def lora_fa(model):
    return peft.optimizers.create_lorafa_optimizer(model, r=3, lora_alpha=6, lr=0.01)


@pytest.mark.parametrize(
    "make", [adafactor, lora_fa, pytest.param(adam_8bit, marks=needs_bitsandbytes)]
)
@pytest.mark.parametrize(
    "plugin", [pytest.param(SHARDED, id="fsdp2"), pytest.param(V1, id="fsdp1")]
)
def test_an_optimizer_that_needs_whole_adapters_gets_them(plugin, make, tmp_path):
    on_flat_shards = "shapes cannot be multiplied|no attribute 'cpu'|Unexpected value type"
    assert_fixed(loop(plugin, make=make), on_flat_shards if plugin is V1 else MIXED, tmp_path, 0.02)


@pytest.mark.parametrize("plugin", GENERATIONS)
def test_prodigy_gets_whole_adapters(plugin):
    prodigyopt = pytest.importorskip("prodigyopt")

    def build():  # of a rank that the ranks divide, or DTensor refuses to flatten it
        return models.adapt(models.llama(), peft.LoraConfig(r=4, target_modules=["q_proj"]))

    job = loop(plugin, build, lambda model: prodigyopt.Prodigy(trainable(model), d0=1e-4))
    # Under FSDP1 it sums over the ranks itself, on a GPU.
    fault = "CUDA" if plugin else SILENT if version("torch") >= (2, 7) else "aten.dot"
    assert_fixed(functools.partial(job, steps=[0, 1] * 6), fault, tolerance=0.01)


@pytest.mark.xfail(version("peft") < (0, 22), reason="this PEFT lacks it", raises=RankError)
def test_the_riemannian_optimizer_under_fsdp1():
    def make(model):
        return peft.optimizers.create_riemannian_optimizer(model, torch.optim.SGD, lr=0.01)

    assert_fixed(loop(V1, make=make), "IndexError: tuple index")
    fsdpfix.patch("peft")
    with pytest.raises(RankError, match="Build it first"):
        run_ranks(loop(V1, make=make, optimizer_later=True))


def test_fsdp1_refuses_weight_decay_that_was_grouped_by_flat_shards():
    def make(model):
        groups = ([p for p in trainable(model) if (p.ndim > 1) == decays] for decays in (1, 0))
        return torch.optim.AdamW(
            [{"params": next(groups)}, {"params": next(groups), "weight_decay": 0}]
        )

    assert_fixed(loop(V1, make=make), None)
    with pytest.raises(RankError, match="one dimension"):
        run_ranks(loop(V1, make=make, optimizer_later=True))


@pytest.mark.skipif(BACKEND != "gloo", reason="it is about CPU ranks")
@pytest.mark.parametrize(("generation", "cpu"), [(2, True), (2, False), (1, True), (None, True)])
def test_a_rehearsal_on_cpu_shards_or_says_that_it_does_not(generation, cpu):
    def run(rank):
        os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        logging.getLogger("fsdpfix").addHandler(handler := logging.handlers.BufferingHandler(9))
        plugin = generation and accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=generation, cpu_offload=generation == 2
        )
        accelerator, model = accelerate.Accelerator(cpu=cpu, fsdp_plugin=plugin), seeded(lora_llama)
        model, optimizer = accelerator.prepare(model, sgd(trainable(model)))
        accelerator.backward(model(**batch(0, rank)).loss)
        optimizer.step()
        said = [record.getMessage() for record in handler.buffer]
        return bool(units(model)), sum("nothing sharded" in line for line in said)

    assert run_ranks(run) == [(False, 0)] * 2
    fsdpfix.patch("accelerate")
    shards = generation == 2 and version("torch") >= (2, 7)
    assert run_ranks(run)[0] == (shards, not shards)


def test_the_choice_is_logged_and_may_be_overruled():
    def run(rank):
        logging.getLogger("fsdpfix").addHandler(handler := logging.handlers.BufferingHandler(9))
        loop({}, make=adafactor)(rank)
        return [record.getMessage() for record in handler.buffer]

    fsdpfix.patch("accelerate")
    (message,) = run_ranks(run)[0]
    assert "Adafactor" in message and "replicates the adapters" in message
    fsdpfix.patch("accelerate", replicate_adapters=False)
    with pytest.raises(RankError, match="replicate_adapters=True"):
        run_ranks(run)


def test_fsdp1_refuses_adafactor_once_the_adapters_are_flat():
    fsdpfix.patch("accelerate")
    with pytest.raises(RankError, match=r"pass it to prepare\(\) together"):
        run_ranks(loop(V1, make=adafactor, optimizer_later=True))


@needs_bitsandbytes
def test_quantised_state_of_flat_shards_resumes_on_the_same_ranks(tmp_path):
    job = loop(V1 | SHARDED, make=adam_8bit, optimizer_later=True)
    fsdpfix.patch("accelerate")
    for (got, *_), (want, *_) in zip(on_ranks(job, tmp_path), run_ranks(job), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    with pytest.raises(RankError, match="the ranks and the sharding of the save"):
        run_ranks(lambda rank: job(rank % 2, load=tmp_path), 3)


@pytest.mark.extra
@pytest.mark.parametrize("build", [lora_llama, models.llama])
@pytest.mark.parametrize("plugin", [V1, FLAT], ids=["originals", "flat"])
def test_fsdp1_resumes_its_optimizer_from_shards(plugin, build, tmp_path):
    job = loop(plugin | SHARDED, build, lambda m: adamw(trainable(m)), optimizer_later=True)
    assert_fixed(job, SILENT if version("accelerate") >= (1, 16) else None, tmp_path)


@needs_bitsandbytes
@pytest.mark.parametrize("plugin", [{}, SHARDED], ids=["full", "sharded"])
def test_qlora_through_save_state(plugin, tmp_path):
    def build():
        return combinations.build(Options(quantised=True), tmp_path / "base")

    run_alone(lambda: combinations.save_base(Options(), tmp_path / "base"))
    job = loop(plugin, build, lambda model: adamw(trainable(model)))
    fsdpfix.patch("accelerate")
    got, want = on_ranks(job, tmp_path / "state")[0][0], run_ranks(job)[0][0]
    torch.testing.assert_close(got, want, rtol=0, atol=0)
