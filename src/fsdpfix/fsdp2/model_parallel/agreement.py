"""Checking what the ranks that compute a layer together must have alike, as torch does not.

The ranks of a tensor-parallel group need one batch and the same random numbers, and must end up
with the same gradient for a weight that they do not split. The ranks that exchange tokens for
their experts need the same adapters active.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import autograd, modules, tensors, watching
from ...distributed.ranks import Ranks
from ...engine.arguments import Arguments
from ...errors import FsdpFixError
from ..set_aside import SetAside
from .mesh_info import MeshInfo

_EARLY = 4  # values on a device are compared only this many times, since each time waits for it
_SAMPLES = 1024  # of a tensor's elements
_ONE = 2**20  # the ranks exchange integers, so fractions are in units of 1 / _ONE
_TOLERANCE = _ONE // 50  # what each rank has computed for itself may be rounded differently
_NOTHING = -(2**62)  # never the maximum
_PARTIAL = (
    "The gradient of {} differs between the ranks of a tensor-parallel group. It is not split, but "
    "its input is, so each rank has only a part of the sum. Make it a replicated DTensor, as "
    "SequenceParallel does, or all-reduce the gradient over that group."
)


class Agreement:
    """`experts` are the units that have a mesh of their own."""

    def __init__(self, model: nn.Module, mesh_info: MeshInfo, experts: Sequence[nn.Module]) -> None:
        self._model, self._mesh_info, self._counts = model, mesh_info, Counter[str]()
        self._peers = None if mesh_info.ranks.simulated else mesh_info.same_batch
        self._experts = experts if mesh_info.exchanges_tokens else ()

    def _is_early(self, what: str) -> bool:
        self._counts[what] += 1
        return self._counts[what] <= _EARLY

    def before_forward(self, call: Arguments, *, in_gathered: bool) -> None:
        """Compare adapters and inputs. Inside `gathered`, ranks with other batches may skip it."""
        ranks = self._mesh_info.ranks
        if not ranks.is_model_parallel or tensors.is_capturing(ranks.device):
            return
        if states := [
            state for unit in self._experts for state in _adapter_states(modules.peel(unit))
        ]:
            digest = zlib.crc32(repr(states).encode())
            if ranks.maximum([digest, -digest]) != [digest, -digest]:
                raise FsdpFixError(
                    "The ranks have different adapters active, merged or scaled on expert-parallel "
                    "experts, which compute other ranks' tokens too. Switch adapters on every rank."
                )
        if self._peers is not None:
            self._compare_inputs(self._peers, call, in_gathered)

    def _compare_inputs(self, peers: Ranks, call: Arguments, alone: bool) -> None:
        found = [each for each in call.tensors() if watching.is_readable(each)]
        read = found if self._is_early("inputs") else [each for each in found if each.is_cpu]
        floats = [each for each in read if each.is_floating_point()]
        exact = watching.checksums([each for each in read if not each.is_floating_point()])
        digest = zlib.crc32(repr(([each.shape for each in found], exact)).encode())
        state = _generators(peers.device).get_rng_state()
        own = [zlib.crc32(bytes(state.tolist())), digest, *_summary(floats)]
        spreads, at = self._spreads(own, peers if alone else None)
        if any(each[1] or max(each[2:]) > _TOLERANCE for each in spreads):
            raise FsdpFixError(
                f"The {peers.size} ranks that share a layer were given different batches. Give "
                "them the same one: divide the data by the rank in FSDP's mesh, which is usually "
                "rank // tp_size. Pass an input that is split on purpose as a DTensor. If they "
                "only share out experts, pass a mesh of one axis over all the ranks."
            )
        if spreads[at][0]:
            _generators(peers.device).set_rng_state(peers.broadcast(state).cpu())

    def _spreads(self, own: list[int], alone: Ranks | None = None) -> tuple[list[list[int]], int]:
        """For each batch, how far its ranks are apart in each value; and which is this rank's."""
        batches, width = Ranks.of_mesh(self._mesh_info.mesh), len(own)
        count, at = (1, 0) if alone else (batches.size, batches.position)
        table = torch.full((count, 2, width), _NOTHING, device="cpu")
        table[at] = table.new_tensor([own, [-each for each in own]])
        found = (alone or self._mesh_info.ranks).maximum(table.flatten().tolist())
        return table.new_tensor(found).view_as(table).sum(1).tolist(), at

    def before_step(self, shards: Iterable[Any]) -> None:
        """Refuse a partial gradient. A loop that sums those by itself has done so by now."""
        if self._peers is not None and self._is_early("steps"):
            full = [shard for shard in shards if self._mesh_info.split(shard) is None]
            if name := self._first_that_differs(full, [shard.grad for shard in full]):
                raise FsdpFixError(_PARTIAL.format(name))

    def before_averaging(
        self, params: Sequence[Tensor], grads: Sequence[Tensor | None], aside: SetAside | None
    ) -> None:
        """Replicated gradients are averaged over all ranks, so this is the last chance to tell. One
        that has a hook may be summed there."""
        if self._peers is not None and params and self._is_early("averages"):
            has_hook = aside.has_hook_on if aside else autograd.has_hooks
            plain = [None if has_hook(p) else g for p, g in zip(params, grads, strict=True)]
            if name := self._first_that_differs(params, plain):
                raise FsdpFixError(
                    f"{_PARTIAL.format(name)} A replicated parameter needs that in a gradient "
                    "hook, or else replicate_adapters=False."
                )

    def _first_that_differs(self, params: Sequence[Tensor], grads: Sequence[Any]) -> str | None:
        """The name of a parameter whose gradient differs within a tensor-parallel group.

        One that is tiny beside the others is mostly rounding, and is left out.
        """
        own = [_summary([] if grad is None else [tensors.local(grad)]) for grad in grads]
        if not own:
            return None
        floor = max(size for _, size in own) - round(_ONE * math.log(100))
        own = [each if each[1] >= floor else [_NOTHING] * 2 for each in own]
        spreads, _ = self._spreads([each for pair in own for each in pair])
        widest = [max(column) for column in zip(*spreads, strict=True)]
        pairs = zip(params, widest[::2], widest[1::2], strict=True)
        found = {id(param) for param, *gaps in pairs if 5 * _TOLERANCE < max(gaps) < -_NOTHING // 2}
        return next((name for name, p in self._model.named_parameters() if id(p) in found), None)


def _adapter_states(layer: Any) -> Iterator[Any]:
    while "base_layer" in modules.own_children(layer):
        active = () if layer.disable_adapters else layer.active_adapters
        yield [(name, layer.scaling.get(name)) for name in active], layer.merged_adapters
        layer = layer.base_layer


def _summary(found: Sequence[Tensor]) -> list[int]:
    """Two numbers that rounding barely moves: a projection of a sample of the tensors' elements,
    and the logarithm of that sample's norm."""
    parts = [torch.zeros(1, device="cpu")]
    for each in (each for each in found if each.numel() and each.layout is torch.strided):
        step = each.numel() // _SAMPLES | 1  # odd, or it might find one column alone
        at = torch.arange(0, each.numel(), step, device=each.device)
        parts.append(each.detach().take(at).float().cpu())
    values = torch.cat(parts).nan_to_num(0, 0, 0).double()
    values = values.where(values.abs() < 1e9, 0)  # an attention mask would drown the rest
    signs = torch.arange(len(values), dtype=values.dtype, device="cpu").square().cos().sign()
    size = values.norm().item() + 1e-30
    return [round(_ONE * values.dot(signs).item() / size), round(_ONE * math.log(size))]


def _generators(device: torch.device) -> Any:
    return torch if device.type == "cpu" else getattr(torch, device.type)
