"""Unsharding one layer outside any pass, for a call such as PEFT's merge."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ..compat import modules, tensors
from ..distributed import consistency
from ..distributed.ranks import Ranks
from ..engine import rank_local
from ..errors import FsdpFixError
from ..quantization import fp8, shards


@contextmanager
def unsharded(layer: nn.Module, ranks: Ranks, wanted: Callable[[Tensor], bool]) -> Iterator[None]:
    """Put full tensors in place of the `wanted` parameters, and write them back afterwards."""
    rank_local.refresh()
    places = [place for place in modules.places(layer) if wanted(place[2])]
    try:
        for param in dict.fromkeys(place[2] for place in places):
            if tensors.is_dtensor(param):
                full = shards.full_parameter(param, ranks.device)
            else:  # an offloaded replicated one must be on the device with the rest
                full = nn.Parameter(param.detach().to(ranks.device), param.requires_grad)
            for table, name, _ in (place for place in places if place[2] is param):
                table[name] = full
        with fp8.shown_dequantized(layer):
            yield
        # Some initialisations change the base weight at random.
        shared = [
            table[name] for table, name, param in places if not rank_local.is_rank_local(param)
        ]
        consistency.start_from_first_rank(shared, ranks)
        for table, name, param in places:
            param.requires_grad_(param.requires_grad and table[name].requires_grad)
            if reason := shards.write(param, table[name]):
                raise FsdpFixError(
                    f"PEFT changed the {name} of a {type(layer).__name__}, and {reason}. Do that "
                    "on a model that is not sharded yet, and then call apply_fsdp2."
                )
    finally:
        for table, name, param in places:
            table[name] = param
