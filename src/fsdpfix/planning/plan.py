"""The result of planning."""

import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal["root", "block", "embedding", "head"]


@dataclass(frozen=True)
class Unit:
    """A module whose parameters are gathered by one collective."""

    name: str  # as `model.get_submodule` takes it; "" is the root
    kind: Kind
    reason: str
    parameters: tuple[str, ...]  # as `model.named_parameters()` names them
    numel: int
    trainable_numel: int


@dataclass(frozen=True)
class Plan:
    """Which unit owns each parameter. The root comes first, then the others in tree order."""

    units: tuple[Unit, ...]
    replicated: tuple[str, ...]  # in no unit: by request, or because FSDP cannot shard them
    adapters: tuple[str, ...]  # adapter parameters, trainable or not
    towers: tuple[str, ...]  # modules left in the root because a rank may skip them

    def folded(self) -> list[tuple[str, int, Unit]]:
        """One row for each set of units that differ only in the indices in their names.

        A row is the name with `*` for each index, the number of units, and the first of them.
        """
        rows: dict[tuple[str, str, int, int], list[Unit]] = {}
        for unit in self.units:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", unit.name)
            key = (pattern, unit.reason, unit.numel, unit.trainable_numel)
            rows.setdefault(key, []).append(unit)
        return [
            (key[0] if len(same) > 1 else same[0].name or "(root)", len(same), same[0])
            for key, same in rows.items()
        ]

    def __str__(self) -> str:
        lines = [
            f"{name}{f' x{count}' if count > 1 else ''}: {unit.numel:,} parameters, "
            f"{unit.trainable_numel:,} trainable; {unit.reason}"
            for name, count, unit in self.folded()
        ]
        lines += [f"{name}: in the root; a rank may skip it" for name in self.towers]
        adapters = set(self.adapters).intersection(self.replicated)
        lines += [f"{len(adapters):,} tensors of the adapters: replicated"] * bool(adapters)
        lines += [f"{name}: replicated" for name in self.replicated if name not in adapters]
        return "\n".join(lines)
