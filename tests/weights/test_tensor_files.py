"""Dividing a model into safetensors files, of which only the shapes are known at first."""

import huggingface_hub
import pytest
import torch
from harness.layouts import assert_same, refusal
from safetensors.torch import load_file

from fsdpfix.weights.formats.tensor_files import SINGLE, Files, split

pytestmark = pytest.mark.stack


def weights():
    sizes = {"a": 6, "b": 2, "large": 30, "c": 6, "d": 4, "e": 0}
    found = {name: torch.randn(size) for name, size in sizes.items()}
    return found | {"half": torch.randn(3).bfloat16(), "flags": torch.ones(3, dtype=torch.bool)}


def on_meta(tensors):
    return {name: tensor.to("meta") for name, tensor in tensors.items()}


@pytest.mark.parametrize("limit", [1, 32, 40, 200, 201])
def test_meta_tensors_are_divided_as_transformers_divides_real_ones(limit, tmp_path):
    real = weights()
    files = Files(tmp_path, on_meta(real), float(limit))
    for name, tensor in real.items():
        files.put(name, tensor)
    want = huggingface_hub.split_torch_state_dict_into_shards(real, max_shard_size=limit)
    assert {file.name for file in tmp_path.iterdir()} == set(want.filename_to_tensors)
    for file, names in want.filename_to_tensors.items():
        assert_same(load_file(tmp_path / file), {name: real[name] for name in names})


def test_each_name_of_a_tied_weight_takes_room():
    tied = dict.fromkeys(["embedding", "head"], torch.empty(8, device="meta"))
    assert list(split(tied, 40).values()) == [["embedding"], ["head"]]


def test_only_several_files_need_a_recent_huggingface_hub(monkeypatch):
    def before_0_24(state_dict, *, get_tensor_size, filename_pattern, max_shard_size):
        raise AssertionError

    monkeypatch.setattr(huggingface_hub, "split_state_dict_into_shards_factory", before_0_24)
    assert split({}, 1) == {SINGLE: []}
    assert split(weights(), float("inf")) == {SINGLE: list(weights())}
    assert "huggingface_hub 0.24" in refusal(split, weights(), 40)
