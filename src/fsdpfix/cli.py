"""The `fsdpfix` command. `plan` and `check` each have a `command.py` with `examine`, which returns
a result and the facts that `--json` prints, and `show`, which prints them for a reader."""

import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Sequence

from .errors import FsdpFixError
from .hosts import run
from .tools import output
from .tools.parser import parser

__all__ = ["main"]
_LONGEST_MESSAGE = 700
_CLI_EXTRA = ("omegaconf", "rapidjson", "rich", "yaml")  # the modules that `fsdpfix[cli]` installs


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, 1 if a check fails, or 2 for bad input.

    `run` replaces this process, so it returns only if its command cannot start.
    """
    try:
        args = parser().parse_args(argv)
        if args.command == "run":
            return run.replace_process(args)
        if missing := [name for name in _CLI_EXTRA if not importlib.util.find_spec(name)]:
            raise FsdpFixError(
                f'{args.command} needs {", ".join(missing)}. Run: pip install "fsdpfix[cli]"'
            )
        command = importlib.import_module(f".tools.{args.command}.command", __package__)
        with warnings.catch_warnings(), output.stdout_to_stderr():
            if not sys.warnoptions:
                warnings.simplefilter("ignore")  # they are about weights, which are random here
            result, facts = command.examine(args)
        if args.json:
            print(json.dumps(facts, indent=2))
        else:
            command.show(result, facts)
        sys.stdout.flush()
    except FsdpFixError as error:
        text = output.printable(error)
        text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:400]} ... {text[-250:]}"
        print(f"fsdpfix: error: {text}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return 0 if facts.get("ok", True) else 1
