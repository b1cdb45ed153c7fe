"""What `apply_fsdp2` keeps as it was, what it costs, and what it refuses."""

import inspect
import subprocess
import sys

import pytest
import torch
from harness import count_collectives, device, needs_fsdp2, run_ranks, stock
from omegaconf import OmegaConf
from scenarios import TABLE, rows
from scenarios import models as m
from torch import nn

import fsdpfix
from fsdpfix import FsdpFixError, apply_fsdp2
from fsdpfix.compat import fsdp2, tensors, watching

BLOCKS = m.SIZES["num_hidden_layers"]


def lora(tied=False):
    torch.manual_seed(0)
    return m.lora(m.llama(tied), m.LLAMA_LINEARS)


def step(model):
    ids = torch.ones(1, 4, dtype=torch.long, device=device())
    model(input_ids=ids, labels=ids).loss.backward()


@pytest.mark.stack
def test_importing_needs_torch_alone():
    blocked = ["peft", "transformers", "accelerate", "safetensors", "rich", "wrapt"]
    blocked += ["omegaconf", "rapidjson", "huggingface_hub"]
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import fsdpfix"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.stack
@pytest.mark.skipif(fsdp2.api() is not None, reason="this torch has FSDP2")
def test_old_torch_is_pointed_to_fsdp1():
    with pytest.raises(FsdpFixError, match="apply_fsdp1"):
        apply_fsdp2(nn.Linear(2, 2))


@needs_fsdp2
@pytest.mark.parametrize("name", rows(["bf16-saved-head", "ensure-weight-tying", "qlora"]))
def test_the_model_looks_as_it_did(name):
    def outline(model):
        params = [(n, p.shape, p.dtype, p.requires_grad) for n, p in model.named_parameters()]
        return params, list(model.state_dict()), str(inspect.signature(model.forward))

    def rank(_):
        model = TABLE[name].build()
        before = outline(model)
        nothing = dict.fromkeys(["mesh", "mp_policy", "offload_policy", "reshard_after_forward"])
        config = OmegaConf.create({"wrap_policy": {"min_num_params": 0}, "forward_prefetch": False})
        assert apply_fsdp2(model, nothing, config, True) is model
        assert outline(model) == before
        step(model)
        assert outline(model) == before
        assert all(map(fsdp2.is_unit, [model, *model.get_base_model().model.layers]))
        assert all(module._is_fsdp_managed_module for module in model.modules())
        adapters = [p for n, p in model.named_parameters() if "q_proj.lora_" in n]
        assert adapters
        assert all(tensors.is_dtensor(p) and tensors.is_dtensor(p.grad) for p in adapters)

    run_ranks(rank)


@needs_fsdp2
@pytest.mark.stack
def test_collectives_in_a_step():
    def count(shard, tied=True):
        model = shard(lora(tied))
        step(model)
        with count_collectives() as counts:
            step(model)
        return counts.calls

    def rank(_):
        return count(apply_fsdp2), count(apply_fsdp2, tied=False), count(stock.per_matrix)

    tied, untied, workaround = run_ranks(rank)[0]
    assert tied == {"allgather": 2 * BLOCKS, "reducescatter": 1, "allreduce": 1}
    assert untied == {"allgather": 2 * BLOCKS + 3, "reducescatter": 1, "allreduce": 1}
    assert workaround.total() >= 44 * BLOCKS


@needs_fsdp2
@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 9), reason="needs hybrid meshes on CPU")
def test_backward_gathers_from_the_smaller_group_after_a_partial_reshard():
    def rank(_):
        model = apply_fsdp2(m.lora(m.Plain(), ["up"]), {"reshard_after_forward": 2})
        ids = torch.ones(1, 4, dtype=torch.long)
        loss, gather, sizes = model(ids, ids), fsdp2_collectives.DefaultAllGather.__call__, []

        def record(self, **kwargs):
            sizes.append(kwargs["group"].size())
            return gather(self, **kwargs)

        fsdp2_collectives.DefaultAllGather.__call__ = record
        loss.backward()
        return sizes

    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as fsdp2_collectives

    assert run_ranks(rank, 4) == [[2, 2, 2]] * 4


@needs_fsdp2
@pytest.mark.slow
@pytest.mark.extra
def test_peak_memory_is_within_one_block_of_per_block_sharding():
    """The blocks' two buffers stay allocated while the head computes the loss."""
    from harness.simulation import simulate

    ours, theirs = (simulate("8B", 64, f) for f in (apply_fsdp2, stock.per_block_and_ends))
    assert 2**30 < ours.peak <= theirs.peak + 2 * 218_112_000  # a block in bf16


@needs_fsdp2
def test_weights_that_agree_are_not_written_to_and_meta_stays_meta():
    def rank(index):
        model = lora()
        adapter = next(p for p in model.parameters() if p.requires_grad)
        adapter.data += index
        written = {p: watching.watch(p.data) for p in model.parameters()}
        ranks = fsdpfix.distributed.ranks.Ranks.of_group()
        fsdpfix.distributed.consistency.start_from_first_rank(list(model.parameters()), ranks)
        on_meta = apply_fsdp2(lora().to("meta" if index else "cpu"))
        assert all(p.is_meta == bool(index) for p in on_meta.parameters())
        return [p is adapter for p, was in written.items() if was()]

    assert run_ranks(rank) == [[], [True]]


@needs_fsdp2
def test_a_frozen_model_and_a_model_with_nothing_frozen_are_accepted():
    def rank(_):
        torch.manual_seed(0)
        model, ids = m.llama().requires_grad_(False).to(device()), torch.ones(1, 4).long()
        expected = model(ids.to(device())).logits
        assert torch.equal(apply_fsdp2(model, is_lora=True)(ids).logits, expected)
        with pytest.warns(UserWarning, match="nothing is frozen"):
            full = apply_fsdp2(m.Plain(), is_lora=True)
        assert all(map(fsdp2.is_unit, full.blocks))

    run_ranks(rank)


@needs_fsdp2
def test_no_process_group():
    with pytest.raises(FsdpFixError, match="init_process_group"):
        apply_fsdp2(nn.Linear(2, 2))


def _fails(param):
    raise KeyError("no rule for this one")


# Each takes the rank, and gives the arguments of a call that must be refused.
BAD_INPUT = {
    "Did you mean 'mp_policy'": lambda rank: {"fsdp_kwargs": {"mp_polcy": None}},
    "on rank 1.*'device_id'": lambda rank: {"fsdp_kwargs": {"device_id": 0} if rank else {}},
    "FSDP2's MixedPrecisionPolicy": lambda rank: {"fsdp_kwargs": {"mp_policy": torch.bfloat16}},
    "reshard_after_forward": lambda rank: {"fsdp_kwargs": {"reshard_after_forward": 5}},
    "no rule for this one" if fsdp2.places_shards() else "no shard_placement_fn": lambda rank: {
        "fsdp_kwargs": {"shard_placement_fn": _fails}
    },
    "DeviceMesh": lambda rank: {"fsdp_kwargs": {"mesh": "cpu"}},
    "nearest are LlamaDecoderLayer": lambda rank: {
        "config": {"wrap_policy": {"transformer_layer_cls_to_wrap": "LamaDecoderLayer"}}
    },
    "8GiB": lambda rank: {"resident": "lots"},
    "resident=inf": lambda rank: {"resident": bool(rank)},
    r"rank 0 has .*q_proj.* where rank 1 has": lambda rank: {
        "model": m.lora(m.llama(), [["q_proj"], ["k_proj"]][rank])
    },
    "torch.bfloat16": lambda rank: {"model": m.llama().to(torch.bfloat16 if rank else None)},
    "already sharded": lambda rank: {"model": apply_fsdp2(lora())},
    r"0\.base_model.* is already sharded": lambda rank: {
        "model": nn.Sequential(apply_fsdp2(lora()))
    },
    "no forward": lambda rank: {"model": nn.ModuleList([nn.Linear(2, 2)])},
}


@needs_fsdp2
def test_bad_input_is_refused_on_every_rank_with_nothing_changed():
    def rank(index):
        for message, arguments in BAD_INPUT.items():
            torch.manual_seed(index)  # so that a premature broadcast would show
            call = {"model": m.lora(m.llama()), **arguments(index)}
            model = call["model"]
            classes = [type(module) for module in model.modules()]
            values = [(p, tensors.local(p).clone()) for p in model.parameters()]
            with pytest.raises(FsdpFixError, match=message):
                apply_fsdp2(**call)
            assert classes == [type(module) for module in model.modules()]
            for param, (before, value) in zip(model.parameters(), values, strict=True):
                assert param is before and torch.equal(tensors.local(param), value)

    run_ranks(rank)


@needs_fsdp2
def test_calls_that_cannot_be_right_name_the_remedy():
    def rank(_):
        model = apply_fsdp2(lora())
        with pytest.raises(FsdpFixError, match="save_merged"):
            model.merge_and_unload()
        model.merge_adapter()
        model.base_model.disable_adapter_layers()
        with pytest.raises(FsdpFixError, match="unmerge_adapter"):
            step(model)
        model.base_model.enable_adapter_layers()
        model.unmerge_adapter()
        step(model)
        with pytest.raises(FsdpFixError, match="to_empty"):
            step(apply_fsdp2(lora().to("meta")))

    run_ranks(rank)
