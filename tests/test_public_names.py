"""Every name that the docs have shown keeps its import path."""

import importlib

import pytest

import fsdpfix

pytestmark = pytest.mark.stack
RELEASED = {
    "fsdpfix.compat": "fsdp_handles fsdp_version purge_fsdp",
    "fsdpfix.unwrap": "call_method get_attr has_attr unwrap",
    "fsdpfix.wrap": "apply_fsdp1 apply_fsdp2 fsdp_auto_wrap_policy get_fsdp_wrap_policy",
}
AT_THE_TOP = """FsdpFixError Plan adapter_losses adapter_parameters adapter_state_dict
    add_safe_globals clip_grad_norm_
    from_pretrained gathered iter_merged_weights load_adapter load_checkpoint patch plan_sharding
    save_adapter save_checkpoint save_merged unpatch verify"""
VERL = """apply_fsdp2 collect_lora_params collect_merged_lora_params fsdp2_clip_grad_norm_
    fsdp_merge_unmerge get_fsdp_wrap_policy layered_summon_lora_params merged_lora_context"""


@pytest.mark.parametrize("path", RELEASED)
def test_a_package_and_the_top_give_the_same_objects(path):
    for name in RELEASED[path].split():
        value = getattr(importlib.import_module(path), name)
        assert callable(value)
        assert getattr(fsdpfix, name) is value


def test_the_table_has_every_name_at_the_top():
    names = set(" ".join([*RELEASED.values(), AT_THE_TOP]).split())
    assert set(fsdpfix.__all__) == names <= set(dir(fsdpfix))
    assert all(callable(getattr(fsdpfix, name)) for name in names)


def test_the_entry_points():
    verl = importlib.import_module("fsdpfix.hosts.verl")
    assert all(callable(getattr(verl, name)) for name in VERL.split())
    assert callable(importlib.import_module("fsdpfix.cli").main)
    assert importlib.util.find_spec("fsdpfix.auto")  # importing it would patch this process
