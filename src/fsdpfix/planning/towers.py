"""Telling blocks that every rank runs from towers: subtrees that a rank may skip.

A vision encoder is a tower, since a rank's batch may have no image. A unit is all-gathered by a
collective, so every rank must run it, and in the same order. Where the structure leaves a doubt,
the blocks stay in the root: that costs memory, but is always right.
"""

import re
from collections.abc import Collection
from contextlib import suppress

from torch import nn

from . import loops
from .tree import DICTS, LISTS, Node, ancestors_of, base_layer, setting

# Attribute names decide between structures that look the same either way.
_MODALITY = re.compile(r"vision|visual|image|img|video|audio|speech|tower", re.IGNORECASE)
_ROUTER = re.compile(r"rout|gat(e|ing)", re.IGNORECASE)
_ROUTED = re.compile(rf"{_ROUTER.pattern}|expert|moe|switch|select", re.IGNORECASE)
_NUMBERED = re.compile(r"(\w*(layer|block|stage)s?_?)?\d+")
_LAYERDROP = re.compile(r"layer_?drop")


def split(
    root: Node, blocks: Collection[Node], embeddings: list[Node]
) -> tuple[list[Node], list[Node]]:
    """Return the blocks that every rank runs, and the towers, which hold the other blocks."""
    holders = {*blocks, *ancestors_of(blocks)}  # the nodes with a block in them
    reads_text = ancestors_of(embeddings)  # those with a token embedding in them
    widths = {base_layer(embedding.core).embedding_dim for embedding in embeddings}
    always_run: list[Node] = []
    skipped: list[Node] = []

    def visit(node: Node) -> None:
        if node in blocks:
            always_run.append(node)
            return
        branches = [child for child in node.children if child in holders]
        if isinstance(node.core, LISTS):
            optional = _skipped_layers(node, branches)
        elif len(branches) < 2:
            optional = set()
        elif node in reads_text:
            always = {b for b in branches if b in reads_text or _is_half(node, b)}
            optional = set(branches) - (always or _fed_with_tokens(branches, blocks, widths))
        else:
            optional = _side_branches(node, branches)
        for branch in branches:
            if branch in optional and not _is_main_stack(node, branch):
                skipped.append(branch)
            else:
                visit(branch)

    visit(root)
    return always_run, skipped


def _is_main_stack(node: Node, branch: Node) -> bool:
    """Whether `branch` is a list with most of the weights of `node`, whose source always calls it.

    Its name does not matter then. A small list does not count even if it is always called, since it
    may still get no gradient.
    """
    is_large = isinstance(branch.core, nn.ModuleList) and 2 * branch.numel > node.numel
    return is_large and loops.source_calls(node, branch)


def _fed_with_tokens(branches: list[Node], blocks: Collection[Node], widths: set[int]) -> set[Node]:
    """Guess which of `branches` the token embedding beside them feeds. The others are towers.

    The evidence, strongest first: it is not named for a modality, it has no convolution outside its
    blocks, it has the embedding's width, and it is a bare container.
    """

    def evidence(branch: Node) -> tuple[bool, ...]:
        stem = branch.walk(lambda node: node not in blocks)
        return (
            not _MODALITY.search(branch.key),
            not any(isinstance(node.core, nn.Conv1d | nn.Conv2d | nn.Conv3d) for node in stem),
            any(widths & {*param.shape} for param in branch.core.parameters()),
            isinstance(branch.core, LISTS + DICTS),
        )

    scores = {branch: evidence(branch) for branch in branches}
    best = max(scores.values())
    likely = [branch for branch in branches if scores[branch] == best]
    if not best[-1] and len({type(branch.core) for branch in likely}) == 1:
        return set(likely)  # numbered attributes of one class: block1, block2, ...
    return {max(reversed(likely), key=lambda branch: branch.numel)}


def _side_branches(node: Node, branches: list[Node]) -> set[Node]:
    """The towers among `branches` where there is no token embedding: the encoders, if there is one
    for each of several modalities, and branches that are small enough to be task heads."""
    encoders = {branch for branch in branches if _MODALITY.search(branch.key)}
    largest = max(branch.numel for branch in branches)
    small = {branch for branch in branches if 10 * branch.numel < largest}
    # Lists of equal length in one stage run in step, as a UNet's convolutions and attentions do. So
    # a small one is no side branch, if the stage always calls its members.
    in_stage = node.parent is not None and isinstance(node.parent.core, LISTS)
    lengths = {len(b.children) if isinstance(b.core, nn.ModuleList) else 0 for b in branches}
    if in_stage and len(lengths) == 1 and 0 not in lengths:
        small = {b for b in small if not all(loops.always_calls(node, m) for m in b.children)}
    return {b for b in small | (encoders if len(encoders) > 1 else set()) if not _is_half(node, b)}


def _is_half(node: Node, branch: Node) -> bool:
    """Whether `branch` is the encoder or decoder of an encoder-decoder. Both run on every batch."""
    for getter in ("get_encoder", "get_decoder") if setting(node, "is_encoder_decoder") else ():
        with suppress(AttributeError, NotImplementedError):
            if getattr(node.core, getter)() is branch.core:
                return True
    return False


def drops_layers(owner: Node) -> bool:
    """Whether `owner` has LayerDrop on, so that each rank draws its own layers to skip."""
    rates = [value for key, value in vars(owner.core).items() if _LAYERDROP.search(key)]
    return any(rates or [setting(owner, "layerdrop")])


def _skipped_layers(stack: Node, branches: list[Node]) -> set[Node]:
    """Those of `branches`, members of the list `stack`, that a rank may skip."""
    owner = stack.parent
    if owner is None:
        return set()
    if drops_layers(owner):
        return set(branches)
    # Cross-attention layers in a decoder's stack run only when there is an image.
    numbers = setting(owner, "cross_attention_layers")
    numbers = set(numbers) if isinstance(numbers, list | tuple) else set()
    return {child for index, child in enumerate(stack.children) if index in numbers}


def may_skip(block: Node, member: Node) -> bool:
    """Whether anything suggests that a call of `block` may leave out this `member` of a list."""
    stack = member.parent
    for node in member.ancestors():
        names = [type(node.core).__name__, *(child.key for child in node.children)]
        if not isinstance(node.core, LISTS) and any(map(_ROUTED.search, names)):
            return True
        if node is block:
            break
    return stack is not None and member in _skipped_layers(stack, [member])


def is_choice(node: Node) -> bool:
    """Whether the input decides which members of this container run, as it does for experts."""
    if not isinstance(node.core, nn.ModuleList | nn.ModuleDict):
        return False
    if "expert" in node.key.lower():
        return True
    # A dict of like modules is a choice, unless its keys number them.
    alike = len({type(child.core) for child in node.children}) == 1
    numbered = all(_NUMBERED.fullmatch(child.key) for child in node.children)
    if alike and len(node.children) > 1 and not numbered:
        return True
    return _has_router(node)


def _has_router(node: Node) -> bool:
    """Whether a sibling scores the members of `node`: one output for each."""
    if node.parent is None or isinstance(node.parent.core, LISTS):
        return False
    siblings = node.parent.children
    # After the list, or beside an embedding, such a sibling is more likely a classifier. There it
    # counts only if it is named like a router.
    may_route = not any(isinstance(base_layer(other.core), nn.Embedding) for other in siblings)
    for sibling in siblings:
        if sibling is node:
            may_route = False
        elif (may_route or _ROUTER.search(sibling.key)) and _outputs(sibling) == len(node.children):
            return True
    return False


def _outputs(node: Node) -> int | None:
    """The number of output features of the last layer in `node`, if that can be told."""
    while not node.is_layer:
        node = next(child for child in reversed(node.children) if child.numel)
    layer = base_layer(node.core)
    shape: tuple[int, ...] = getattr(getattr(layer, "weight", None), "shape", ())
    is_matrix = len(shape) == 2 and not isinstance(layer, nn.Embedding)
    return getattr(layer, "out_features", shape[0] if is_matrix else None)
