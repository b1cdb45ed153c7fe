"""The phases that a real model goes through, and the table on the architecture page."""

import re
from pathlib import Path

import pytest
import torch
from harness import device, needs_fsdp2, run_ranks
from scenarios import models as m

from fsdpfix import FsdpFixError, apply_fsdp2, gathered
from fsdpfix.fsdp2.phases import TRANSITIONS, Phase
from fsdpfix.fsdp2.runtime import runtimes_in


def test_the_architecture_page_has_the_same_table():
    page = (Path(__file__).parents[2] / "docs" / "dev" / "architecture.md").read_text()
    rows = re.findall(r"^\| ([A-Z_, ]+) \| ([A-Z_]+) \| (\w+) \|", page, re.MULTILINE)
    documented = {(each, event): to for phases, event, to in rows for each in phases.split(", ")}
    assert documented == {
        (phase.name, event.name): to.name if isinstance(to, Phase) else "error"
        for (phase, event), to in TRANSITIONS.items()
    }


@needs_fsdp2
@pytest.mark.device
def test_a_model_goes_through_the_phases():
    def rank(_):
        model = apply_fsdp2(m.lora(m.Plain(), ["up"]))
        (runtime,), seen = runtimes_in(model), []
        ids = torch.ones(1, 4, dtype=torch.long, device=device())

        def note(*unused):
            seen.append(runtime.state.phase.name)

        def in_block(module, args, output):
            note()
            if output.requires_grad:
                output.register_hook(note)

        def enter_gathered(*unused):
            with gathered(model):
                pass

        block = model.get_base_model().blocks[1]
        block.register_forward_hook(in_block)
        loss = model(ids, ids)
        note()
        loss.backward()
        note()
        with gathered(model), torch.no_grad():
            note()
            model(ids, ids)
        with (
            block.register_forward_hook(enter_gathered),
            pytest.raises(FsdpFixError, match="middle"),
        ):
            model(ids, ids)
        note()
        return seen

    phases = "FORWARD IDLE BACKWARD IDLE GATHERED GATHERED FORWARD IDLE"
    assert run_ranks(rank) == [phases.split()] * 2
