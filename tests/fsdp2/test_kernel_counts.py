"""Operators in a step. On a device each is a kernel launch, which a short step waits for."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from harness import device, needs_fsdp2, run_ranks
from scenarios import models as m
from torch.utils._python_dispatch import TorchDispatchMode

import fsdpfix
from fsdpfix.compat import fsdp2

from .alike import whole

pytestmark = [needs_fsdp2, pytest.mark.stack]
EVERY_LAYER = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"
NO_KERNEL = "empty", "_lazy_clone", "_local_scalar_dense", "promote_types"


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "from_local") for kind in types):
            return NotImplemented  # let DTensor turn the call into plain ones first
        name = func.overloadpacket.__name__
        if func.namespace == "aten" and not (func.is_view or name.startswith(NO_KERNEL)):
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


def sharded(targets=EVERY_LAYER, base=torch.bfloat16, blocks=2, **options):
    torch.manual_seed(0)
    model = m.lora(m.llama(num_hidden_layers=blocks).to(base), targets).to(device())
    policy = fsdp2.api().MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return fsdpfix.apply_fsdp2(model, {"mp_policy": policy}, **options)


def accumulate(model, count, syncs=False, rank=0):
    model.zero_grad()
    for number in range(count):
        ids = torch.arange(4, device=device())[None] + 4 * number + rank
        with nullcontext() if syncs or number == count - 1 else model.no_sync():
            model(input_ids=ids, labels=ids).loss.backward()


def kernels(action, *args):
    action(*args)
    with Kernels() as mode:
        action(*args)
    return mode.counts.total()


@pytest.mark.device
@pytest.mark.parametrize("replicate", [False, True])
def test_accumulating_without_sync_sums_in_float32(replicate):
    def rank(number):
        model, found = sharded(replicate_adapters=replicate), []
        for syncs in True, False:
            accumulate(model, 4, syncs, number)
            found.append([whole(p.grad) for p in model.parameters() if p.requires_grad])
        return found

    synced, unsynced = run_ranks(rank)[0]
    assert all(grad.any() for grad in synced)
    torch.testing.assert_close(unsynced, synced, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("replicate", [False, True])
def test_accumulating_without_sync_adds_no_kernel_for_each_adapter(replicate):
    def rank(_):
        added = []
        for targets in ["q_proj"], EVERY_LAYER:
            model = sharded(targets, replicate_adapters=replicate)
            inner = fsdp2.groups_of(model)[0].fsdp_params[0] if not replicate else None
            if inner and "unsharded_accumulated_grad" not in vars(inner):
                return None  # this torch leaves the sums to autograd
            added.append(kernels(accumulate, model, 4) - 4 * kernels(accumulate, model, 1))
            if not replicate:  # FSDP2 adds each reduced gradient to `.grad`, once a step
                added[-1] -= sum(param.requires_grad for param in model.parameters())
        return added

    if (added := run_ranks(rank)[0]) is None:
        pytest.skip("this torch casts and adds the gradients in autograd")
    few, many = added
    assert many <= few


def test_a_policy_casts_a_block_in_one_kernel():
    def rank(_):
        return [
            kernels(accumulate, sharded(base=torch.float32, blocks=blocks), 1)
            - kernels(accumulate, sharded(blocks=blocks), 1)
            for blocks in (2, 3)
        ]

    two, three = run_ranks(rank)[0]
    assert three - two == 2  # one more block, in the forward and in the backward pass


def test_clipping_bfloat16_gradients_takes_no_kernel_for_each():
    def count(number):
        params = [torch.ones(3, dtype=torch.bfloat16, requires_grad=True) for _ in range(number)]
        for param in params:
            param.grad = torch.ones_like(param)
        return kernels(fsdpfix.clip_grad_norm_, params, 1.0)

    assert count(2) == count(20)
