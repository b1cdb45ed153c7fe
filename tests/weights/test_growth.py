"""Saving and loading grow linearly, also in what they ask of PEFT and transformers."""

import peft
import pytest
from fsdp1.test_growth import OURS, llama, outgrowing
from scenarios import models as m

import fsdpfix
from fsdpfix.weights.adapters.peft_state import peft_state

pytestmark = [pytest.mark.slow, pytest.mark.stack]
FILES = OURS, "peft/utils/save_and_load.py", "transformers/conversion_mapping.py"


@pytest.mark.parametrize("others", [[], ["other"]])
def test_adapters_grow_linearly(others, tmp_path):
    def prepare(blocks):
        model, path = llama(blocks), tmp_path / str(blocks)
        for name in others:
            model.add_adapter(name, m.lora_config())
        model = fsdpfix.apply_fsdp1(model)
        return lambda: (fsdpfix.save_adapter(model, path), fsdpfix.load_adapter(model, path))

    assert outgrowing(prepare, FILES, size=3) == {}


def test_save_merged_grows_linearly(tmp_path):
    def prepare(blocks):
        model = fsdpfix.apply_fsdp1(llama(blocks))
        return lambda: fsdpfix.save_merged(model, tmp_path / str(blocks))

    assert outgrowing(prepare, FILES, size=3) == {}


@pytest.mark.parametrize("other", ["other", "mlp", "q_proj", "weight_of", "default2", "0"])
def test_the_entries_are_pefts_whatever_the_other_adapter_is_called(other):
    model = m.lora(m.llama(), m.LLAMA_LINEARS, modules_to_save=["lm_head"])
    model.add_adapter(other, m.lora_config(["q_proj", "up_proj"], modules_to_save=["lm_head"]))
    for name in "default", other:
        ours = peft_state(model, name, False)
        theirs = peft.get_peft_model_state_dict(model, model.state_dict(keep_vars=True), name)
        assert list(ours) == list(theirs)
        assert all(ours[key] is theirs[key] for key in theirs)
