"""The examples for purging and unwrapping print what the docs say."""

import contextlib
import io
import runpy
from pathlib import Path

import pytest
from harness import BACKEND, device, needs_simulated, run_ranks

ROOT = Path(__file__).parents[2]
ON_DEVICE = pytest.param("sim", id="device", marks=needs_simulated)


@pytest.mark.parametrize("backend", [BACKEND, ON_DEVICE])
@pytest.mark.parametrize("name", ["purge", "unwrap"])
def test_example(name, backend, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def rank(rank):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            names = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
        assert {param.device for param in names["model"].parameters()} == {device()}
        return printed.getvalue()

    printed = run_ranks(rank, backend=backend)[0]
    assert printed and printed in (ROOT / "docs" / "api.md").read_text()
