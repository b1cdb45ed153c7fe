"""The phases of a sharded model, and the events that take it from one to another."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from types import FrameType

from torch import nn

from ..compat import tensors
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
    (Phase.IDLE, Event.FORWARD_ENDS): Phase.IDLE,  # the pass failed to begin, or was aborted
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


@dataclass
class Forward:
    """The forward pass that is running."""

    root: object  # the hook or method call that began it, and that will end it
    builds_graph: bool
    generates: bool  # that call is one of `generate`
    start: int  # the sequence number of the first autograd node that it makes
    continues: bool  # it may use a tensor that an earlier pass made inside a block
    # Set for a method that tells no hook when it raises: its frame, and what then ends the pass.
    unguarded: tuple[FrameType | None, Callable[[], None]] | None = None


class PassState:
    """Where one model is in a training step."""

    def __init__(self) -> None:
        self.phase = Phase.IDLE
        self.in_backward = False
        self.forward: Forward | None = None
        self.root_is_unsharded = (
            False  # all of it, so a call inside this forward pass needs no hook
        )
        self.awaits_backward = False  # a graph was built, so what its backward needs stays cached
        self.thread: int | None = None  # that built the last graph
        self.unsharded_by_user: set[nn.Module] = set()  # by `unshard()`, since the last forward

    def advance(self, event: Event) -> None:
        if not isinstance(phase := TRANSITIONS.get((self.phase, event)), Phase):
            raise FsdpFixError(
                phase
                or f"{event.name} in the phase {self.phase.name}. Use a sharded model from one "
                "thread only."
            )
        self.phase = phase
        self.in_backward = phase in (Phase.BACKWARD, Phase.BACKWARD_IN_FORWARD)
        if phase is Phase.IDLE:
            self.forward, self.root_is_unsharded = None, False

    @property
    def in_pass(self) -> bool:
        """Whether a pass is running, so that a call of a module begins no new one."""
        if self.phase is Phase.BACKWARD:
            return tensors.in_backward()  # False if it has failed, and is not yet recovered
        if self.forward and self.forward.unguarded and not tensors.in_backward():
            frame, abort = self.forward.unguarded
            if all(running is not frame for running, _ in traceback.walk_stack(None)):
                abort()
        return self.phase in (Phase.FORWARD, Phase.BACKWARD_IN_FORWARD)

    @property
    def in_gathered(self) -> bool:
        return self.phase is Phase.GATHERED
