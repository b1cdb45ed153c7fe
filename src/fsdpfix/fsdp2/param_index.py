"""What fsdpfix knows of a model's parameters from its module tree, which the user may change."""

from collections.abc import Callable
from itertools import compress, filterfalse

from torch import Tensor, nn

from ..compat import modules, tensors
from ..engine import rank_local, start_values
from ..planning.backward import blocks_that_start_graph
from .model_parallel import parallel_adapters
from .model_parallel.mesh_info import MeshInfo
from .units import Units


class ParamIndex:
    """Refresh it only while the modules hold the user's own parameters, and not unsharded ones."""

    def __init__(self, units: Units, mesh_info: MeshInfo, has_towers: bool) -> None:
        self._units, self._mesh_info, self._has_towers = units, mesh_info, has_towers
        self.tree_changed: Callable[[], bool] = lambda: True  # since the last `refresh`
        self.trained_blocks: set[int] = set()  # those that backward must reach on every rank
        self.trained_elements = 0  # that this rank holds
        self.deleted_adapter = False  # PEFT's `delete_adapter` has run since the last pass
        self._params: list[nn.Parameter] = []
        self._blocks: list[int | None] = []  # for each of `_params`, the number of its block
        self._trainable: list[bool] | None = None  # for each, when `trained_blocks` was found
        self._enclosing: dict[int, nn.Module] = {}  # by the parameter's `id`
        self._has_new_params = True

    def refresh(self) -> None:
        """Take in new parameters as replicated, and find `trained_blocks`."""
        units = self._units
        if self.tree_changed():
            sharded = units.shard_ids()
            rank_local.refresh()
            parallel_adapters.adopt(units.model, self._mesh_info, sharded)
            found = list(modules.parameters_by_owner(units.model, units.block_numbers))
            self._params, self._blocks = [p for p, _ in found], [block for _, block in found]
            others = (param for param in self._params if id(param) not in sharded)
            units.replicated.update(filterfalse(rank_local.is_rank_local, others))
            self._enclosing = _enclosing_units(units)
            self.tree_changed = modules.watch_tree(units.model)
            self._has_new_params, self._trainable = True, None
        if (trainable := list(map(tensors.requires_grad, self._params))) == self._trainable:
            return
        self._trainable = trainable
        trained = compress(self._params, trainable)
        self.trained_elements = sum(tensors.local(param).numel() for param in trained)
        adapters = {id(p.shard) for group in units.groups for p in group.params if p.is_adapter}
        adapters |= units.replicated.adapters
        in_blocks = list(zip(self._params, self._blocks, strict=True))
        blocks = blocks_that_start_graph(in_blocks, adapters, self._has_towers)
        self.trained_blocks = blocks if any(trainable) else set()

    def record_start_values(self) -> None:
        """A checkpoint leaves out frozen weights that are as the first forward pass found them."""
        if self._has_new_params:
            self._has_new_params = False
            start_values.record(self._units.model)

    def drop_deleted_adapters(self) -> None:
        """Only after PEFT's own call: a module that is merely out of the tree may come back."""
        if self.deleted_adapter:
            self.deleted_adapter, present = False, set(modules.walk(self._units.model))
            for group in self._units.groups:
                group.drop({p for p in group.params if p.is_adapter and not p.is_in(present)})

    def find_enclosing_units(self) -> None:
        """For a caller that needs `enclosing_unit` before the first pass."""
        self._enclosing = self._enclosing or _enclosing_units(self._units)

    def enclosing_unit(self, param: Tensor) -> nn.Module:
        """The unit that would own `param` under plain `fully_shard`: an adapter's is its block."""
        return self._enclosing.get(id(param), self._units.model)


def _enclosing_units(units: Units) -> dict[int, nn.Module]:
    model, found = units.model, dict[int, nn.Module]()
    for param, unit in modules.parameters_by_owner(model, {m: m for m in units.by_module}, model):
        # A parameter that two blocks share would be the root's.
        found[id(param)] = unit if found.get(id(param), unit) is unit else model
    return found
