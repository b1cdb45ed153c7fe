"""Finding the modules that become units."""

import difflib
from collections import Counter
from collections.abc import Collection

from torch import nn

from ..errors import FsdpFixError
from . import towers
from .config import WrapConfig
from .tree import DICTS, LISTS, Node, base_layer, is_adapter_layer

# Below this, a module found by size alone saves less than its collectives cost.
_SMALLEST_BY_SIZE = 1_000_000


def find_blocks(root: Node, config: WrapConfig) -> tuple[list[Node], str, list[Node]]:
    """Return the blocks, why they were chosen, and the towers that were left out."""
    if config.disable:
        return [], "", []
    if config.classes and not config.min_num_params:
        return _named(root, config), f"its class is in {config.classes_from}", []
    stacks, reason = _hinted(root), "its class is in _no_split_modules"
    blocks, skipped = towers.split(root, stacks)
    if not blocks:
        blocks, skipped = towers.split(root, _repeated(root))
        reason = "it is one of several like siblings"
    if config.min_num_params or not blocks:
        minimum = config.min_num_params or _SMALLEST_BY_SIZE
        blocks, reason = [], f"it holds at least {minimum:,} parameters"
        for child in root.children:
            _by_size(child, minimum, set(skipped), blocks)
    return blocks, reason, skipped


def _class_names(node: Node) -> set[str]:
    classes = (*type(node.core).__mro__, *type(base_layer(node.core)).__mro__)
    return {cls.__name__ for cls in classes}


def _matches(root: Node, names: Collection[str], *, nested: bool) -> list[Node]:
    found: list[Node] = []

    def descend(node: Node) -> bool:
        hit = bool(found) and found[-1] is node
        return (nested or not hit) and (node is root or not node.is_layer)

    for node in root.walk(descend):
        if node is not root and node.numel and node.callable and _class_names(node) & set(names):
            found.append(node)
    return found


def _named(root: Node, config: WrapConfig) -> list[Node]:
    found = _matches(root, config.classes, nested=True)
    if not found:
        present = sorted({type(node.core).__name__ for node in root.walk() if node.parent})
        nearest = difflib.get_close_matches(config.classes[0], present, n=3, cutoff=0.3)
        raise FsdpFixError(
            f"{config.classes_from} names {', '.join(config.classes)}, but no submodule of "
            f"{type(root.core).__name__} that has parameters is of such a class. "
            f"{'The nearest are ' + ', '.join(nearest) + '. ' if nearest else ''}"
            "Correct the name, or leave it out and the blocks are found for you."
        )
    return found


def _hinted(root: Node) -> list[Node]:
    names: set[str] = set()
    for node in root.walk(lambda node: node is root or not node.is_layer):
        key = "_no_split_modules"
        hints = vars(node.core).get(key, getattr(type(node.core), key, None))
        if isinstance(hints, str | list | tuple | set | frozenset):
            names.update([hints] if isinstance(hints, str) else hints)
    # Hints also list embeddings and poolers, which are read from outside or run on some inputs.
    found = _matches(root, names, nested=False)
    counts = Counter(type(node.core) for node in found)
    stacked = [
        node
        for node in found
        if node.parent and (isinstance(node.parent.core, LISTS) or counts[type(node.core)] > 1)
    ]
    return [node for node in stacked if not any(map(_is_experts, node.ancestors()))]


def _repeated(root: Node) -> list[Node]:
    """Members of the outermost lists. Lists of bare layers count only if there are no others."""
    found = _stacks(root)
    composite = {node.parent for node in found if not node.is_layer}
    if composite:
        return [node for node in found if node.parent in composite]
    # A few layers in a row are as likely to be a head or a projector.
    return found if 2 * sum(node.numel for node in found) > root.numel else []


def _stacks(node: Node) -> list[Node]:
    if node.is_layer or _is_experts(node) or (isinstance(node.core, DICTS) and _is_menu(node)):
        return []
    members = [child for child in node.children if child.numel]
    counts = Counter(type(base_layer(child.core)) for child in members)
    alike = [child for child in members if counts[type(base_layer(child.core))] > 1]
    if isinstance(node.core, nn.ModuleList) or (isinstance(node.core, LISTS) and alike):
        chosen = members if isinstance(node.core, nn.ModuleList) else alike
        return [part for child in chosen for part in _callable_parts(child)]
    below = [found for child in members for found in _stacks(child)]
    if any(not found.is_layer for found in below):
        return below
    return [child for child in alike if child.callable and not child.is_layer] or below


def _callable_parts(node: Node) -> list[Node]:
    if node.callable:
        return [node]
    return [part for child in node.children if child.numel for part in _callable_parts(child)]


def _is_menu(node: Node) -> bool:
    """A dict of like modules is a choice among them, unless its keys number them."""
    keys = [child.name.rpartition(".")[2] for child in node.children]
    alike = len({type(child.core) for child in node.children}) == 1
    return alike and not all(key.isdigit() for key in keys)


def _is_experts(node: Node) -> bool:
    """A list is a set of experts if a sibling scores its members: one output for each."""
    if node.parent is None or not isinstance(node.core, nn.ModuleList | nn.ModuleDict):
        return False
    if any(isinstance(base_layer(sibling.core), nn.Embedding) for sibling in node.parent.children):
        return False  # beside an embedding, such a sibling is a classifier
    earlier = node.parent.children[: node.parent.children.index(node)]
    routers = [base_layer(sibling.core) for sibling in earlier if sibling.is_layer]
    return any(getattr(router, "out_features", None) == len(node.children) for router in routers)


def _by_size(node: Node, minimum: int, skipped: set[Node], found: list[Node]) -> int:
    """Take modules bottom-up, as torch's size policy does. Return the elements left over."""
    if node in skipped:
        return 0
    left = node.numel
    if not node.is_layer and not _is_experts(node):
        left = sum(param.numel() for _, param in node.params)
        left += sum(_by_size(child, minimum, skipped, found) for child in node.children)
    if left >= minimum and node.callable and not _is_table(node):
        found.append(node)
        return 0
    return left


def _is_table(node: Node) -> bool:
    inner = base_layer(node.core) if is_adapter_layer(node.core) else node.core
    return isinstance(inner, nn.Embedding)
