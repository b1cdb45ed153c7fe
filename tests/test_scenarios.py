"""Every scenario under `apply_fsdp2`, against one unsharded process."""

import pytest
from harness import needs_fsdp2
from harness.oracle import Fsdp2, assert_equals_oracle
from scenarios import TABLE, rows

pytestmark = needs_fsdp2


@pytest.mark.parametrize("name", rows())
def test_sharded(name):
    assert_equals_oracle(TABLE[name], Fsdp2())


@pytest.mark.slow
@pytest.mark.parametrize("name", rows())
def test_resident(name):
    assert_equals_oracle(TABLE[name], Fsdp2(resident=True))
