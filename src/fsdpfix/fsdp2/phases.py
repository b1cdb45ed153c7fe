"""The phases of a sharded model, and the events that take it from one to another."""

from enum import Enum, auto

from ..errors import BACKWARD_IN_GATHERED, FsdpFixError


class Phase(Enum):
    IDLE = auto()  # the modules hold their shards
    FORWARD = auto()
    BACKWARD = auto()  # a recomputation belongs to it
    BACKWARD_IN_FORWARD = auto()  # the forward pass takes a gradient of its own
    GATHERED = auto()  # calls in it are no events, so threads may generate side by side


class Event(Enum):
    FORWARD_BEGINS = auto()  # the outermost hooked call; those inside it are no events
    FORWARD_ENDS = auto()  # it returns or raises
    BACKWARD_BEGINS = auto()  # the first gradient arrives
    BACKWARD_ENDS = auto()  # autograd's final callback
    BACKWARD_FAILS = auto()
    ENTER_GATHERED = auto()
    EXIT_GATHERED = auto()


_GATHERED_IN_PASS = (
    "gathered() was entered in the middle of the model's own forward or backward pass. "
    "Put it around the outermost call."
)

# The next phase, or the message of a refusal.
TRANSITIONS: dict[tuple[Phase, Event], Phase | str] = {
    (Phase.IDLE, Event.FORWARD_BEGINS): Phase.FORWARD,
    (Phase.IDLE, Event.FORWARD_ENDS): Phase.IDLE,  # it failed to begin, or was already cleaned up
    (Phase.IDLE, Event.BACKWARD_BEGINS): Phase.BACKWARD,
    (Phase.IDLE, Event.ENTER_GATHERED): Phase.GATHERED,
    (Phase.FORWARD, Event.FORWARD_ENDS): Phase.IDLE,
    (Phase.FORWARD, Event.BACKWARD_BEGINS): Phase.BACKWARD_IN_FORWARD,
    (Phase.FORWARD, Event.ENTER_GATHERED): _GATHERED_IN_PASS,
    (Phase.BACKWARD, Event.BACKWARD_ENDS): Phase.IDLE,
    (Phase.BACKWARD, Event.BACKWARD_FAILS): Phase.IDLE,
    (Phase.BACKWARD, Event.ENTER_GATHERED): _GATHERED_IN_PASS,
    (Phase.BACKWARD_IN_FORWARD, Event.BACKWARD_ENDS): Phase.FORWARD,
    (Phase.BACKWARD_IN_FORWARD, Event.BACKWARD_FAILS): Phase.IDLE,
    (Phase.BACKWARD_IN_FORWARD, Event.ENTER_GATHERED): _GATHERED_IN_PASS,
    (Phase.GATHERED, Event.BACKWARD_BEGINS): BACKWARD_IN_GATHERED,
    (Phase.GATHERED, Event.EXIT_GATHERED): Phase.IDLE,
}


def after(phase: Phase, event: Event) -> Phase:
    unknown = f"{event.name} in the phase {phase.name}. Use a sharded model from one thread only."
    if isinstance(result := TRANSITIONS.get((phase, event), unknown), str):
        raise FsdpFixError(result)
    return result
