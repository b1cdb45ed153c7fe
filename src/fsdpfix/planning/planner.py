"""Deciding which unit owns each parameter."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from torch import nn

from ..compat import subclasses, tensors
from ..errors import FsdpFixError, warn
from ..quantization import foreign
from . import embeddings, tree
from .blocks import find_blocks
from .config import read_config
from .plan import Kind, Plan, Unit
from .tree import Node

# In the root, an adapter's weight and gradient stay unsharded through the step: about 4 more bytes
# for each element. Past 1 GiB of that, adapters stay with their blocks.
MOST_IN_ROOT = 2**30 // 4

# The modules other than the root that may become units, in tree order, each with the reason.
Roles = dict[nn.Module, tuple[Node, Kind, str]]


def plan_sharding(
    model: nn.Module,
    config: Any = None,
    is_lora: bool | None = None,
    *,
    replicate_adapters: bool = False,
) -> Plan:
    """Decide which FSDP unit owns each parameter of `model`, without touching it.

    Only the tree, shapes, dtypes and sharing count, so a model on meta gets the same plan.

    Args:
        model: any module, with or without adapters.
        config: verl's FSDP config or its `wrap_policy`: a dict, an OmegaConf node or an object.
        is_lora: None detects PEFT's adapters. True also takes the trainable parameters of a
            model without them as its adapters. False leaves adapters with their blocks.
        replicate_adapters: keep the adapters, and whatever is trained beside them, out of every
            unit. With it, `is_lora=None` counts as True.
    """
    return Survey(model, config).plan(is_lora, replicate_adapters=replicate_adapters)


class Survey:
    """What is found in a model before any choice about its adapters. One can give several plans.

    It refers to no parameter, so keeping it does not keep the unsharded weights in memory. It is
    out of date once a module or parameter is added or replaced.
    """

    def __init__(self, model: nn.Module, config: Any = None) -> None:
        if not isinstance(model, nn.Module):
            raise FsdpFixError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
        self.root = tree.build(model)
        self._embeddings = embeddings.find_embeddings(self.root)
        blocks, self._towers = find_blocks(self.root, read_config(config), self._embeddings)
        self._roles = self._find_roles(blocks) if blocks else {}
        self._owners = _deepest_common_units(self.root, self._roles)

    @property
    def heads(self) -> list[Node]:
        return embeddings.find_heads(self.root, self._embeddings)

    def _find_roles(self, blocks: dict[Node, str]) -> Roles:
        chosen: dict[Node, tuple[Kind, str]] = {n: ("block", why) for n, why in blocks.items()}
        taken = {*blocks, *self._towers}
        ends: dict[Node, Kind] = dict.fromkeys(self._embeddings, "embedding")
        ends |= dict.fromkeys(self.heads, "head")
        for node, kind in ends.items():
            if taken.isdisjoint(node.ancestors()):
                # A tied one ends up owning no parameter, and so is left out of the plan.
                chosen[node] = (kind, f"an untied {kind}")
        roles: Roles = {}
        for node in self.root.walk():
            if node in chosen:
                roles.setdefault(node.module, (node, *chosen[node]))
        return roles

    def plan(self, is_lora: bool | None = None, *, replicate_adapters: bool = False) -> Plan:
        """The arguments are those of `plan_sharding`."""
        model, roles, owners = self.root.module, self._roles, self._owners
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for node in self.root.walk():
            for name, param in node.params:
                named.setdefault(id(param), (name, param))
        params = [param for _, param in named.values()]

        adapters = _adapters(model, params, replicate_adapters if is_lora is None else is_lora)
        moved = _moved_to_root(params, adapters, owners, roles) if is_lora is not False else set()
        replicated = _unshardable(params).union(map(id, foreign.unshardable(model)))
        if replicate_adapters and adapters:
            replicated |= adapters | {id(param) for param in params if param.requires_grad}
            moved = set()

        reason = "the adapters, and what no other unit owns" if moved else "what no other unit owns"
        roles = {model: (self.root, "root", reason), **roles}
        members: dict[nn.Module, list[tuple[str, nn.Parameter]]] = {module: [] for module in roles}
        for key, entry in named.items():
            if key not in replicated:
                members[model if key in moved else owners[key]].append(entry)
        return Plan(
            units=tuple(
                _unit(*roles[module], owned)
                for module, owned in members.items()
                if owned or module is model
            ),
            replicated=tuple(name for key, (name, _) in named.items() if key in replicated),
            adapters=tuple(name for key, (name, _) in named.items() if key in adapters),
            towers=tuple(node.name for node in self._towers),
        )


def without(plan: Plan, params: Mapping[str, nn.Parameter]) -> Plan:
    """`plan`, with `params` neither in a unit nor replicated. Units that are left empty go too."""

    def smaller(unit: Unit) -> Unit:
        gone = [params[name] for name in unit.parameters if name in params]
        return dataclasses.replace(
            unit,
            parameters=tuple(name for name in unit.parameters if name not in params),
            numel=unit.numel - sum(param.numel() for param in gone),
            trainable_numel=unit.trainable_numel - sum(p.numel() for p in gone if p.requires_grad),
        )

    units = tuple(unit for unit in map(smaller, plan.units) if unit.parameters or not unit.name)
    replicated = tuple(name for name in plan.replicated if name not in params)
    return dataclasses.replace(plan, units=units, replicated=replicated)


def with_replicated(plan: Plan, params: Mapping[str, nn.Parameter]) -> Plan:
    """`plan`, with `params` taken out of their units and replicated."""
    replicated = tuple(dict.fromkeys([*plan.replicated, *params]))
    return dataclasses.replace(without(plan, params), replicated=replicated)


def with_experts(plan: Plan, model: nn.Module, params: Mapping[str, nn.Parameter]) -> Plan:
    """`plan`, with the expert-parallel `params` in blocks of their own. Such a block is the module
    that holds them, or the outermost of PEFT's layers around that module."""
    if not params:
        return plan
    nodes = list(tree.build(model).walk())
    members: dict[Node, list[tuple[str, nn.Parameter]]] = defaultdict(list)
    for node in nodes:
        layers = [up for up in node.ancestors() if tree.is_adapter_layer(up.core)]
        members[(layers or [node])[-1]] += [entry for entry in node.params if entry[0] in params]
    units = [*without(plan, params).units]
    taken = {unit.name for unit in units}
    for node, owned in filter(itemgetter(1), members.items()):
        if node.name in taken:
            raise FsdpFixError(
                f"{node.name or 'The model'} holds both expert-parallel weights and others. Keep "
                "the experts in a module of their own."
            )
        units.append(_unit(node, "block", "expert-parallel experts", owned))
    order = {node.name: at for at, node in enumerate(nodes)}
    return dataclasses.replace(plan, units=tuple(sorted(units, key=lambda unit: order[unit.name])))


def _deepest_common_units(root: Node, roles: Roles) -> dict[int, nn.Module]:
    """For each parameter, the innermost unit that every path to it runs through."""
    chains: dict[int, tuple[nn.Module, ...]] = {}
    above: dict[Node | None, tuple[nn.Module, ...]] = {None: (root.module,)}
    for node in root.walk():
        chain = above[node.parent]
        above[node] = chain = (*chain, node.module) if node.module in roles else chain
        for _, param in node.params:
            chains[id(param)] = tuple(m for m in chains.get(id(param), chain) if m in chain)
    return {key: chain[-1] for key, chain in chains.items()}


def _adapters(model: nn.Module, params: list[nn.Parameter], is_lora: bool | None) -> set[int]:
    """The `id` of each of PEFT's adapter parameters. If there are none, `is_lora` takes the trained
    parameters for adapters."""
    found = tree.adapter_param_ids(model)
    if found or not is_lora:
        return found
    if params and all(param.requires_grad for param in params):
        warn(
            "is_lora=True or replicate_adapters=True, but the model has no PEFT layers and "
            "nothing is frozen. It is sharded block by block, as for full fine-tuning."
        )
        return set()
    return {id(param) for param in params if param.requires_grad}


def _moved_to_root(
    params: list[nn.Parameter], adapters: set[int], owners: dict[int, nn.Module], roles: Roles
) -> set[int]:
    """The `id` of each parameter that moves from its unit to the root, so that one collective
    serves all that is trained."""
    if not adapters:
        return set()
    embedding_sizes = {
        module: tree.base_layer(node.core).weight.numel()
        for module, (node, kind, _) in roles.items()
        if kind != "block" and hasattr(tree.base_layer(node.core), "weight")
    }
    moving = [
        param
        for param in params
        if (id(param) in adapters or param.requires_grad)
        and owners[id(param)] in roles
        and param.numel()
        != embedding_sizes.get(owners[id(param)])  # not a trained embedding itself
    ]
    fits = sum(param.numel() for param in moving) <= MOST_IN_ROOT
    return set(map(id, moving)) if fits else set()


def _unshardable(params: list[nn.Parameter]) -> set[int]:
    def place(param: nn.Parameter) -> tuple[int, Any, int]:
        return tensors.storage_key(tensors.local(param)), param.storage_offset(), param.numel()

    # PEFT ties adapters as transposed views. Sharding either would untie them.
    views = {place(param) for param in params if not param.is_contiguous()}
    return {
        id(param)
        for param in params
        if not is_shardable(param) or (views and place(param) in views)
    }


def is_shardable(param: nn.Parameter) -> bool:
    if param.ndim == 0 or param.numel() == 0:  # AdaLoRA prunes some adapters to nothing
        return False
    if subclasses.is_wrapper(param) and not hasattr(param, "fsdp_pre_all_gather"):
        return not param.requires_grad  # a frozen one is sharded as bytes
    # An `Int8Params` that is not packed holds floats, of which its layer keeps an 8-bit copy.
    return tensors.is_packed(param) or not hasattr(param, "SCB")


def _unit(node: Node, kind: Kind, reason: str, owned: list[tuple[str, nn.Parameter]]) -> Unit:
    return Unit(
        name=node.name,
        kind=kind,
        reason=reason,
        parameters=tuple(name for name, _ in owned),
        numel=sum(param.numel() for _, param in owned),
        trainable_numel=sum(param.numel() for _, param in owned if param.requires_grad),
    )
