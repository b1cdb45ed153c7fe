"""What users do inside `gathered` besides generating: each works, or is refused."""

import pytest
import torch
from harness import needs_fsdp2, run_ranks
from harness.layouts import LAYOUTS, assert_same, layouts, refusal

import fsdpfix
from fsdpfix import FsdpFixError, apply_fsdp2, gathered

from .test_residency import ids, lora, step

pytestmark = pytest.mark.device(extra=True)
NAMES = ["fsdp2", "fsdp2-resident", "fsdp1", "fsdp1-stock-flat", "fsdp1-stock-original"]
everywhere = pytest.mark.parametrize("layout", layouts(["fsdp2"], NAMES[:4], NAMES))


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


@everywhere
def test_tensors_taken_inside_outlive_the_block(layout):
    def rank(_):
        model, reference = LAYOUTS[layout](lora()), lora()
        step(model)
        with gathered(model):
            taken = [param.detach() for param in model.parameters()]
            table = fsdpfix.unwrap(model).get_input_embeddings().weight.detach()
            table.cpu().numpy()  # which fixes the size of a storage for good
        fsdpfix.purge_fsdp(model)
        step(model)
        assert all(each.untyped_storage().size() for each in (*taken, table))
        assert_same(dict(enumerate(taken)), dict(enumerate(reference.parameters())))
        assert torch.equal(table, reference.get_input_embeddings().weight)

    run_ranks(rank)


@everywhere
def test_clipping_and_stepping_on_copies_are_refused(layout):
    def rank(_):
        model = LAYOUTS[layout](lora())
        model(input_ids=ids(), labels=ids()).loss.backward()
        with gathered(model):
            optimizer = torch.optim.SGD(trained(model), 0.1)
            assert "outside that block" in refusal(fsdpfix.clip_grad_norm_, model, 1.0)
            assert "outside that block" in refusal(optimizer.step)
        if layout in ("fsdp1", "fsdp1-stock-original"):  # the same objects are now the shards
            optimizer.step()
        else:
            assert "Build the optimizer" in refusal(optimizer.step)
        assert fsdpfix.clip_grad_norm_(model, 1.0) > 0

    run_ranks(rank)


@needs_fsdp2
def test_edits_that_the_block_cannot_follow_are_refused():
    def rank(index):
        model = apply_fsdp2(lora(), resident=True)
        shard, state = trained(model)[0], model.state_dict()
        with gathered(model), torch.no_grad():
            assert "Load it outside" in refusal(model.load_state_dict, state)
            shard.data.mul_(2)  # an EMA swap, through a reference from before
            assert "has the old values" in refusal(model, ids())
            shard.data.div_(2)
        with pytest.raises(FsdpFixError, match="has the old values"), gathered(model):
            shard.data.mul_(2)
        with gathered(model):
            if index == 0:  # rows that the other rank owns
                model.get_input_embeddings().weight.data[-1] = 0.1
        assert "edited different weights" in refusal(step, model)
        assert "before sharding" in refusal(model.resize_token_embeddings, 99)
        assert model.resize_token_embeddings(67) is model.get_input_embeddings()
        part = model.get_base_model().model.layers[0].mlp
        assert "Pass the whole model" in refusal(gathered(part).__enter__)
        return model(ids()).logits

    assert torch.equal(*run_ranks(rank))


@pytest.mark.parametrize("layout", layouts(names=["fsdp2", "fsdp1"]))
def test_a_sharded_draft_model_is_refused(layout):
    def rank(index):
        model, draft = (LAYOUTS[layout](lora()) for _ in range(2))
        options = {"input_ids": ids(), "max_new_tokens": 2 + index, "do_sample": False}
        assert "gathered(assistant_model)" in refusal(
            model.generate, **options, assistant_model=draft
        )
        with gathered(draft):
            got = model.generate(**options, assistant_model=draft)
        assert torch.equal(got, lora().generate(**options))

    run_ranks(rank)
