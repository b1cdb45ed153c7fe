"""What `apply_fsdp1` promises besides equal weights: traffic, memory, state dicts, refusals."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from harness import BACKEND, count_collectives, device, run_ranks
from harness.fsdp1 import flat_parameters, wrap
from peft.utils.other import fsdp_auto_wrap_policy as pefts_policy
from scenarios import TABLE
from scenarios import models as m
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

import fsdpfix
from fsdpfix import FsdpFixError, apply_fsdp1
from fsdpfix.compat import fsdp1
from fsdpfix.distributed.ranks import current_device

pytestmark = pytest.mark.device(extra=True)


def build(name="lora"):
    torch.manual_seed(0)
    return TABLE[name].build()


def loss(model, rank=0):
    batch = m.text(torch.Generator().manual_seed(rank), 0, rank)
    output = model(**{key: value.to(device()) for key, value in batch.items()})
    return getattr(output, "loss", output)


def gathered_bytes(model):
    buffers = [flat._buffer for flat in model.fsdpfix.schedule.flats if flat._buffer is not None]
    return sum(buffer.untyped_storage().size() for buffer in buffers)


@pytest.mark.skipif(torch.__version__ < (2, 2), reason="the stand-ins change the counts")
def test_collectives_a_step():
    def steady(model, rank):
        loss(model, rank).backward()
        with count_collectives() as counted:
            loss(model, rank).backward()
        return counted.total

    def rank(rank):
        untied, tied, stock = (m.lora(m.llama(t), m.LLAMA_LINEARS) for t in (False, True, False))
        models = apply_fsdp1(untied), apply_fsdp1(tied), wrap(stock, pefts_policy(stock))
        with models[0].no_sync(), count_collectives() as unsynced:
            loss(models[0], rank).backward()
        assert set(unsynced.calls) == {"allgather"}
        return [steady(model, rank) for model in models]

    mask = BACKEND == "gloo"  # beside an accelerator it travels on the host, and is not counted
    assert run_ranks(rank)[0] == [2 * 3 + 5 + mask, 2 * 3 + 2 + mask, 44 * 3 + 1]


@pytest.mark.stack
def test_all_is_sharded_and_only_two_blocks_are_ever_whole():
    def rank(rank):
        inner = m.lora(m.Plain(depth=8), ["up"], torch.bfloat16)
        total = sum(p.numel() for p in inner.parameters())
        trainable = sum(p.numel() for p in inner.parameters() if p.requires_grad)
        blocks = list(inner.get_base_model().blocks)
        block = sum(2 * p.numel() for p in blocks[0].parameters() if not p.requires_grad)
        model = apply_fsdp1(inner)
        assert isinstance(model, FSDP) and fsdpfix.unwrap(model) is inner
        flats = flat_parameters(model)
        assert sum(flat.numel() for flat in flats) < 0.51 * total
        assert [sum(flat._numels) for flat in flats if flat.requires_grad] == [trainable]
        seen = []

        def watch(module, args, output):
            seen.append(gathered_bytes(model))
            if output.requires_grad:
                output.register_hook(lambda grad: seen.append(gathered_bytes(model)))

        for each in blocks:
            each.down.register_forward_hook(watch)
        for _ in range(2):
            loss(model, rank).backward()
        head = 2 * (m.WIDTH + 1) * m.VOCAB
        assert len(seen) == 32 and max(seen) <= 4 * trainable + 2 * block + head + 128
        with torch.no_grad():
            loss(model, rank)
        assert gathered_bytes(model) == 0
        loss(model, rank)
        assert gathered_bytes(model) > 0
        fsdpfix.purge_fsdp(model)
        assert gathered_bytes(model) == 0

    run_ranks(rank)


@pytest.mark.stack
@pytest.mark.parametrize("use_orig_params", [True, False])
def test_fsdp1s_own_checkpoints_resume_exactly(use_orig_params):
    def fresh():
        model = apply_fsdp1(build(), {"use_orig_params": use_orig_params})
        return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)

    def step(model, optimizer, rank):
        loss(model, rank).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss(model, rank).item()

    def rank(rank):
        (model, optimizer), (other, other_optimizer) = fresh(), fresh()
        step(model, optimizer, rank)
        weights = model.state_dict()
        assert set(weights) == set(build().state_dict())
        other.load_state_dict(weights)
        state = optimizer.state_dict()
        if torch.__version__ >= (2, 4):  # before, FSDP1 gathers optimizer state only on CUDA
            whole = FSDP.optim_state_dict(model, optimizer)
            assert set(whole["state"]) == {name for name in weights if "lora_" in name}
            state = FSDP.optim_state_dict_to_load(other, other_optimizer, whole)
        other_optimizer.load_state_dict(copy.deepcopy(state))
        assert step(other, other_optimizer, rank) == step(model, optimizer, rank)

    run_ranks(rank)


@pytest.mark.extra
@pytest.mark.skipif(torch.__version__ < (2, 13) or BACKEND != "gloo", reason="seen there")
def test_plain_fsdp1_gathers_one_moment_over_the_other_on_cpu():
    def rank(rank):
        model = FSDP(torch.nn.Linear(4, 4), device_id=device(), use_orig_params=True)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        state = FSDP.optim_state_dict(model, optimizer)["state"]["weight"]
        assert state["exp_avg"].equal(state["exp_avg_sq"])

    run_ranks(rank)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 4), reason="needs DeviceMesh on CPU")
def test_sharded_state_dict_and_device_mesh():
    from torch.distributed.device_mesh import init_device_mesh

    def rank(rank):
        kwargs = {"device_mesh": init_device_mesh(device().type, (2,))}
        model, other = apply_fsdp1(build(), kwargs), apply_fsdp1(TABLE["lora"].build(), kwargs)
        assert loss(model).item() != loss(other).item()
        for each in model, other:
            FSDP.set_state_dict_type(each, StateDictType.SHARDED_STATE_DICT)
        other.load_state_dict(model.state_dict())
        assert loss(model).item() == loss(other).item()

    run_ranks(rank)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 4), reason="needs torch 2.4")
@pytest.mark.parametrize("use_orig_params", [True, False])
def test_distributed_checkpoints_state_dict(use_orig_params):
    from torch.distributed.checkpoint import state_dict as dcp

    def rank(rank):
        kwargs, options = {"use_orig_params": use_orig_params}, dcp.StateDictOptions(True)
        model, other = apply_fsdp1(build(), kwargs), apply_fsdp1(TABLE["lora"].build(), kwargs)
        state = dcp.get_model_state_dict(model, options=options)
        assert set(state) == set(build().state_dict())
        dcp.set_model_state_dict(other, state, options=options)
        assert loss(model).item() == loss(other).item()

    run_ranks(rank)


def test_generate_inside_summon_full_params_and_gradients_shown_there():
    def rank(rank):
        plain, model = build().to(device()), apply_fsdp1(build())
        options = {"input_ids": torch.tensor([[3, 4]], device=device()), "max_new_tokens": 3}
        for recurse in False, True:
            with FSDP.summon_full_params(model, recurse=recurse):
                assert torch.equal(model.generate(**options), plain.generate(**options))
        loss(model).backward()
        loss(plain).backward()
        with FSDP.summon_full_params(model, with_grads=True):
            grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
            for name, param in plain.named_parameters():
                if param.requires_grad:
                    torch.testing.assert_close(grads[name], param.grad)

    run_ranks(rank)


def test_param_init_fn_fills_a_meta_model_and_keeps_its_tie():
    def initialise(module):
        for name, param in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.randn(param.shape), param.requires_grad))

    def rank(rank):
        torch.manual_seed(rank)
        inner = m.Plain().to("meta")
        inner.head.weight = inner.embed.weight
        with pytest.raises(FsdpFixError, match=r"embed\.weight is on the meta device"):
            apply_fsdp1(inner)
        model = apply_fsdp1(inner, {"param_init_fn": initialise, "sync_module_states": True})
        state = model.state_dict()
        assert torch.equal(state["head.weight"], state["embed.weight"])
        return loss(model).item()

    first, second = run_ranks(rank)
    assert first == second


def test_the_listener_lasts_as_long_as_the_inner_model_and_no_longer():
    def rank(rank):
        inner = build("plain")
        listener = weakref.ref(apply_fsdp1(inner).fsdpfix_listener)
        gc.collect()
        trained = [param for param in inner.parameters() if param.requires_grad]
        with pytest.raises(FsdpFixError, match="outside the graph"):
            torch.autograd.grad(loss(inner), trained)
        assert listener() is not None
        unused = weakref.ref(apply_fsdp1(build("plain")).fsdpfix_listener)
        gc.collect()
        assert unused() is None

    run_ranks(rank)


def test_ignored_modules_stay_whole():
    def rank(rank):
        inner = build("plain")
        embed = inner.get_base_model().embed
        model = apply_fsdp1(inner, {"ignored_modules": [embed]})
        assert embed.weight.shape == (m.VOCAB, m.WIDTH)
        assert loss(model).item() == pytest.approx(loss(build("plain").to(device())).item())

    run_ranks(rank)


def test_ranks_outside_the_process_group_take_no_part():
    """Under gloo the ranks agree on the device first, which must not involve the others."""

    def rank(rank):
        group = torch.distributed.new_group([0, 1])
        if rank < 2:
            model = apply_fsdp1(build("plain"), {"process_group": group})
            alone = build("plain").to(device())
            assert loss(model, rank).item() == pytest.approx(loss(alone, rank).item())

    run_ranks(rank, 3, timeout=20)


def test_refusals_change_nothing():
    def rank(rank):
        inner = build("plain")
        for kwargs, message in [
            ({"mixed_presicion": 1}, "Did you mean 'mixed_precision'"),
            ({"mixed_precision": torch.bfloat16}, "Pass FSDP1's MixedPrecision"),
            ({"auto_wrap_policy": lambda *args: True}, "chooses the units itself"),
            ({"process_group": "world"}, "FSDP1 rejects these fsdp_kwargs"),
            ([], "Pass a dict"),
        ]:
            with pytest.raises(FsdpFixError, match=message):
                apply_fsdp1(inner, kwargs)
        with pytest.raises(FsdpFixError, match="models differ"):
            apply_fsdp1(m.Plain(depth=2 + rank))
        with pytest.raises(FsdpFixError, match="no forward"):
            apply_fsdp1(nn.ModuleList([nn.Linear(2, 2)]))
        assert not fsdp1.units(inner)
        model = apply_fsdp1(inner, {"auto_wrap_policy": fsdpfix.get_fsdp_wrap_policy(inner)})
        for call, message in [
            (lambda: apply_fsdp1(model), "already sharded"),
            (lambda: model.register_comm_hook(None, print), "would never run"),
            (inner.state_dict, "only this rank's flat shards"),
            (model.merge_and_unload, "only this rank's flat shards"),
        ]:
            with pytest.raises(FsdpFixError, match=message):
                call()
        inner.double()
        with pytest.raises(FsdpFixError, match="Cast the wrapper"):
            loss(model)

    run_ranks(rank)
    with pytest.raises(FsdpFixError, match="needs a process group"):
        apply_fsdp1(m.Plain())


def test_ranks_that_run_different_blocks_are_told():
    class Reversible(m.Plain):
        def hidden(self, input_ids, experts=None):
            x = self.embed(input_ids)
            for block in list(self.blocks)[:: self.direction]:
                x = block(x)
            return x

    def rank(rank):
        inner = Reversible()
        inner.direction = 1 - 2 * rank
        model = apply_fsdp1(m.lora(inner, ["up"]))
        with pytest.raises(FsdpFixError, match="gathered or trained different units"):
            loss(model).backward()
        assert all(param.grad is None for param in model.parameters())

    run_ranks(rank)


def test_a_param_init_fn_that_does_nothing_is_refused_on_every_rank():
    def rank(rank):
        with pytest.raises(FsdpFixError, match="param_init_fn left"):
            apply_fsdp1(m.Plain().to("meta"), {"param_init_fn": lambda module: None})

    run_ranks(rank, timeout=20)


@pytest.mark.parametrize("chosen", [None, 0])
def test_each_rank_takes_its_own_accelerator_unless_one_was_chosen(chosen):
    def rank(rank):
        taken = [] if chosen is None else [chosen]
        torch.xpu = SimpleNamespace(
            is_initialized=lambda: bool(taken),
            set_device=taken.append,
            device_count=lambda: 8,
            current_device=lambda: taken[-1] if taken else 0,
        )
        return current_device("xpu").index

    assert run_ranks(rank) == ([0, 1] if chosen is None else [0, 0])
