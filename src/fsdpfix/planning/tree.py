"""A model as the planner sees it: one node for each path to a module."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..compat import modules

LISTS = (nn.ModuleList, nn.Sequential)
DICTS = (nn.ModuleDict, nn.ParameterDict)


@dataclass(eq=False)
class Node:
    name: str
    module: nn.Module  # with any checkpoint or compile wrappers around it
    core: nn.Module  # without them
    parent: "Node | None"
    prefix: str  # of the names of its parameters and children
    children: list["Node"] = field(default_factory=list)
    numel: int = 0  # the parameters' elements in the subtree

    def walk(self, descend: Callable[["Node"], bool] = lambda node: True) -> Iterator["Node"]:
        """The subtree in order, skipping what lies under nodes for which `descend` is false."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            if node.children and descend(node):
                stack += reversed(node.children)

    def above_layers(self) -> Iterator["Node"]:
        """The subtree down to its layers, leaving out what is inside them."""
        return self.walk(lambda node: node is self or not node.is_layer)

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    @property
    def params(self) -> list[tuple[str, nn.Parameter]]:
        """The module's own parameters, by full name. They are not stored: nodes form reference
        cycles, which would keep the unsharded weights alive until the garbage collector runs."""
        own = modules.own_parameters(self.core).items()
        return [(self.prefix + key, param) for key, param in own if param is not None]

    @property
    def key(self) -> str:
        """The attribute under which the parent holds it."""
        return self.name.rpartition(".")[2]

    @property
    def callable(self) -> bool:
        """Whether the module has a `forward`, unlike a `ModuleList`."""
        return type(self.core).forward is not nn.Module.forward or "forward" in vars(self.core)

    @functools.cached_property
    def is_layer(self) -> bool:
        """Whether this is a single layer, which the planner does not divide: it has no submodules
        with weights, or may read their weights without calling them."""
        return (
            is_adapter_layer(self.core)
            or isinstance(self.core, nn.MultiheadAttention)
            or hasattr(type(self.core), "weight")  # a parametrization
            or not any(child.numel for child in self.children)
        )


def ancestors_of(nodes: Iterable[Node]) -> set[Node]:
    return {above for node in nodes for above in node.ancestors()}


def build(module: nn.Module, name: str = "", parent: Node | None = None) -> Node:
    core = modules.peel(module)
    inner, prefix = module, f"{name}." if name else ""
    while inner is not core:
        step, inner = next(modules.children(inner))
        prefix += f"{step}."
    node = Node(name, module, core, parent, prefix)
    node.children = [build(child, prefix + key, node) for key, child in modules.children(core)]
    node.numel = sum(p.numel() for _, p in node.params) + sum(c.numel for c in node.children)
    return node


@functools.cache
def _comes_from_peft(cls: type) -> bool:
    return any(base.__module__.partition(".")[0] == "peft" for base in cls.__mro__)


def holds_adapters(module: nn.Module) -> bool:
    """Whether `module` is one of PEFT's layers, tuners or models, which keep adapters in dicts
    keyed by the adapter's name."""
    cls: type = type(module)
    return _comes_from_peft(cls) or hasattr(cls, "adapter_layer_names")


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether PEFT put `module` in the place of one of the model's layers."""
    if not holds_adapters(module):
        return False
    held = dict(modules.children(module))
    return "base_layer" in held or "original_module" in held or bool(modules.own_parameters(module))


def base_layer(module: nn.Module) -> Any:
    """The layer inside any of PEFT's wrappers."""
    held = dict(modules.children(module)) if holds_adapters(module) else {}
    inner = held.get("base_layer", held.get("original_module"))
    return module if inner is None else base_layer(inner)


def adapter_param_ids(model: nn.Module) -> set[int]:
    """The `id` of every parameter of every PEFT adapter, active or not."""
    ids: set[int] = set()
    for module in filter(holds_adapters, modules.walk(model)):
        declared = getattr(type(module), "adapter_layer_names", ())
        for key, child in modules.children(module):
            if isinstance(child, DICTS) or key in declared:
                ids.update(map(id, child.parameters()))
    return ids


def params_of_adapter(model: nn.Module, name: str) -> list[nn.Parameter]:
    """The parameters that PEFT keeps under the key `name`, in the order of the module tree."""
    found: list[nn.Parameter] = []
    for module in filter(holds_adapters, modules.walk(model)):
        for _, table in modules.children(module):
            if isinstance(table, DICTS) and name in table:
                held = table[name]
                found += held.parameters() if isinstance(held, nn.Module) else [held]
    return list({id(param): param for param in found if isinstance(param, nn.Parameter)}.values())


def tensor_tables(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The plain dicts in which one of PEFT's layers keeps tensors, such as a mask's indices."""

    def has_tensors(value: Any) -> bool:
        items = value if isinstance(value, list) and value else [value]
        plain = all(type(item) is Tensor or item is None for item in items)
        return plain and value is not None

    attributes = vars(module).items() if holds_adapters(module) else ()
    return {
        key: table
        for key, table in attributes
        if type(table) is dict and key[0] != "_" and table and all(map(has_tensors, table.values()))
    }


def setting(node: Node, name: str) -> Any:
    """An entry of the module's own transformers config, if it has one."""
    return getattr(vars(node.core).get("config"), name, None)
