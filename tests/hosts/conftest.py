import os

import pytest

import fsdpfix

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
REQUIRED = bool(os.environ.get("FSDPFIX_HOSTS_REQUIRED"))  # set by .ci/hosts


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    fsdpfix.unpatch()


def _fail_if_skipped(report):
    if REQUIRED and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a host's test was skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))
