"""Comparing a sharded run on local ranks with one unsharded process."""

from .report import Gap, Report
from .verification import verify

__all__ = ["Gap", "Report", "verify"]
