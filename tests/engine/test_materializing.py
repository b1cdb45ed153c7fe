"""A model that is sharded on the meta device, given memory, and loaded by the user."""

import pytest
import torch
from harness import device, needs_fsdp2, run_ranks
from harness.layouts import batch, logits, lora_llama, refusal, seeded
from scenarios import models as m
from torch import nn

import fsdpfix

pytestmark = [needs_fsdp2, pytest.mark.slow, pytest.mark.device(extra=True)]


def materialized(build, keep=lambda key: True, **options):
    """The model, with the values of its state dict's keys that `keep` chooses."""
    state = fsdpfix.apply_fsdp2(seeded(build), **options).state_dict()
    model = fsdpfix.apply_fsdp2(build().to("meta"), **options).to_empty(device=device())
    model.load_state_dict({key: value for key, value in state.items() if keep(key)}, strict=False)
    return model


@pytest.mark.parametrize("options", [{}, {"replicate_adapters": True}, {"resident": True}], ids=str)
def test_rotary_frequencies_are_computed_again(options):
    def rank(_):
        twin = seeded(lora_llama).to(device())
        torch.testing.assert_close(logits(materialized(lora_llama, **options)), logits(twin))

    run_ranks(rank)


SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
BESIDE_WEIGHTS = {  # the module with the buffer has weights too, in a child or of its own
    "CLIPTextModel": {"num_attention_heads": 4},
    "Gemma3TextModel": {"head_dim": 8},
}


@pytest.mark.parametrize("name", BESIDE_WEIGHTS)
def test_computing_a_buffer_leaves_the_loaded_weights_alone(name):
    cls = getattr(pytest.importorskip("transformers", minversion="5"), name)

    def build():
        return m.lora(cls(cls.config_class(**SIZES, **BESIDE_WEIGHTS[name])), ["q_proj"])

    def rank(_):
        ids = torch.arange(12, device=device()).view(2, 6)
        twin = seeded(build).to(device())
        torch.testing.assert_close(materialized(build)(input_ids=ids)[0], twin(input_ids=ids)[0])

    run_ranks(rank)


def test_adapters_that_nothing_loaded_are_refused():
    def rank(_):
        model = materialized(lora_llama, lambda key: "lora_" not in key)
        message = refusal(logits, model)
        assert "lora_A" in message and "but no values" in message
        fsdpfix.apply_fsdp2(twin := seeded(lora_llama))
        model.load_state_dict(twin.state_dict())
        torch.testing.assert_close(logits(model), logits(twin))

    run_ranks(rank)


def save_gathered(model, path):
    with fsdpfix.gathered(model):
        model.save_pretrained(path)


EXPORTS = {
    "save_adapter": fsdpfix.save_adapter,
    "save_merged": fsdpfix.save_merged,
    "save_checkpoint": lambda model, path: fsdpfix.save_checkpoint(model, None, path),
    "save_pretrained": lambda model, path: model.save_pretrained(path),
    "state_dict": lambda model, path: model.save_pretrained(path, state_dict=model.state_dict()),
    "gathered": save_gathered,
    "merge_adapter": lambda model, path: model.merge_adapter(),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_adapters_that_nothing_loaded_are_not_saved_or_merged(export, tmp_path):
    def rank(_):
        model = materialized(lora_llama, lambda key: "lora_" not in key)
        assert "but no values" in refusal(EXPORTS[export], model, tmp_path / "out")
        adapter = fsdpfix.apply_fsdp2(twin := seeded(lora_llama)).state_dict()
        model.load_state_dict({k: v for k, v in adapter.items() if "lora_" in k}, strict=False)
        EXPORTS[export](model, tmp_path / "loaded")
        torch.testing.assert_close(logits(model), logits(twin))

    run_ranks(rank, world=4)  # the adapter has 3 rows, so one rank's slices of lora_A are empty
    assert not list((tmp_path / "out").rglob("*.*"))


@pytest.mark.parametrize("keeps_buffers", [True, False])
def test_buffers_outlast_any_number_of_to_empty_calls(keeps_buffers):
    accelerate = pytest.importorskip("accelerate")

    def rank(_):
        twin = fsdpfix.apply_fsdp2(seeded(m.llama))
        with accelerate.init_empty_weights(include_buffers=not keeps_buffers):
            model = m.llama()
        fsdpfix.apply_fsdp2(model).to_empty(device=device()).to_empty(device=device())
        model.load_state_dict(twin.state_dict())
        torch.testing.assert_close(logits(model), logits(twin))
        torch.testing.assert_close(logits(model), logits(seeded(m.llama).to(device())))

    run_ranks(rank)


def test_values_may_be_given_inside_gathered():
    def rank(_):
        model = materialized(lora_llama, lambda key: "lora_" not in key)
        twin = seeded(lora_llama).to(device())
        with fsdpfix.gathered(model):
            assert "but no values" in refusal(logits, model)
            model.load_state_dict(twin.state_dict())
        torch.testing.assert_close(logits(model), logits(twin))

    run_ranks(rank)


class Masked(m.Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Module()
        self.table.register_buffer("positions", torch.arange(8), persistent=False)
        self.table.register_buffer("mask", torch.zeros(8).bool(), persistent=False)


def test_a_buffer_that_nothing_can_compute_is_refused_until_it_is_set():
    def rank(_):
        model = materialized(lambda: m.lora(Masked(), ["up"]))
        model.table.mask.zero_()
        assert "table.positions: got memory from to_empty()" in refusal(model, **batch(0))
        model.table.positions.copy_(torch.arange(8))
        assert model(**batch(0)).isfinite()

    run_ranks(rank)
