"""audiocraft's own FSDP wrapper loading a state dict."""

import importlib
import importlib.util
import sys
import types

import pytest
import torch
from harness import RankError, device, run_ranks
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import fsdpfix

from .common import run_example

SPEC = importlib.util.find_spec("audiocraft")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(SPEC is None, reason="needs audiocraft")]


def import_fsdp_module():
    """Without the package's `__init__` files and dora, which need the whole audio stack."""
    for name, below in (("audiocraft", ""), ("audiocraft.optim", "/optim")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [SPEC.submodule_search_locations[0] + below]
    sys.modules["dora"] = types.ModuleType("dora")
    return importlib.import_module("audiocraft.optim.fsdp")


def network(seed):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Linear(5, 3)).to(device())


def output_error(kind, without_purge=False):
    """Load other weights after an evaluation, as a solver does with its best or EMA state."""
    fsdp = import_fsdp_module()
    if without_purge:
        fsdp.purge_fsdp = lambda model: None

    def wrap(model):
        wrapped = fsdp._FSDPFixStateDict(
            model,
            sharding_strategy=ShardingStrategy.SHARD_GRAD_OP,
            auto_wrap_policy=ModuleWrapPolicy({nn.Sequential}),
            use_orig_params=True,
            device_id=device(),
        )
        FullyShardedDataParallel.set_state_dict_type(wrapped, kind)
        return wrapped

    model, inputs = wrap(network(0)), torch.ones(2, 5, device=device())
    source = wrap(network(1)) if kind is StateDictType.LOCAL_STATE_DICT else network(1)
    with torch.no_grad():
        model(inputs)
        model.load_state_dict(source.state_dict())
        return (model(inputs) - network(1)(inputs)).abs().max().item()


@pytest.mark.parametrize(
    "kind", [StateDictType.LOCAL_STATE_DICT, StateDictType.FULL_STATE_DICT], ids=["local", "full"]
)
def test_loaded_weights_take_effect(kind):
    with pytest.raises(RankError, match="_handles"):
        run_ranks(lambda rank: output_error(kind))
    fsdpfix.patch("audiocraft")
    assert max(run_ranks(lambda rank: output_error(kind))) < 1e-6


def test_dropping_the_purge_would_leave_stale_weights():
    errors = run_ranks(
        lambda rank: output_error(StateDictType.LOCAL_STATE_DICT, without_purge=True)
    )
    assert min(errors) > 0.01


def test_the_example(tmp_path):
    assert "grew 2.0 times" in run_example("audiocraft", tmp_path, import_fsdp_module)
