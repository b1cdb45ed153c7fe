"""From a module tree to a `Plan`. It needs no process group, reads no values, changes nothing."""

from .plan import Plan, Unit
from .planner import plan_sharding

__all__ = ["Plan", "Unit", "plan_sharding"]
