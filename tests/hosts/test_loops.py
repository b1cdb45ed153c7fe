"""Hand-written accelerate loops under both generations of FSDP, stock and patched."""

# ruff: noqa: E402

import contextlib
import logging.handlers

import pytest
import torch

accelerate = pytest.importorskip("accelerate", "1.8")

import peft.optimizers
import transformers
from harness import RankError, device, needs_bitsandbytes, needs_fsdp2, run_alone, run_ranks
from harness.layouts import batch, logits, lora_llama, refusal, seeded
from harness.oracle import adamw, sgd
from scenarios import models

import fsdpfix

from . import combinations
from .combinations import Options
from .common import distance, make_accelerator, make_gloo_average, units, version

pytestmark = [pytest.mark.slow, needs_fsdp2]
V1, FLAT = {"fsdp_version": 1}, {"fsdp_version": 1, "use_orig_params": False}
SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}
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


def assert_fixed(job, folder=None, tolerance=1e-3, stock_is_wrong=True):
    expected, stock = run_alone(job), None
    with contextlib.suppress(RankError):
        stock = on_ranks(job, folder and folder / "stock", 10) if stock_is_wrong else None
    assert stock is None or not is_right(stock, expected, tolerance)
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
    assert_fixed(loop(plugin, build, clip=clip))


@pytest.mark.parametrize("adapted", [True, False])
def test_dropout_under_activation_checkpointing(adapted):
    def build():
        model = models.llama(use_cache=False, attention_dropout=0.3 * (not adapted))
        return models.lora(model, lora_dropout=0.3) if adapted else model

    assert_fixed(loop({"activation_checkpointing": True}, build))


@pytest.mark.parametrize("pattern", [r".*lora_[AB]\.default", r".*layers\.1\.self_attn"])
@pytest.mark.parametrize("plugin", GENERATIONS)
def test_adapters_in_ignored_modules(plugin, pattern):
    def build():
        return models.lora(models.llama(use_cache=False))

    options = {"ignored_modules": pattern, "activation_checkpointing": "attn" in pattern}
    # Stock FSDP2 ignores nothing on older torch, nor once checkpointing has changed the names.
    ignores = version("torch") >= (2, 7) and not options["activation_checkpointing"]
    assert_fixed(
        loop(plugin | options, build, clip="trainable"), stock_is_wrong=bool(plugin) or ignores
    )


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
    assert_fixed(loop({"activation_checkpointing": True}, build), stock_is_wrong=whole_blocks)
    assert "Prefix tuning" in run_ranks(prefixed)[0]


@pytest.mark.parametrize("plugin", [V1, FLAT], ids=["originals", "flat"])
def test_adaloras_penalty_under_fsdp1(plugin):
    def build():
        sizes = {"init_r": 3, "target_r": 2, "total_step": 9}
        config = peft.AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], **sizes)
        return models.adapt(models.llama(), config)

    assert_fixed(loop(plugin, build, optimizer_later=True))


def test_shared_adapters_through_save_state(tmp_path):
    def build():
        return models.lora(models.llama(tied=True), trainable_token_indices=[3, 5])

    assert_fixed(loop({}, build, lambda model: adamw(trainable(model))), tmp_path)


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
    assert_fixed(loop(plugin, make=make), tmp_path, 0.02)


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
    assert_fixed(job, tmp_path, stock_is_wrong=version("accelerate") >= (1, 16))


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
