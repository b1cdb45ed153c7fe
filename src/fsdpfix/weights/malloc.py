"""Handing freed memory back to the system."""

import ctypes
import functools
import sys
from typing import Any


@functools.cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim() -> None:
    """Call between large temporary tensors on CPU.

    glibc keeps freed blocks of up to 32 MB, yet rarely reuses one for torch's next aligned request
    of the same size. Left alone, a stream of temporaries adds up to much of the model.
    """
    if malloc_trim := _malloc_trim():
        malloc_trim(0)
