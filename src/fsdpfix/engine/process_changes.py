"""Every change that a sharded model makes to torch for the whole process."""

from ..compat import dtensor
from . import backward, copies, data_assignment, foreach, optimizer_hook
from .process import Patch

_FOR_ANY_MODEL = backward.ENGINE, optimizer_hook.HOOK, copies.ATTRIBUTES, foreach.KERNELS
_FOR_DTENSORS = Patch(dtensor.fill_gaps), data_assignment.SETTER


def keep_for(listener: object, *, dtensors: bool) -> None:
    """Keep the changes until `listener` is collected. It is one sharded model's
    `backward.Listener` and `optimizer_hook.Trained`. `dtensors` is whether its shards are those."""
    for patch in (*_FOR_ANY_MODEL, *(_FOR_DTENSORS if dtensors else ())):
        patch.keep_for(listener)
