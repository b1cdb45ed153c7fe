"""From a module tree to a `Plan`. Pure: no process group, no values, no changes to the model."""

from .plan import Plan, Unit
from .planner import plan_sharding

__all__ = ["Plan", "Unit", "plan_sharding"]
