"""The two policies under stock FSDP1, and the faults of PEFT's own."""

from importlib import metadata

import pytest
import torch
from harness import RankError, run_ranks
from harness.fsdp1 import ByPolicy, flat_parameters, wrap
from harness.oracle import Scenario, assert_equals_oracle, distance
from packaging.version import Version
from peft.utils.other import fsdp_auto_wrap_policy as pefts_policy
from scenarios import TABLE, rows
from scenarios import models as m
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

from fsdpfix import FsdpFixError, fsdp_auto_wrap_policy, get_fsdp_wrap_policy

ENVIRONMENT = "FSDP_TRANSFORMER_CLS_TO_WRAP"
HARD = ["lora-on-tied-ends", "gpt2-with-biases"]
OTHERS = [
    *("dora", "dora-on-ends", "saved-ends", "saved-ends-kept-tied", "trainable-tokens", "ia3"),
    *("prompt-tuning", "loha", "p-tuning", "prefix-tuning", "adalora", "vera", "vb-lora"),
    *("adaption-prompt", "hand-written-lora", "no-adapter-tied", "t5", "pix2struct", "value-head"),
    *("bf16-tied-base", "bf16-biases", "checkpointing", "reload-base"),
]


def layout(build, make=fsdp_auto_wrap_policy, **kwargs):
    """The names in each flat parameter, and whether it is trainable."""

    def rank(_):
        model = build()
        flats = flat_parameters(wrap(model, make(model), **kwargs))
        return [(list(flat._fqns), flat.requires_grad, flat.numel()) for flat in flats]

    return run_ranks(rank)[0]


class Uniform(ByPolicy):
    """Also checks that FSDP1 has no gradient to allocate for a frozen weight."""

    def apply(self, model, kwargs, options):
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        wrapped = super().apply(model, kwargs, options)
        flats = [flat for flat in flat_parameters(wrapped) if flat.requires_grad]
        assert sum(sum(flat._numels) for flat in flats) == trainable
        return wrapped


@pytest.mark.stack
@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("name", rows(HARD))
def test_weights_that_no_wrapper_could_call(name, use_orig_params):
    assert_equals_oracle(TABLE[name], Uniform(use_orig_params=use_orig_params))


@pytest.mark.slow
@pytest.mark.parametrize("name", rows(OTHERS))
def test_scenario(name):
    # Alternate, as each row with both would take twice as long.
    assert_equals_oracle(TABLE[name], Uniform(use_orig_params=bool(OTHERS.index(name) % 2)))


@pytest.mark.stack
def test_pefts_policy_cannot_flatten_lora_on_an_embedding(monkeypatch):
    monkeypatch.setenv(ENVIRONMENT, "LlamaDecoderLayer")
    with pytest.raises(RankError, match=r"uniform .?requires_grad"):
        distance(TABLE["lora-on-ends"], ByPolicy(pefts_policy))


@pytest.mark.stack
def test_stock_fsdp1_cannot_flatten_mixed_dtypes():
    with pytest.raises(RankError, match="uniform dtype"):
        distance(TABLE["bf16-base"], ByPolicy(lambda model: None, use_orig_params=True))


@pytest.mark.stack
def test_a_model_without_hints():
    build = TABLE["pix2struct"].build

    def frozen_units(make):
        return sum(not trainable for _, trainable, _ in layout(build, make))

    def unhinted(make):
        def policy(model):
            for module in model.modules():
                module._no_split_modules = None
            return make(model)

        return policy

    version = Version(metadata.version("peft"))
    if not Version("0.18") <= version < Version("0.19"):  # which wraps no block, silently
        old, new = version < Version("0.13"), version >= Version("0.22")
        message = "TypeError" if old or new else "Could not find the transformer"
        with pytest.raises(RankError, match=message):
            frozen_units(unhinted(pefts_policy))
    else:
        assert frozen_units(unhinted(pefts_policy)) < 5
    assert frozen_units(unhinted(fsdp_auto_wrap_policy)) == 5


@pytest.mark.skipif(Version(metadata.version("peft")) < Version("0.6"), reason="needs peft 0.6")
def test_plain_lora_gets_the_same_units_as_from_peft():
    assert layout(TABLE["lora"].build) == layout(TABLE["lora"].build, pefts_policy)


def wrapped_classes(model, policy):
    assert policy(module=model, recurse=True, nonwrapped_numel=0)
    chosen = [each for each in model.modules() if policy(each, False, 0)]
    return sorted({type(each).__name__ for each in chosen})


def test_the_environment_names_classes_and_absent_ones_are_skipped(monkeypatch):
    monkeypatch.setenv(ENVIRONMENT, "LlamaMLP,NoSuchLayer")
    model = m.llama()
    assert wrapped_classes(model, fsdp_auto_wrap_policy(model)) == ["LlamaMLP"]
    monkeypatch.setenv(ENVIRONMENT, "LlamaDecoderLayr")
    with pytest.raises(FsdpFixError, match="nearest are LlamaDecoderLayer"):
        fsdp_auto_wrap_policy(model)


def test_verls_config():
    model = m.llama()
    assert get_fsdp_wrap_policy(model, {"disable": True}, True) is None
    assert wrapped_classes(model, get_fsdp_wrap_policy(model)) == ["LlamaDecoderLayer"]
    by_size = get_fsdp_wrap_policy(model, {"min_num_params": 3000})
    assert wrapped_classes(model, by_size) == ["LlamaAttention", "LlamaMLP"]


def test_one_policy_serves_another_model_and_sees_later_changes():
    first = m.llama()
    policy = fsdp_auto_wrap_policy(first)
    assert wrapped_classes(m.Plain(), policy) == ["Block"]
    first.model.norm.requires_grad_(False)
    assert wrapped_classes(first, policy) == ["LlamaDecoderLayer", "LlamaRMSNorm"]


def test_asking_for_a_policy_changes_nothing():
    model = TABLE["gpt2-with-biases"].build()
    before = [name for name, _ in model.named_parameters()]
    fsdp_auto_wrap_policy(model)
    assert [name for name, _ in model.named_parameters()] == before
    assert not any("forward" in vars(module) for module in model.modules())


def test_units_inside_experts_are_warned_of():
    model = TABLE["skipped-experts"].build()
    with pytest.warns(UserWarning, match=r"experts\.0.*apply_fsdp1"):
        wrapped_classes(model, fsdp_auto_wrap_policy(model))


@pytest.mark.parametrize("name", rows(["ensure-weight-tying", "fused-experts"]))
def test_what_stock_fsdp1_cannot_run_is_refused(name):
    model = TABLE[name].build()
    policy = fsdp_auto_wrap_policy(model)
    with pytest.raises(FsdpFixError, match=r"Use fsdpfix\.apply_fsdp1"):
        wrapped_classes(model, policy)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 1), reason="needs torch 2.1")
def test_accelerate_reuses_the_policy_for_activation_checkpointing():
    class Checkpointed(ByPolicy):
        def apply(self, model, kwargs, options):
            policy = self.make(model)
            wrapped = wrap(model, policy)
            apply_activation_checkpointing(wrapped, auto_wrap_policy=policy)
            assert any("_checkpoint_wrapped" in name for name, _ in wrapped.named_modules())
            return wrapped

    row = Scenario(lambda: m.lora(m.Plain(), ["embed", "up"]), m.text)
    assert_equals_oracle(row, Checkpointed())


@pytest.mark.slow
@pytest.mark.stack
def test_stock_fsdp1_is_silently_wrong_when_ranks_differ():
    for row in Scenario(m.Plain, m.text, start="own seed"), TABLE["skipped-experts-no-adapter"]:
        share, _ = distance(row, ByPolicy(lambda model: None, use_orig_params=True))
        assert share > 0.01
