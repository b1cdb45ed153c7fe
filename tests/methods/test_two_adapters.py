"""A second adapter of each method is loaded and saved as plain PEFT does it in one process."""

import functools

import pytest
import torch
from harness import device, run_alone, run_ranks
from harness.layouts import batch, refusal

import fsdpfix

from .table import METHODS
from .test_methods import CLOSE
from .test_methods import pytestmark as needs

pytestmark = [*needs, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SAMPLE = ("Llama-Adapter", "OSF", "PSOFT")  # the others run nightly


def outputs(method, model, names):
    found = []
    for name in names:
        model.set_adapter(name)
        inputs = batch(0, 0)
        torch.manual_seed(0)
        with torch.no_grad():
            found.append(model.eval()(**inputs, **method.inputs(inputs)).logits.cpu())
    return found


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.extra] * (n not in SAMPLE)) for n in METHODS]
)
def test_a_second_adapter(name, tmp_path):
    method, names = METHODS[name], ["ref", "default"]
    build = functools.partial(method.build, tmp_path)

    def with_peft():
        build(seed=1).save_pretrained(tmp_path / "ref")
        try:
            (model := build()).load_adapter(str(tmp_path / "ref"), "ref")
            return outputs(method, model.to(device()), names)
        except Exception as error:
            return repr(error)

    want = run_alone(with_peft)

    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(build(), replicate_adapters="sharded" in method.refused)
        if method.random_start:
            assert "changes the base" in refusal(fsdpfix.load_adapter, model, tmp_path, "ref")
            return None
        fsdpfix.load_adapter(model, tmp_path, "ref")
        got = outputs(method, model, names)
        fsdpfix.save_adapter(model, tmp_path / "both")
        return got

    def reloaded():
        (model := build()).load_adapter(str(tmp_path / "both/ref"), "ref")
        return outputs(method, model.to(device()), names)

    if isinstance(want, str):
        pytest.skip(f"PEFT takes no second adapter: {want}")
    for got in filter(None, run_ranks(on_rank)):
        torch.testing.assert_close(got, want, **CLOSE)
        torch.testing.assert_close(run_alone(reloaded), want, **CLOSE)
