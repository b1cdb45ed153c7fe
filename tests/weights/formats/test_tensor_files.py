"""Dividing a model into safetensors files, of which only the shapes are known at first."""

import huggingface_hub
import pytest
import torch
from harness.layouts import assert_same
from packaging.version import Version
from safetensors.torch import load_file

from fsdpfix.weights.formats.tensor_files import SINGLE, Files, split

pytestmark = pytest.mark.stack


def weights():
    sizes = {"a": 6, "b": 2, "large": 30, "c": 6, "d": 4, "e": 0}
    found = {name: torch.randn(size) for name, size in sizes.items()}
    return found | {"half": torch.randn(3).bfloat16(), "flags": torch.ones(3, dtype=torch.bool)}


def on_meta(tensors):
    return {name: tensor.to("meta") for name, tensor in tensors.items()}


@pytest.mark.skipif(Version(huggingface_hub.__version__) < Version("0.24"), reason="an older hub")
@pytest.mark.parametrize("limit", [1, 32, 40, 200, 201])
def test_meta_tensors_are_divided_as_transformers_divides_real_ones(limit, tmp_path):
    real = weights()
    files = Files(tmp_path, on_meta(real), float(limit))
    for name, tensor in reversed(real.items()):
        files.put(name, tensor)
    want = huggingface_hub.split_torch_state_dict_into_shards(real, max_shard_size=limit)
    assert {file.name for file in tmp_path.iterdir()} == set(want.filename_to_tensors)
    for file, names in want.filename_to_tensors.items():
        assert_same(load_file(tmp_path / file), {name: real[name] for name in names})


def test_each_name_of_a_tied_weight_takes_room():
    tied = dict.fromkeys(["embedding", "head"], torch.empty(8, device="meta"))
    assert list(split(tied, 40).values()) == [["embedding"], ["head"]]


def test_weights_of_one_size_are_not_taken_for_tied_ones():
    alike = {name: torch.empty(8, device="meta") for name in "abc"}
    assert split(alike, 64.0) == {
        "model-00001-of-00002.safetensors": ["a", "b"],
        "model-00002-of-00002.safetensors": ["c"],
    }
    assert split(alike, float("inf")) == {SINGLE: ["a", "b", "c"]}
