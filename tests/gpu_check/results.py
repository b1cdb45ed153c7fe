"""How a check can end, and the verdict on them all."""

from typing import NamedTuple

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "NOT RUN"
MEASURED = "measured"  # a figure with no limit to meet, so it is not counted as passed
EXIT_STATUS = {"PASS": 0, "FAIL": 1, "INCOMPLETE": 3}  # argparse takes 2


class Result(NamedTuple):
    status: str
    text: str

    @property
    def is_fine(self):
        return self.status in (PASSED, MEASURED)


class Failed(Exception):
    """fsdpfix did not do what it should."""


class CannotRun(Exception):
    """This machine cannot answer the check's question."""


def require(condition, complaint):
    """An `assert` that `python -O` does not remove."""
    if not condition:
        raise Failed(complaint)


def verdict(results):
    statuses = {result.status for result in results}
    if FAILED in statuses:
        return "FAIL"
    return "PASS" if PASSED in statuses and NOT_RUN not in statuses else "INCOMPLETE"
