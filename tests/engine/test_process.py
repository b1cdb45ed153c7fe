"""What fsdpfix changes in the process touches only its own tensors, and goes with the model."""

import copy
import gc
from functools import partialmethod

import pytest
import torch
from harness import BACKEND, RankError, device, needs_fsdp2, run_ranks
from scenarios import models as m
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

import fsdpfix
from fsdpfix.compat import autograd, fsdp2, tensors
from fsdpfix.engine import optimizer_hook

pytestmark = [needs_fsdp2, pytest.mark.device]


def changes():
    engine = torch.autograd.Variable._execution_engine
    handlers = tensors.dtensor_api().DTensor._op_dispatcher._custom_op_handlers
    return {
        "engine": type(engine) is not torch._C._ImperativeEngine,
        "setter": "data" in vars(tensors.dtensor_api().DTensor),
        "attributes": "requires_grad" in vars(nn.Parameter),
        "ndim": "ndim" in vars(nn.Parameter),
        "kernels": hasattr(torch._foreach_zero_, "__wrapped__"),
        "scaler": isinstance(vars(autograd.grad_scaler())["_unscale_grads_"], partialmethod),
        "hook": bool(_global_optimizer_pre_hooks),
        "copy": torch.ops.aten._foreach_copy_.default in handlers,
    }


def changed():
    return sorted(name for name, is_changed in changes().items() if is_changed)


def step(model):
    ids = torch.ones(1, 4, dtype=torch.long, device=device())
    model(ids, ids).backward()


def release_last_graph():
    # Autograd's device thread may still hold it. The thread lets go before it runs another.
    torch.ones((), device=device(), requires_grad=True).exp().backward()


def collect():
    release_last_graph()
    gc.collect()


@pytest.mark.parametrize("resident", [False, True])
def test_every_change_ends_with_the_last_model(resident):
    def rank(_):
        first, second = (
            fsdpfix.apply_fsdp2(m.lora(m.Plain(), ["up"]), resident=resident) for _ in range(2)
        )
        step(first)
        with fsdpfix.gathered(first):
            pass
        del first
        collect()
        assert changed() == sorted(changes().keys() - {"ndim"})
        step(second)
        del second
        collect()
        assert changed() == []

    run_ranks(rank)


def test_fsdp1_changes_end_too():
    def rank(_):
        model = fsdpfix.apply_fsdp1(m.lora(m.Plain(), ["up"]))
        step(model)
        with fsdpfix.gathered(model):
            pass
        assert changed() == ["attributes", "engine", "hook", "kernels", "ndim", "scaler"]
        del model
        collect()
        assert changed() == []

    run_ranks(rank)


class Counting(torch.optim.SGD):
    """It writes to its groups and to itself, as schedule-free optimizers do."""

    def step(self, closure=None):
        self.steps = vars(self).get("steps", 0) + 1
        for group in self.param_groups:
            group["lr"] *= 0.5
            group.setdefault("count", torch.zeros(())).add_(1)
        return super().step(closure)


def mixed(shard):
    torch.manual_seed(0)
    model = shard(nn.Linear(4, 4).to(device()))
    model.late = nn.Parameter(torch.ones(4, device=device()))
    return model


def backward(model):
    (model(torch.ones(4, device=device())) * model.late).sum().backward()


@pytest.mark.stack
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (torch.optim.AdamW, {"foreach": True}),  # the default on a GPU
        (torch.optim.AdamW, {}),
        (Counting, {"foreach": True, "lr": 0.1, "momentum": 0.9}),
    ],
)
def test_an_optimizer_takes_sharded_and_replicated_parameters_and_keeps_its_settings(cls, options):
    def train(shard):
        model = mixed(shard)
        optimizer = cls(model.parameters(), **options)

        def closure():
            optimizer.param_groups[0]["lr"] *= 3  # the step must see it
            backward(model)

        backward(model)
        optimizer.step()
        optimizer.step(closure)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        values = [
            tensors.full_tensor(p) if tensors.is_dtensor(p) else p for p in model.parameters()
        ]
        return values, (optimizer.state_dict()["param_groups"], vars(optimizer).get("steps"))

    def rank(_):
        (ours, our_settings), (theirs, settings) = train(fsdpfix.apply_fsdp2), train(lambda x: x)
        torch.testing.assert_close(ours, theirs)
        assert our_settings == settings

    run_ranks(rank)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="fused kernels for CPU shards")
@pytest.mark.parametrize(
    ("kind", "kernel"), [("foreach", "_foreach_addcdiv_"), ("fused", "_fused_adamw_")]
)
def test_the_kernels_that_the_user_chose_run_on_both_kinds(kind, kernel):
    def rank(_):
        model, calls, original = mixed(fsdpfix.apply_fsdp2), [], getattr(torch, kernel)
        plain = copy.deepcopy(model.late)
        backward(model)
        plain.grad = model.late.grad.clone()
        torch.optim.AdamW([plain]).step()

        def counted(params, *args, **kwargs):
            calls.append(len(params))
            return original(params, *args, **kwargs)

        setattr(torch, kernel, counted)
        torch.optim.AdamW(model.parameters(), **{kind: True}).step()
        torch.testing.assert_close(model.late, plain)
        return calls

    assert run_ranks(rank, backend="gloo") == [[2, 1]] * 2  # the shards, then the rest


@pytest.mark.skipif(BACKEND != "gloo", reason="a scaler for the CPU")
@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_takes_sharded_and_replicated_parameters_and_skips_on_every_rank(fused):
    def train(shard, rank):
        model, scaler = mixed(shard), torch.amp.GradScaler("cpu", init_scale=256)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused)
        for step in range(3):
            scaler.scale((model(torch.ones(4)) * model.late).sum()).backward()
            if step == 1 and rank == 1:
                tensors.local(model.weight.grad)[0, 0] = torch.inf
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert scaler.get_scale() == 128
        return [tensors.full_tensor(p) if tensors.is_dtensor(p) else p for p in model.parameters()]

    def rank(r):
        torch.testing.assert_close(train(fsdpfix.apply_fsdp2, r), train(lambda model: model, 1))

    with pytest.raises(RankError, match=r"got mixed torch\.Tensor and DTensor"):
        run_ranks(lambda r: train(fsdp2.api().fully_shard, r))
    run_ranks(rank)


def test_beside_another_global_hook_ours_stays_and_is_not_added_again():
    def rank(_):
        register_optimizer_step_pre_hook(lambda *args: [gc.collect(), None][1])
        gc.disable()
        for _ in range(2):
            backward(mixed(fsdpfix.apply_fsdp2))
            release_last_graph()
            torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()  # the model is collected in it
        return len(_global_optimizer_pre_hooks), changed()

    assert run_ranks(rank) == [(2, ["hook"])] * 2


def test_two_gathered_fsdp1_models_may_share_a_replicated_parameter():
    def rank(_):
        models, scale = [m.Plain(), m.Plain()], nn.Parameter(torch.ones((), device=device()))
        models[0].scale = models[1].scale = scale
        first, second = map(fsdpfix.apply_fsdp1, models)
        with fsdpfix.gathered(first), fsdpfix.gathered(second):
            pass
        assert not optimizer_hook.HOOK.is_kept_for(scale)

    run_ranks(rank)


def test_other_dtensors_are_left_alone():
    def rank(_):
        model = mixed(fsdpfix.apply_fsdp2)
        backward(model)
        api = tensors.dtensor_api()
        zeros = torch.zeros(4, device=device())
        other = nn.Parameter(api.distribute_tensor(zeros, model.bias.device_mesh, [api.Shard(0)]))
        local = tensors.local(other)
        other.data = other.detach() + 1
        assert tensors.local(other) is local  # as in stock torch
        plain = nn.Parameter(zeros)
        other.grad, plain.grad = torch.ones_like(other), torch.ones_like(plain)
        with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
            torch.optim.SGD([other, plain], foreach=True).step()

    run_ranks(rank)
