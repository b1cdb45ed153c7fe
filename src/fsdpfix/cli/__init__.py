"""The `fsdpfix` command."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from ..errors import FsdpFixError
from .options import parser
from .output import printable

__all__ = ["main"]
_LONGEST_MESSAGE = 700


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0, 1 if a check fails, or 2 for bad input."""
    try:
        args = parser().parse_args(argv)
        with warnings.catch_warnings():
            if not sys.warnoptions:
                warnings.simplefilter("ignore")  # they concern weights, and these are made up
            status = importlib.import_module(f".{args.command}", __name__).run(args)
        sys.stdout.flush()
    except FsdpFixError as error:
        text = printable(error)
        text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:400]} ... {text[-250:]}"
        print(f"fsdpfix: error: {text}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status
