"""Check fsdpfix on one GPU, and print a verdict. CUDA_VISIBLE_DEVICES chooses the GPU."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from .launch import run_check
from .results import EXIT_STATUS, FAILED, NOT_RUN, Result, verdict
from .table import CHECKS, PROBE

SHARE_OF_ONE_CHECK = 1 / 3  # of the time, so that one hang leaves time for the other checks


def parse_arguments(argv, checks):
    parser = argparse.ArgumentParser("scripts/check-gpu.sh", description=__doc__)
    add, names = parser.add_argument, [check.name for check in checks]
    add("--device", choices=["cuda", "sim"], default="cuda", help="sim: the simulated device")
    add("--only", nargs="+", choices=names, default=names, help="run just these checks")
    add("--seconds", type=float, default=570, help="the limit for all checks; one gets a third")
    args = parser.parse_args(argv)
    if not 0 < args.seconds < float("inf"):
        parser.error("--seconds must be a positive number")
    return args


def run_all(checks, device, seconds, logs):
    """Print each result as it comes, and return them. With no device, that is the only one."""
    deadline, limit = time.monotonic() + seconds, seconds * SHARE_OF_ONE_CHECK

    def run(check):
        start = time.monotonic()
        left = deadline - start
        result = run_check(check, device, min(limit, left), logs / check.name) if left > 0 else None
        if result is None and left < limit:
            result = Result(NOT_RUN, "no time was left; raise --seconds")
        result = result or Result(FAILED, f"it hung, or needs more than {limit:.0f} s")
        took = time.monotonic() - start
        status = "found" if check is PROBE and result.is_fine else result.status
        print(f"{check.name:<9}{status:<9}{took:4.0f} s  {result.text}", flush=True)
        return result

    probe = run(PROBE)
    return [run(check) for check in checks] if probe.is_fine else [probe]


def main(argv=None, checks=CHECKS):
    args = parse_arguments(argv, checks)
    chosen = [check for check in checks if check.name in args.only]
    logs = Path(tempfile.mkdtemp(prefix="fsdpfix-gpu-check-"))
    results = run_all(chosen, args.device, args.seconds, logs)
    if all(result.is_fine for result in results):
        shutil.rmtree(logs)
    else:
        print(f"Each rank's output is in {logs}")

    counts = Counter(result.status.lower() for result in results)
    notes = [f"{count} {status}" for status, count in counts.items()]
    if len(chosen) < len(checks):
        notes.append(f"{len(checks) - len(chosen)} left out")
    where = " on the simulated device, not on a GPU" if args.device == "sim" else ""
    print(f"Verdict: {verdict(results)}{where} ({', '.join(notes)})")
    return EXIT_STATUS[verdict(results)]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # ends the ranks
    sys.exit(main())
