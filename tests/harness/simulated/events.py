"""What the device reports, and where in the Python code each thing happened."""

import ctypes
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

HAZARDS = ("race", "reuse")
KINDS = ("sync", "comm", *HAZARDS)
_SHOWN = ("/fsdpfix/", "/fsdp/", "/transformers/", "/accelerate/", "/tests/", "/examples/")


class Event(NamedTuple):
    """One of:

    - "sync": the host waited for the device. The text says why.
    - "comm": a collective. The text is "NAME@STREAM BYTES", where stream 0 is the compute stream.
    - "race": two streams used one storage in no fixed order, and at least one of them wrote.
    - "reuse": memory was freed, and could be handed out again, while another stream used it.
    """

    kind: str
    text: str
    where: str  # "file:line < its caller < ..."


_log = []
_log_lock = threading.Lock()  # autograd's thread reports too


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def report(kind, text):
    kind = kind.decode()
    event = Event(kind, text.decode(), _where(sys._getframe(), 6 if kind in HAZARDS else 3))
    with _log_lock:
        _log.append(event)


def _where(frame, depth):
    found = []
    while (frame := frame.f_back) and len(found) < depth:
        path = frame.f_code.co_filename
        if any(part in path for part in _SHOWN):
            found.append(f"{Path(path).name}:{frame.f_lineno}")
    return " < ".join(found)


def take(*kinds):
    """The events of these kinds since they were last taken, in order."""
    if not kinds or not set(kinds) <= set(KINDS):
        raise ValueError(f"expected some of {KINDS}, not {kinds}")
    with _log_lock:
        found = [event for event in _log if event.kind in kinds]
        _log[:] = [event for event in _log if event.kind not in kinds]
    return found


def require_no_hazard():
    """Fail if there was a race or an early reuse that nobody has taken."""
    if hazards := Counter(take(*HAZARDS)):
        lines = [f"{n} x {e.kind}: {e.text}, at {e.where}" for e, n in list(hazards.items())[:10]]
        raise AssertionError("\n  ".join([f"hazards on the device: {hazards.total()}", *lines]))
