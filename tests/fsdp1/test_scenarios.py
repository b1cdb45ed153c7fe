"""Every scenario under `apply_fsdp1`: equal to one unsharded process, or refused."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
from harness import RankError
from harness.fsdp1 import Fsdp1
from harness.oracle import assert_equals_oracle
from packaging.version import Version
from scenarios import TABLE, in_turn, loops, plain, rows
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpointing
from torch.distributed.fsdp import CPUOffload, ShardingStrategy

import fsdpfix
from fsdpfix.compat import fsdp1

pytestmark = pytest.mark.device(extra=True)
FSDP2_ONLY = {name for name in TABLE if name.startswith("reshard-to-two")}
FSDP2_ONLY |= {"shard-columns", "unshard-by-hand", "untie-head"}
RESHAPED = {name for name in TABLE if name.startswith(("add-", "load-a", "delete-", "combine"))}
QUICK = ["lora-on-tied-ends", "skipped-experts", "backward-depth", "own-seed", "bf16-base"]
ON_EVERY_STACK = [
    *QUICK,
    *("accumulation-no-sync", "checkpoint-wrapper", "clipping", "ema-by-assignment", "generate"),
    *("fp32-with-policy", "merge", "no-adapter", "retry-backward", "two-backwards", "value-head"),
]


def _clean(named):
    return lambda: [(fsdp1.clean(name), value) for name, value in named()]


def _retry_by_clean_names(loop):
    def renamed(run):
        run.inner = SimpleNamespace(named_modules=_clean(run.inner.named_modules))
        loop(run)

    return renamed


def _unfreeze(run, step):
    model = SimpleNamespace(named_parameters=_clean(run.model.named_parameters))
    loops.unfreeze(SimpleNamespace(model=model), step)


# These loops find modules by name, and FSDP1 puts its wrapper's name in the path.
ROWS = {
    **TABLE,
    **{n: replace(s, loop=_retry_by_clean_names(s.loop)) for n, s in TABLE.items() if "retry" in n},
    "unfreeze": replace(TABLE["unfreeze"], loop=loops.between_steps(_unfreeze)),
}


def _marked():
    names = [n for n in TABLE if n not in FSDP2_ONLY and n != "load-over-adapter"]
    others = [name for name in names if name not in ON_EVERY_STACK]
    for row in *rows(ON_EVERY_STACK), *in_turn(rows(others), 1, 8):
        (name,) = row.values
        marks = [pytest.mark.slow] * (name not in QUICK)
        marks += [pytest.mark.stack, pytest.mark.device] * (name in ON_EVERY_STACK)
        yield pytest.param(name, marks=[*row.marks, *marks])


@pytest.mark.parametrize("name", list(_marked()))
def test_apply_fsdp1(name):
    assert_equals_oracle(ROWS[name], Fsdp1(reshaped=name in RESHAPED))


@pytest.mark.slow
@pytest.mark.skipif(Version(peft.__version__) < Version("0.22"), reason="needs peft 0.22")
def test_loading_over_an_adapter_is_refused_and_works_gathered():
    def load(run, step):
        with fsdpfix.gathered(run.model):
            loops.load_over_adapter(run, step)

    row = TABLE["load-over-adapter"]
    with pytest.raises(RankError, match=r"state_dict\(\) was called on the model inside"):
        assert_equals_oracle(row, Fsdp1())  # PEFT reads the inner model's state dict first
    assert_equals_oracle(replace(row, loop=loops.between_steps(load)), Fsdp1())


FLAT = ["dora", "saved-ends", "bf16-biases", "accumulation-abandoned", "cast-model", "reload-base"]


@pytest.mark.slow
@pytest.mark.parametrize("name", rows(FLAT))
def test_flat_parameters(name):
    assert_equals_oracle(ROWS[name], Fsdp1(use_orig_params=False))


@pytest.mark.stack
@pytest.mark.device
def test_flat_parameters_with_clipping():
    assert_equals_oracle(ROWS["clipping"], Fsdp1(use_orig_params=False))


@pytest.mark.slow
def test_flat_parameters_refuse_unused_adapters():
    with pytest.raises(RankError, match=r"FsdpFixError: .*use_orig_params=True"):
        assert_equals_oracle(ROWS["skipped-experts"], Fsdp1(use_orig_params=False))


@pytest.mark.slow
@pytest.mark.parametrize("name", rows(["three-ranks", "skipped-experts-no-sync", "ema"]))
def test_no_shard(name):
    assert_equals_oracle(ROWS[name], Fsdp1(sharding_strategy=ShardingStrategy.NO_SHARD))


@pytest.mark.slow
@pytest.mark.stack
@pytest.mark.device
def test_offload_and_state_dicts_between_steps():
    assert_equals_oracle(ROWS["reload-base"], Fsdp1(cpu_offload=CPUOffload(True)))


@pytest.mark.slow
@pytest.mark.parametrize("around", ["Block", "FullyShardedDataParallel"])
@pytest.mark.parametrize("how", ["REENTRANT", "NO_REENTRANT"])
def test_checkpoint_wrappers_added_after_wrapping(around, how):
    impl = checkpointing.CheckpointImpl[how]

    class Checkpointed(Fsdp1):
        def apply(self, model, kwargs, options):
            wrapped = super().apply(model, kwargs, options)
            blocks = set(model.get_base_model().blocks.modules())
            checkpointing.apply_activation_checkpointing(
                wrapped,
                functools.partial(checkpointing.checkpoint_wrapper, checkpoint_impl=impl),
                lambda module: module in blocks and type(module).__name__ == around,
            )
            assert sum("_checkpoint_wrapped" in n for n, _ in wrapped.named_modules()) >= 3
            return wrapped

    assert_equals_oracle(plain(targets=("embed", "up")), Checkpointed())
