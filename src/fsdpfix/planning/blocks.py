"""Finding the blocks: the repeated layers that become units.

A "stack" is a run of sibling modules of one class, usually in a list. A "hint" is a class name in
transformers' `_no_split_modules`.
"""

import difflib
from collections import Counter
from collections.abc import Collection

from torch import nn

from ..errors import FsdpFixError
from . import loops, towers
from .config import WrapConfig
from .tree import LISTS, Node, ancestors_of, base_layer

# Below this, a module found by size alone saves less than its collectives cost.
_SMALLEST_BY_SIZE = 1_000_000
# A block with more than this share of the model is split, if it has repeated blocks inside.
_LARGEST_SHARE = 0.1


def find_blocks(
    root: Node, config: WrapConfig, embeddings: list[Node]
) -> tuple[dict[Node, str], list[Node]]:
    """Return the blocks, each with the reason for it, and the towers that were left out."""
    if config.disable:
        return {}, []
    if config.classes and not config.min_num_params:
        return dict.fromkeys(_named(root, config), f"its class is in {config.classes_from}"), []
    hinted = _hinted(root)
    reasons = dict.fromkeys(hinted, "its class is in _no_split_modules")
    reasons |= dict.fromkeys(_unhinted(root, hinted), "it is one of several like siblings")
    always_run, skipped = towers.split(root, reasons, embeddings)
    if always_run and not config.min_num_params:
        split_off = "it is a part of an oversized block"
        blocks = _split(root, always_run)
        if len(blocks) > 1 and _embeds_labels(blocks[0]):
            del blocks[0]  # DiT's output layer calls that embedding again, from outside the block
        return {node: reasons.get(node, split_off) for node in blocks}, skipped
    minimum = config.min_num_params or _SMALLEST_BY_SIZE
    found: list[Node] = []
    # What lies between a tower and the blocks, such as a projector, is skipped with the tower.
    for node in always_run if skipped else root.children:
        _by_size(node, minimum, found)
    # A complete model inside a wrapper, such as PEFT's, cannot be a unit: it is entered through
    # `generate` or `.forward()`, which bypass a unit's hooks.
    models = ancestors_of(embeddings)
    found = [
        node
        for node in found
        if node.is_layer or not (node in models or _hints(node) or node.numel == root.numel)
    ]
    return dict.fromkeys(found, f"it holds at least {minimum:,} parameters"), skipped


def _matches(root: Node, names: Collection[str], *, nested: bool) -> list[Node]:
    """The modules of the named classes. With `nested`, also those inside another match."""

    def is_match(node: Node) -> bool:
        classes = (*type(node.core).__mro__, *type(base_layer(node.core)).__mro__)
        named = node is not root and any(cls.__name__ in names for cls in classes)
        return named and node.numel > 0 and node.callable

    nodes = root.walk(lambda n: n is root or (not n.is_layer and (nested or not is_match(n))))
    return list(filter(is_match, nodes))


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


def _hints(node: Node) -> Collection[str]:
    key = "_no_split_modules"
    hints = vars(node.core).get(key, getattr(type(node.core), key, None))
    if isinstance(hints, str):
        return [hints]
    return hints if isinstance(hints, list | tuple | set | frozenset) else ()


def _hinted(root: Node) -> list[Node]:
    """The blocks that the hints name."""
    names = {name for node in root.above_layers() for name in _hints(node)}
    found = _matches(root, names, nested=False)
    choices = set(filter(towers.is_choice, ancestors_of(found)))
    # Hints also list embeddings and poolers, which are read from outside or run on some inputs.
    siblings = Counter((node.parent, type(node.core)) for node in found)
    blocks: dict[Node, None] = {}
    for node in filter(lambda node: choices.isdisjoint(node.ancestors()), found):
        # Some hints name only a submodule of the block, such as its attention. Then the block is
        # the nearest member of a list above it, unless that has hints, and so is a model.
        member = next(filter(_is_member, (node, *node.ancestors())), None)
        if member is not None:
            widen = member is not node and member.callable
            widen = widen and not any(map(_hints, member.above_layers()))
            blocks[member if widen else node] = None
        elif siblings[node.parent, type(node.core)] > 1:
            blocks[node] = None
    return [node for node in blocks if blocks.keys().isdisjoint(node.ancestors())]


def _is_member(node: Node) -> bool:
    """Whether `node` is directly inside a `ModuleList` or a `Sequential`."""
    return node.parent is not None and isinstance(node.parent.core, LISTS)


def _unhinted(root: Node, hinted: list[Node]) -> list[Node]:
    """The members of the stacks that the hints miss. Only some of a model's submodels may have
    hints."""
    covered, holders = set(hinted), ancestors_of(hinted)
    rest = [
        node
        for node in _repeated(root)
        if node not in covered and node not in holders and covered.isdisjoint(node.ancestors())
    ]
    if not hinted:
        return rest
    # A model with hints may leave a stack out of them because it does not always run. If the stack
    # is small, sharding it on its own is not worth that risk.
    sizes: Counter[Node | None] = Counter()
    for node in rest:
        sizes[node.parent] += node.numel
    least = sum(node.numel for node in hinted) / 10
    return [
        node
        for node in rest
        if sizes[node.parent] >= least or not any(map(_hints, node.ancestors()))
    ]


def _repeated(root: Node) -> list[Node]:
    """The members of the outermost stacks. Stacks of single layers count only if there are no
    others."""
    found = _stacks(root)
    composite = {node.parent for node in found if not node.is_layer}
    if composite:
        return [node for node in found if node.parent in composite]
    # A few layers in a row are as likely to be a head or a projector.
    return found if 2 * sum(node.numel for node in found) > root.numel else []


def _stacks(node: Node) -> list[Node]:
    """The members of the outermost stacks under `node`, leaving out experts and other choices."""
    if node.is_layer or towers.is_choice(node):
        return []
    members = [child for child in node.children if child.numel]
    counts = Counter(type(base_layer(child.core)) for child in members)
    alike = [child for child in members if counts[type(base_layer(child.core))] > 1]
    if isinstance(node.core, nn.ModuleList) or (isinstance(node.core, LISTS) and alike):
        chosen = members if isinstance(node.core, nn.ModuleList) else alike
        return [found for child in chosen for found in _callables(child)]
    below = [found for child in members for found in _stacks(child)]
    if any(not found.is_layer for found in below):
        return below
    return [child for child in alike if child.callable and not child.is_layer] or below


def _callables(node: Node) -> list[Node]:
    """`node`, or if it is a container without a `forward`, the outermost modules in it with one."""
    if node.callable:
        return [node]
    members = [] if towers.is_choice(node) else node.children
    return [found for child in members if child.numel for found in _callables(child)]


def _embeds_labels(block: Node) -> bool:
    """Whether `block` contains an embedding of class labels."""
    return any(
        isinstance(base_layer(node.core), nn.Embedding) and "num_classes" in vars(node.parent.core)
        for node in block.above_layers()
        if node.parent
    )


def _split(root: Node, blocks: list[Node]) -> list[Node]:
    """Replace each oversized block by the blocks inside it. Then do the same for any other block
    that would be left as the largest unit."""

    def down_to(limit: float, nodes: list[Node]) -> list[Node]:
        found = []
        for node in nodes:
            inner = _inner_blocks(node) if node.numel > limit else []
            found += down_to(limit, inner) if 2 * _in_repeats(inner) > node.numel else [node]
        return found

    limit = _LARGEST_SHARE * root.numel
    if down_to(limit, blocks) == blocks:
        return blocks
    return down_to(min(limit, max(node.numel for node in down_to(0, blocks))), blocks)


def _inner_blocks(block: Node) -> list[Node]:
    """The members of the outermost lists in `block` that it always calls. None of them, if a rank
    may skip something there."""
    found = [node for node in _stacks(block) if _is_member(node) and not node.is_layer]
    if any(towers.may_skip(block, node) for node in found):
        return []
    return [node for node in found if loops.always_calls(block, node)]


def _in_repeats(inner: list[Node]) -> int:
    """How many elements of `inner` lie in list members that have a sibling of the same class."""
    counts = Counter((node.parent, type(node.core)) for node in inner)
    return sum(
        node.numel if counts[node.parent, type(node.core)] > 1 else _in_repeats(_inner_blocks(node))
        for node in inner
    )


def _by_size(node: Node, minimum: int, found: list[Node]) -> int:
    """Take modules bottom-up, as torch's size policy does. Return the elements left over."""
    left = node.numel
    if not node.is_layer and not towers.is_choice(node):
        left = sum(param.numel() for _, param in node.params)
        left += sum(_by_size(child, minimum, found) for child in node.children)
    if left >= minimum and node.callable and not isinstance(base_layer(node.core), nn.Embedding):
        found.append(node)
        return 0
    return left
