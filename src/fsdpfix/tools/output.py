"""Printing the commands' results.

Text that comes from a model or a file is printed literally, never as rich markup or a terminal
control code. rich is imported where it is used, because errors are printed through this module even
when it is not installed.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any


def printable(text: object) -> str:
    """`text` on one line, with control characters spelled out."""
    line = " ".join(str(text).split())
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def _console() -> Any:
    from rich.console import Console

    # A pipe has no width, so nothing is wrapped or cut.
    terminal = sys.stdout.isatty()
    return Console(force_terminal=terminal, width=None if terminal else 10_000, highlight=False)


def say(text: object = "", style: str = "") -> None:
    from rich.text import Text

    _console().print(Text(printable(text), style), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[int]) -> None:
    """Print a table. The columns at the positions in `numbers` are set to the right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    console = _console()
    lines = box.SIMPLE_HEAD if console.is_terminal else None
    grid = Table(box=lines, pad_edge=False, show_edge=False)
    for at, header in enumerate(headers):
        grid.add_column(Text(header), justify="right" if at in numbers else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    with console.capture() as captured:
        console.print(grid)
    print("", *(line.rstrip() for line in captured.get().splitlines()), sep="\n")


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send whatever libraries and child processes print to stderr, so that stdout holds only the
    result, which may be JSON."""
    sys.stdout.flush()
    with ExitStack() as undo, redirect_stdout(sys.stderr):
        with suppress(OSError):
            undo.callback(os.close, saved := os.dup(1))
            undo.callback(os.dup2, saved, 1)
            os.dup2(2, 1)
        yield
