"""Every released name keeps its import path. Add to this table; never take from it."""

import importlib

import pytest

import fsdpfix

pytestmark = pytest.mark.stack
RELEASED = {
    "fsdpfix.checking": "Gap Report verify",
    "fsdpfix.compat": "fsdp_handles fsdp_version purge_fsdp",
    "fsdpfix.errors": "FsdpFixError",
    "fsdpfix.hosts": "Report patch unpatch",
    "fsdpfix.planning": "Plan Unit plan_sharding",
    "fsdpfix.runtime": "clip_grad_norm_ gathered",
    "fsdpfix.unwrap": "call_method get_attr has_attr unwrap",
    "fsdpfix.weights": """adapter_state_dict from_pretrained iter_merged_weights load_adapter
        load_checkpoint save_adapter save_checkpoint save_merged""",
    "fsdpfix.wrap": "apply_fsdp1 apply_fsdp2 fsdp_auto_wrap_policy get_fsdp_wrap_policy",
}
NOT_AT_THE_TOP = {"Gap", "Report", "Unit"}
VERL = """apply_fsdp2 collect_lora_params collect_merged_lora_params fsdp2_clip_grad_norm_
    fsdp_merge_unmerge get_fsdp_wrap_policy layered_summon_lora_params merged_lora_context"""


@pytest.mark.parametrize("path", RELEASED)
def test_a_package_and_the_top_give_the_same_objects(path):
    for name in RELEASED[path].split():
        value = getattr(importlib.import_module(path), name)
        assert callable(value)
        if name not in NOT_AT_THE_TOP:
            assert getattr(fsdpfix, name) is value


def test_the_table_has_every_name_at_the_top():
    in_packages = set(" ".join(RELEASED.values()).split()) - NOT_AT_THE_TOP
    assert set(fsdpfix.__all__) == in_packages | {"add_safe_globals"}


def test_the_entry_points():
    verl = importlib.import_module("fsdpfix.hosts.verl")
    assert all(callable(getattr(verl, name)) for name in VERL.split())
    assert callable(importlib.import_module("fsdpfix.cli").main)
    assert importlib.util.find_spec("fsdpfix.auto")  # importing it would patch this process
