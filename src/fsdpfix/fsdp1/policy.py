"""Auto-wrap policies for plain FSDP1, which keep trainable and frozen weights in separate units."""

from collections import Counter
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

from ..compat import fsdp1, modules, tensors
from ..errors import FsdpFixError, warn
from ..planning import Plan, plan_sharding, tree
from ..planning.config import WrapConfig
from ..planning.planner import Survey
from ..planning.tree import Node
from ..quantization import packing
from . import packed, uncalled

Kind = tuple[Any, bool]  # what a flat parameter's members must share: dtype and requires_grad


class Policy:
    """A unit for each block, and one for each layer whose weights differ in kind from the block's.

    A model is planned when FSDP starts to wrap it, and not before. Frameworks change a model after
    asking for its policy, and use one policy for several models.
    """

    def __init__(self, model: nn.Module, config: WrapConfig, is_lora: bool | None) -> None:
        self.config, self.is_lora = config, is_lora
        if not (isinstance(model, nn.Module) and fsdp1.units(model)):
            plan_sharding(model, config, False)  # refuse a bad config here, not inside FSDP
        self._unplanned: nn.Module | None = model
        self._known: WeakSet[nn.Module] = WeakSet()  # the modules of the models planned so far
        # The modules to wrap. The value is True for those that the model never calls.
        self._wraps: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
        self._rewrapping = False

    def __call__(self, module: nn.Module, recurse: bool, nonwrapped_numel: int = 0) -> bool:
        if module not in self._known:
            first = self._unplanned
            if recurse and fsdp1.units(module):
                # accelerate uses the policy again on the wrapped model, for activation
                # checkpointing. That must skip the units that are never called.
                self._rewrapping = True
            elif recurse:  # FSDP asks about the root first
                self._plan(module)
            elif first is not None and not fsdp1.units(first):
                self._plan(first)
        if recurse:
            return True
        return module in self._wraps and not (self._rewrapping and self._wraps[module])

    def limit(self, model: nn.Module) -> str | None:
        """Why plain FSDP1 may fail to run `model` with this policy, if a reason is known."""
        survey = Survey(model, self.config)
        try:
            skippable = _WrapPlan(survey, bool(self.is_lora)).skippable
        except FsdpFixError:
            return "plain FSDP1 cannot run this adapter"
        if skippable:
            return f"a rank may skip {skippable[0]}"
        if any(param.requires_grad for head in survey.heads for param in head.module.parameters()):
            return "a fused loss may read the trained head without calling it"
        return None

    def _plan(self, model: nn.Module) -> None:
        self._unplanned, self._rewrapping = None, False
        packing.prepare(model)
        packed.guard(model)
        wrap_plan = _WrapPlan(Survey(model, self.config), bool(self.is_lora))
        self._wraps.update(dict.fromkeys(wrap_plan.wrapped, False))
        self._wraps.update(dict.fromkeys(wrap_plan.install(), True))
        self._known.update(model.modules())


def _kind(param: nn.Parameter) -> Kind:
    return param.dtype, param.requires_grad


class _WrapPlan:
    """Where FSDP1 must wrap so that each flat parameter is of one kind.

    A wrapper takes every parameter under it that no inner wrapper took, and unshards them when it
    is called. `uncalled` has the means for parameters that this cannot separate, and for modules
    that are read without being called.
    """

    def __init__(self, survey: Survey, is_lora: bool) -> None:
        root, model, plan = survey.root, survey.root.module, survey.plan(is_lora=False)
        self.skippable: list[str] = []  # the units that some rank may not call
        self._attached: list[tuple[Node, Node]] = []  # (caller, unit that is never called)
        # By caller and kind, the parameters that must leave their modules for a unit of their own.
        self._moved: dict[tuple[nn.Module, Kind], list[tuple[Node, str]]] = {}
        self._towers, self._has_adapters = set(plan.towers), is_lora or bool(plan.adapters)
        self._lists = set(filter(_holds_like_modules, root.walk()))
        paths = Counter(id(param) for node in root.walk() for _, param in node.params)
        self._shared = {key for key, count in paths.items() if count > 1}
        named = dict(modules.named_parameters(model))
        _refuse_tied_views(plan, named)
        _refuse_targeted_parameters(root)
        # An FP8 layer looks for its scales beside its weight, so neither may be moved.
        scaled = set(map(id, packing.scaled_parameters(model)))
        # Embeddings and heads stay in the root, as under PEFT's and verl's policies.
        self._owners = {
            id(named[name]): model.get_submodule(unit.name if unit.kind == "block" else "")
            for unit in plan.units
            for name in unit.parameters
            if id(named[name]) not in scaled
        }
        blocks = {model.get_submodule(unit.name) for unit in plan.units if unit.kind == "block"}
        self.wrapped = list(blocks)  # the modules that become ordinary units
        # Parameters that a block shares with another, or with the root. They must be moved out, or
        # the wrapper of the first block would take them.
        self._crossing = {
            id(param)
            for node in root.walk()
            for _, param in node.params
            if id(param) in self._shared
            and self._owners.get(id(param))
            is not next((n.module for n in (node, *node.ancestors()) if n.module in blocks), model)
        }
        for node in root.walk():
            if node is root or node.module in blocks:
                self._split(node, node, node, self._main_kind(node))

    def _owned_by(self, node: Node, unit: Node) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters of `node` that the plan gives to `unit`."""
        return ((name, p) for name, p in node.params if self._owners.get(id(p)) is unit.module)

    def _main_kind(self, unit: Node) -> Kind | None:
        """The kind of parameter that stays in the flat parameter of `unit`.

        The candidates are the kinds that no inner wrapper could take, if there are any. Of those
        the largest wins, but in a model with adapters a frozen kind comes first.
        """
        stuck: Counter[Kind] = Counter()
        sizes: Counter[Kind] = Counter()
        for node in unit.walk():
            for _, param in self._owned_by(node, unit):
                sizes[_kind(param)] += param.numel()
                if (node is unit or id(param) in self._shared) and id(param) not in self._crossing:
                    stuck[_kind(param)] += param.numel()
        sizes = stuck or sizes
        return max(sizes, key=lambda k: (self._has_adapters and not k[1], sizes[k]), default=None)

    def _split(self, node: Node, unit: Node, taker: Node, kind: Kind | None) -> None:
        """Wrap or move parameters in the subtree of `node` until only those of `kind` are left for
        `taker`, the nearest wrapper at or above `node`."""
        owned = list(self._owned_by(node, unit))
        unshared = [param for _, param in owned if id(param) not in self._shared]
        shares = any(id(p) in self._shared for below in node.walk() for _, p in below.params)
        all_differ = unshared and all(_kind(param) != kind for param in unshared)
        if node is not taker and all_differ and not shares:
            self._wrap(node, unit, taker)
            taker, kind = node, _kind(max(unshared, key=lambda param: param.numel()))
        for name, param in owned:
            if _kind(param) != kind or id(param) in self._crossing:
                caller = unit if id(param) in self._shared else _callable_at(node)
                place = (node, name.rpartition(".")[2])
                self._moved.setdefault((caller.core, _kind(param)), []).append(place)
        for child in node.children:
            self._split(child, unit, taker, kind)

    def _wrap(self, node: Node, unit: Node, taker: Node) -> None:
        """Make `node` a unit. Attach it to a caller if its weights are read without calling it."""
        above = list(node.ancestors())
        inside = above[: above.index(unit)]
        readers = list(filter(_reads_weights, inside))
        if taker is not unit:
            readers.append(taker)
        if readers or not node.callable:
            self._attached.append((readers[-1] if readers else _callable_at(node), node))
        else:
            self.wrapped.append(node.module)
        # A list of like modules inside a block is most likely a set of experts.
        experts = self._lists if unit.parent is not None else ()
        if any(up.name in self._towers or up in experts for up in (node, *inside)):
            self.skippable.append(node.name)

    def install(self) -> list[nn.Module]:
        """Attach the uncalled units to their callers, and return those units."""
        if self.skippable:
            warn(
                f"{self.skippable[0]} becomes an FSDP1 unit inside an expert or a tower. If some "
                "rank skips it, training hangs or mixes up gradients. fsdpfix.apply_fsdp1 has no "
                "such limit."
            )
        for caller, node in self._attached:
            assert node.parent is not None
            uncalled.unshard_during(caller.core, node.parent.core, node.name.rpartition(".")[2])
        holders = [
            uncalled.move_out(caller, [(node.core, name) for node, name in places])
            for (caller, _), places in self._moved.items()
        ]
        return [*(node.module for _, node in self._attached), *holders]


def _callable_at(node: Node) -> Node:
    return next((up for up in (node, *node.ancestors()) if up.callable), node)


def _reads_weights(node: Node) -> bool:
    """Whether the layer uses the weights of its submodules without calling them."""
    if not tree.is_adapter_layer(node.core):
        return node.is_layer
    if isinstance(tree.base_layer(node.core), nn.MultiheadAttention):
        return True
    # A layer with weights of PEFT's own kinds, such as DoRA's magnitude, reads the others too.
    inner = [below for below in node.walk() if below is not node and below.params]
    return any(tree.holds_adapters(below.core) or not below.callable for below in inner)


def _holds_like_modules(node: Node) -> bool:
    alike = len({type(child.core) for child in node.children}) == 1 < len(node.children)
    return alike and isinstance(node.core, nn.ModuleList)


def _refuse_targeted_parameters(root: Node) -> None:
    for node in root.walk():
        if "parameter_name" in vars(node.core) and tree.is_adapter_layer(node.core):
            raise FsdpFixError(
                f"{node.name} is adapted through target_parameters, which cannot work on the views "
                "that FSDP1's own forward pass gives a module. Use fsdpfix.apply_fsdp1."
            )


def _refuse_tied_views(plan: Plan, named: dict[str, nn.Parameter]) -> None:
    views = [name for name in plan.replicated if not named[name].is_contiguous()]
    places = Counter(tensors.storage_key(param) for param in named.values())
    if tied := [name for name in views if places[tensors.storage_key(named[name])] > 1]:
        raise FsdpFixError(
            f"{tied[0]} is a transposed view of another parameter, and flattening would untie "
            "them. Use fsdpfix.apply_fsdp1, which replicates both."
        )
