"""Every scenario under `apply_fsdp1`: equal to one unsharded process, or refused."""

import pytest
from harness.fsdp1 import Fsdp1
from harness.oracle import assert_equals_oracle
from scenarios import TABLE, rows


@pytest.mark.slow
@pytest.mark.parametrize("name", rows())
def test_apply_fsdp1(name):
    assert_equals_oracle(TABLE[name], Fsdp1())
