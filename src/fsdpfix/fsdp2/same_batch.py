"""The ranks that cut a layer must be given one batch, and draw the same random numbers.

Otherwise they add up parts of different results, and nothing fails.
"""

import zlib

import torch
from torch import Tensor

from ..common.arguments import Arguments
from ..compat import tensors, watching
from ..distributed.ranks import Ranks
from ..errors import FsdpFixError
from .layout import Layout

_EARLY = 4  # calls in which inputs on a device are read too, which waits for it
_ONE = 2**20
_NOTHING = -(2**62)


class SameBatch:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._calls = layout, 0

    def check(self, call: Arguments, *, in_gathered: bool) -> None:
        """One all-reduce on the host. Inside `gathered`, only this batch's ranks take part."""
        layout, peers = self._layout, self._layout.same_batch
        if peers is None or peers.simulated or tensors.is_capturing(peers.device):
            return
        self._calls += 1
        found = [each for each in call.tensors() if watching.is_readable(each)]
        read = found if self._calls <= _EARLY else [each for each in found if each.is_cpu]
        exact = [each for each in read if not each.is_floating_point()]
        digest = repr(([each.shape for each in found], watching.checksums(exact)))
        state = _random_state(peers.device)
        own = [zlib.crc32(digest.encode()), _sample(read), zlib.crc32(bytes(state.tolist()))]
        batches = peers if in_gathered else Ranks.of_mesh(layout.mesh)
        count, at = (1, 0) if in_gathered else (batches.size, batches.position)
        values = [_NOTHING] * 6 * count
        values[6 * at : 6 * at + 6] = *own, *(-each for each in own)
        values = (peers if in_gathered else layout.ranks).maximum(values)
        spreads = [
            [values[i + k] + values[i + k + 3] for k in range(3)] for i in range(0, 6 * count, 6)
        ]
        if any(digests or samples > _ONE // 1000 for digests, samples, _ in spreads):
            raise FsdpFixError(
                f"The {peers.size} ranks of a tensor-parallel group were given different batches. "
                "Give them the same one: divide the data by the rank in FSDP's mesh, which is "
                "usually rank // tp_size."
            )
        if spreads[at][2]:
            _set_random_state(peers.broadcast(state).cpu(), peers.device)


def _sample(found: list[Tensor]) -> int:
    """Floats that each rank has computed for itself may be rounded differently."""
    heads = [
        each.detach().flatten()[:256].float().cpu() for each in found if each.is_floating_point()
    ]
    values = torch.cat([torch.zeros(1, device="cpu"), *heads]).nan_to_num(0, 0, 0).double()
    return round(_ONE * (values.sum() / values.abs().sum()).nan_to_num(0).item())


def _random_state(device: torch.device) -> Tensor:
    return (torch if device.type == "cpu" else getattr(torch, device.type)).get_rng_state()


def _set_random_state(state: Tensor, device: torch.device) -> None:
    (torch if device.type == "cpu" else getattr(torch, device.type)).set_rng_state(state)
