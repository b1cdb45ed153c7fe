"""Every scenario under `apply_fsdp2`, against one unsharded process."""

import pytest
from harness import BACKEND, needs_fsdp2
from harness.oracle import Fsdp2, assert_equals_oracle
from scenarios import SAMPLE, TABLE, in_turn, rows

pytestmark = [needs_fsdp2, pytest.mark.device]
OTHERS = [name for name in TABLE if name not in SAMPLE]
# .ci/run takes each of those once: sharded or resident, on CPU or on the simulated device.
FIRST = 2 * (BACKEND == "sim")


@pytest.mark.stack
@pytest.mark.parametrize("name", rows(SAMPLE))
def test_sample(name):
    assert_equals_oracle(TABLE[name], Fsdp2())


@pytest.mark.slow
@pytest.mark.parametrize("name", in_turn(rows(OTHERS), FIRST, 4))
def test_sharded(name):
    assert_equals_oracle(TABLE[name], Fsdp2())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *in_turn(rows(SAMPLE, pytest.mark.device(extra=True)), 0, 3),
        *in_turn(rows(OTHERS), FIRST + 1, 8),
    ],
)
def test_resident(name):
    assert_equals_oracle(TABLE[name], Fsdp2(resident=True))


@pytest.mark.stack
@pytest.mark.parametrize(
    "name", rows(["edit-base", "generate-by-hand", "reference-between-checkpointing", "unfreeze"])
)
def test_partly_resident(name):
    assert_equals_oracle(TABLE[name], Fsdp2(resident="45kB"))


@pytest.mark.slow
@pytest.mark.parametrize("name", in_turn(rows(), FIRST + 2, 12))
def test_replicated(name):
    assert_equals_oracle(TABLE[name], Fsdp2(replicate_adapters=True))
