"""Handing freed memory back to the system."""

import ctypes
import sys

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def trim() -> None:
    """Call between large temporary tensors on CPU.

    glibc keeps freed blocks of up to 32 MB, yet rarely reuses one for torch's next aligned request
    of the same size. Left alone, a stream of temporaries adds up to much of the model.
    """
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)
