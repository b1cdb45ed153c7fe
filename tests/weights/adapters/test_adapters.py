"""`save_adapter` and `load_adapter`, against plain PEFT."""

import json
import os
import pickle
import shutil
from itertools import product

import peft
import pytest
import torch
from harness import needs_fsdp2
from harness.layouts import (
    LAYOUTS,
    assert_same,
    layouts,
    logits,
    lora_llama,
    peft_state,
    refusal,
    seeded,
    world_of,
)
from harness.ranks import run_alone, run_ranks
from safetensors.torch import load_file, save_file
from scenarios import models

import fsdpfix
from fsdpfix.compat import tensors

from ..merging.test_merging import METHODS, methods, recent_peft

slow = pytest.mark.slow
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.device(extra="if slow")]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def retrained(model):
    """The same base, with other values in the adapter."""
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                shard = tensors.local(param)
                shard.add_(torch.randn_like(shard), alpha=0.1)
    return model


@pytest.mark.parametrize("layout", layouts(["fsdp2-resident", "fsdp1"], ["fsdp2", "fsdp1"]))
def test_round_trip(layout, tmp_path):
    def on_rank(rank):
        trained = retrained(seeded(lora_llama))
        want = logits(LAYOUTS["unwrapped"](trained))
        fsdpfix.save_adapter(LAYOUTS[layout](trained), tmp_path)
        plain = peft.PeftModel.from_pretrained(seeded(models.llama), str(tmp_path))
        torch.testing.assert_close(logits(LAYOUTS["unwrapped"](plain)), want)
        model = LAYOUTS[layout](seeded(lora_llama))
        if "compiled" not in layout:
            assert not torch.allclose(logits(model), want)  # this may leave a gathered copy
        fsdpfix.load_adapter(model, tmp_path)
        assert_same(fsdpfix.adapter_state_dict(model), peft_state(plain))
        if "compiled" not in layout:
            torch.testing.assert_close(logits(model), want)

    run_ranks(on_rank, world_of(layout))
    assert sorted(os.listdir(tmp_path)) == [CONFIG, WEIGHTS]


@recent_peft
@methods
def test_every_method_as_peft_saves_and_loads_it(method, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"

    def on_rank(rank):
        trained = retrained(seeded(METHODS[method]))
        if rank == 0:
            trained.save_pretrained(theirs)
        fsdpfix.save_adapter(fsdpfix.apply_fsdp2(trained), ours)
        assert_same(load_file(ours / WEIGHTS), load_file(theirs / WEIGHTS))
        configs = [peft.PeftConfig.from_pretrained(each).to_dict() for each in (ours, theirs)]
        for config in configs:  # PEFT writes a set in an order that depends on the hash seed
            config["target_parameters"] = sorted(config.get("target_parameters") or ())
            del config["base_model_name_or_path"]
        assert configs[0] == configs[1]
        model = fsdpfix.apply_fsdp2(seeded(METHODS[method]))
        name = "default"
        if method == "p-tuning":
            assert "only the output" in refusal(fsdpfix.load_adapter, model, theirs)
            name = "other"
        for folder in (theirs, ours):
            fsdpfix.load_adapter(model, folder, name)
            got = fsdpfix.adapter_state_dict(model, name)
            assert_same(got, load_file(theirs / WEIGHTS), atol=1e-6)

    run_ranks(on_rank)


@pytest.mark.parametrize("layout", layouts(["fsdp2"], [], ["fsdp2", "fsdp1"]))
def test_named_adapters_and_a_new_one(layout, tmp_path):
    copied = ["norm"] if hasattr(peft, "ShiraConfig") else None  # older PEFT cannot switch them

    def two():
        model = lora_llama()
        model.add_adapter("second", models.lora_config(["k_proj"], modules_to_save=copied))
        model.set_adapter("second")
        return retrained(model)

    def on_rank(rank):
        want = logits(LAYOUTS["unwrapped"](seeded(two)))
        fsdpfix.save_adapter(LAYOUTS[layout](seeded(two)), tmp_path)
        assert sorted(os.listdir(tmp_path)) == [CONFIG, WEIGHTS, "second"]
        model = LAYOUTS[layout](seeded(lora_llama))
        before, trained = logits(model), [p for p in model.parameters() if p.requires_grad]
        fsdpfix.load_adapter(model, tmp_path, "second")
        assert [id(p) for p in model.parameters() if p.requires_grad] == [*map(id, trained)]
        torch.testing.assert_close(logits(model), before)
        model.set_adapter("second")
        torch.testing.assert_close(logits(model), want)

    run_ranks(on_rank)


def edit_weights(change):
    def edit(folder):
        weights = {key: value.clone() for key, value in load_file(folder / WEIGHTS).items()}
        save_file(change(weights), folder / WEIGHTS)

    return edit


def edit_config(**entries):
    def edit(folder):
        (folder / CONFIG).write_text(
            json.dumps(json.loads((folder / CONFIG).read_text()) | entries)
        )

    return edit


def cut(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size - 9)


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder / "ran"),)


def pickled(folder):
    (folder / WEIGHTS).unlink()
    (folder / "adapter_model.bin").write_bytes(pickle.dumps(Trap(folder)))


KEY = "base_model.model.model.layers.2.self_attn.v_proj.lora_B.weight"
DAMAGE = [
    (cut(WEIGHTS), f"{WEIGHTS} is cut off"),
    (cut(CONFIG), f"{CONFIG} is cut off"),
    (pickled, "pickle"),
    (shutil.rmtree, "does not exist"),
    (edit_weights(lambda w: {k: v for k, v in w.items() if k != KEY}), f"lacks {KEY}"),
    (edit_weights(lambda w: w | {"stray.weight": torch.ones(1)}), "has stray.weight"),
    (edit_weights(lambda w: {f"module.{k}": v for k, v in w.items()}), "No key matches"),
    (edit_weights(lambda w: w | {KEY: w[KEY][:8].clone()}), f"{KEY} has the shape (8, 3)"),
    (edit_config(r=4), "r=4"),
    (edit_config(lora_alpha=7), "lora_alpha=7"),
    (edit_config(lora_alpha="6"), "without quotes"),
    (edit_config(peft_type="FUTURE"), "FUTURE"),
    (edit_config(use_future=True), "use_future"),
]


@needs_fsdp2
def test_a_bad_folder_is_refused_by_name_with_the_model_unchanged(tmp_path):
    good = tmp_path / "good"

    def on_rank(rank):
        fsdpfix.save_adapter(retrained(seeded(lora_llama)), good)
        model = fsdpfix.apply_fsdp2(seeded(lora_llama))
        before, messages = fsdpfix.adapter_state_dict(model), []
        for index, (damage, words) in enumerate(DAMAGE):
            bad = tmp_path / str(index)
            if rank == 1:  # one rank alone is enough to stop all
                damage(shutil.copytree(good, bad))
            messages.append(refusal(fsdpfix.load_adapter, model, bad if rank else good))
            assert words in messages[-1] and "rank 1" in messages[-1], messages[-1]
        assert "lacks" in refusal(fsdpfix.load_adapter, model, tmp_path / "4", "new")
        assert list(model.peft_config) == ["default"]
        with fsdpfix.gathered(model):
            assert "outside gathered()" in refusal(fsdpfix.load_adapter, model, good)
        model.merge_adapter()
        assert "unmerge_adapter()" in refusal(fsdpfix.load_adapter, model, good)
        assert_same(fsdpfix.adapter_state_dict(model), before)
        return messages

    first, second = run_ranks(on_rank)
    assert first == second
    assert not list(tmp_path.glob("*/ran"))


@needs_fsdp2
def test_another_base_is_refused_but_a_cast_or_moved_one_is_not(tmp_path):
    def named(name, seed=0, dtype=None):
        model = seeded(models.llama, seed)
        model.name_or_path = name
        return models.lora(model, dtype=dtype)

    def on_rank(rank):
        fsdpfix.save_adapter(fsdpfix.apply_fsdp2(named(str(tmp_path / "a"))), tmp_path)
        fsdpfix.load_adapter(named(str(tmp_path / "moved"), dtype=torch.bfloat16), tmp_path)
        other = fsdpfix.apply_fsdp2(named(str(tmp_path / "b"), seed=1))
        assert "another base model" in refusal(fsdpfix.load_adapter, other, tmp_path)
        fsdpfix.load_adapter(other, tmp_path, check_base=False)
        if rank == 0:
            edit_weights(dict)(tmp_path)  # as PEFT writes it, with only the name to go by
        torch.distributed.barrier()
        assert "/a" in refusal(fsdpfix.load_adapter, other, tmp_path)
        fsdpfix.load_adapter(named(str(tmp_path / "copy" / "a")), tmp_path)

    run_ranks(on_rank)


def test_what_no_adapter_covers_is_reported(tmp_path):
    def check():
        policy = models.Policy(seeded(lora_llama))
        with pytest.warns(UserWarning, match=r"v_head\.0\.bias.*not saved"):
            fsdpfix.save_adapter(policy, tmp_path)
        (tmp_path / CONFIG).write_text((tmp_path / CONFIG).read_text(), encoding="utf-8-sig")
        fsdpfix.load_adapter(retrained(policy), tmp_path)
        assert_same(peft_state(policy.base_model), peft_state(seeded(lora_llama)))

    run_alone(check)


@slow
@recent_peft
def test_an_adapter_put_straight_into_a_model(tmp_path):
    def injected():
        model = seeded(models.llama)
        model.add_adapter(models.lora_config())
        return model

    def on_rank(rank):
        trained = fsdpfix.apply_fsdp2(retrained(injected()))
        fsdpfix.save_adapter(trained, tmp_path)
        model = fsdpfix.apply_fsdp2(injected())
        fsdpfix.load_adapter(model, tmp_path)
        plain = peft.PeftModel.from_pretrained(seeded(models.llama), tmp_path)
        for each in (model, LAYOUTS["unwrapped"](plain)):
            torch.testing.assert_close(logits(each), logits(trained))

    run_ranks(on_rank)


@slow
@recent_peft
def test_an_adapter_from_before_the_experts_were_fused(tmp_path):
    def unfused():
        shapes = {"w1": (48, 32), "w2": (32, 48), "w3": (48, 32)}
        for layer, expert, (name, (rows, columns)) in product(range(3), range(4), shapes.items()):
            stem = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"
            yield f"{stem}.lora_A.weight", torch.randn(3, columns) / 4
            yield f"{stem}.lora_B.weight", torch.randn(rows, 3) / 4

    def on_rank(rank):
        if rank == 0:
            seeded(models.mixtral).save_pretrained(tmp_path / "base")
            models.lora_config(["w1", "w2", "w3"]).save_pretrained(tmp_path)
            save_file(dict(unfused()), tmp_path / WEIGHTS)
        torch.distributed.barrier()
        plain = LAYOUTS["unwrapped"](
            peft.PeftModel.from_pretrained(seeded(models.mixtral), tmp_path)
        )
        model = fsdpfix.from_pretrained(tmp_path / "base", adapter=tmp_path)
        torch.testing.assert_close(logits(model), logits(plain))

    run_ranks(on_rank)
