"""One rank of one check: start the device, join the group, run, and write the result down."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import traceback
from pathlib import Path

from .results import FAILED, NOT_RUN, PASSED, CannotRun, Failed, Result
from .table import Group


def run(target, device_type, group, rank, folder):
    # Imported here, so that a broken installation is reported like any other failure.
    import torch.distributed as dist

    from .devices import DEVICES

    check = pkgutil.resolve_name(target)
    device = DEVICES[device_type]()
    device.join(group, rank, folder)
    text = check(device)
    device.finish()
    if group is Group.SHARED:
        dist.barrier()  # the other rank's last collective may still need this one's sockets
    return text


def attempt(*arguments):
    try:
        return Result(PASSED, run(*arguments))
    except CannotRun as reason:
        return Result(NOT_RUN, str(reason))
    except Exception as error:
        traceback.print_exc()
        text = str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
        return Result(FAILED, " ".join(text.split())[:400])


def main(target, device_type, group, rank, folder):
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # to show where a hang was
    result = attempt(target, device_type, Group(group), int(rank), folder)
    draft = Path(folder, f"rank{rank}.draft")
    draft.write_text(json.dumps(result))
    draft.replace(draft.with_suffix(".json"))
    os._exit(0 if result.is_fine else 1)  # a normal exit would wait for collectives in flight


if __name__ == "__main__":
    main(*sys.argv[1:])
