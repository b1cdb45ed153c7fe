"""`fsdpfix run`: exec a command, so that every Python process under it calls `patch()`."""

import argparse
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from ..errors import FsdpFixError
from ..planning.sizes import parse_compile, parse_replicate, parse_resident

_BOOT = str(Path(__file__).absolute().with_name("boot"))
_NOT_INSTALLED = (
    "fsdpfix run: this Python lacks the start-up file that `pip install` of fsdpfix adds, so a "
    "process that is started with its own PYTHONPATH goes without the patch."
)


def replace_process(args: argparse.Namespace) -> int:
    """Exec the command. This returns only if it cannot start, with the status a shell would
    give."""
    environment = _environment(args)
    command = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not command or not command[0]:
        raise FsdpFixError("run needs a command, as in `fsdpfix run -- torchrun train.py`.")
    with ExitStack() as undo:
        # Python ignores these two signals, and the command would inherit that through exec.
        for number in signal.SIGPIPE, signal.SIGXFSZ:
            undo.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            name = command[0] if command[0].isprintable() else ascii(command[0])[1:-1]
            print(f"fsdpfix: error: cannot run {name}: {error.strerror}.", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126


def _environment(args: argparse.Namespace) -> dict[str, str]:
    """The command's environment: the flags as variables, and `boot/` first on PYTHONPATH."""
    environment = dict(os.environ)
    if args.resident is not None:
        environment["FSDPFIX_RESIDENT"] = args.resident
    if args.replicate_adapters:
        environment["FSDPFIX_REPLICATE_ADAPTERS"] = "true"
    if args.compile is not None:
        environment["FSDPFIX_COMPILE"] = args.compile
    if args.quiet:
        environment["FSDPFIX_QUIET"] = "1"
    try:
        parse_resident(environment.get("FSDPFIX_RESIDENT"))
        parse_compile(environment.get("FSDPFIX_COMPILE"))
    except FsdpFixError as error:  # `--resident torchrun` takes the command for the flag's value
        raise FsdpFixError(f"{error} The command goes after `--`.") from None
    parse_replicate(environment.get("FSDPFIX_REPLICATE_ADAPTERS"))
    if os.pathsep in _BOOT:
        raise FsdpFixError(
            f"PYTHONPATH cannot hold {_BOOT}, which has a {os.pathsep!r}. Install fsdpfix in "
            "another folder, or call fsdpfix.patch() in the script."
        )
    environment["FSDPFIX_RUN"] = _BOOT  # `fsdpfix_run.pth` reads it, in case PYTHONPATH is reset
    if not any(Path(entry, "fsdpfix_run.pth").is_file() for entry in sys.path):
        print(_NOT_INSTALLED, file=sys.stderr)
    path = environment.get("PYTHONPATH")
    entries = path.split(os.pathsep) if path else []  # an empty entry means the current folder
    environment["PYTHONPATH"] = os.pathsep.join([_BOOT, *(e for e in entries if e != _BOOT)])
    return environment
