"""Telling blocks that every rank runs from blocks that a rank may skip.

A unit is gathered by a collective, so every rank must run it, and in the same order. Where the
structure leaves a doubt, the blocks stay in the root: that costs memory, but is always right.
"""

from contextlib import suppress

from . import tables
from .tree import DICTS, LISTS, Node, setting


def split(root: Node, blocks: list[Node]) -> tuple[list[Node], list[Node]]:
    """Return the blocks that every rank runs, and the subtrees that hold the others."""
    if not blocks:
        return [], []
    holders = {*blocks, *(above for block in blocks for above in block.ancestors())}
    reads_text = {above for table in tables.embeddings(root) for above in table.ancestors()}
    wanted = set(blocks)
    trunk: list[Node] = []
    skipped: list[Node] = []

    def visit(node: Node) -> None:
        if node in wanted:
            trunk.append(node)
            return
        branches = [child for child in node.children if child in holders]
        optional = _optional(node, branches, reads_text)
        for branch in branches:
            if branch in optional:
                skipped.append(branch)
            else:
                visit(branch)

    visit(root)
    return trunk, skipped


def _optional(node: Node, branches: list[Node], reads_text: set[Node]) -> set[Node]:
    if isinstance(node.core, LISTS):
        return _skipped_layers(node, branches)
    if len(branches) < 2 or node not in reads_text:
        return set()
    always = {branch for branch in branches if branch in reads_text or _is_encoder(node, branch)}
    if not always:
        # The embedding is this module's own, and feeds one of its stacks.
        lists = [branch for branch in branches if isinstance(branch.core, LISTS + DICTS)]
        if not lists and len({type(branch.core) for branch in branches}) == 1:
            return set()  # block1, block2, ...
        main = max(reversed(lists or branches), key=lambda branch: branch.numel)
        always = {main}
    return set(branches) - always


def _is_encoder(node: Node, branch: Node) -> bool:
    """The encoder of an encoder-decoder runs on every batch, whatever it reads."""
    if setting(node, "is_encoder_decoder"):
        with suppress(AttributeError, NotImplementedError):
            return node.core.get_encoder() is branch.core  # type: ignore[operator]
    return False


def _skipped_layers(stack: Node, branches: list[Node]) -> set[Node]:
    owner = stack.parent
    if owner is None:
        return set()
    # LayerDrop: each rank draws its own layers to skip.
    if vars(owner.core).get("layerdrop", setting(owner, "layerdrop")):
        return set(branches)
    # Cross-attention layers in a decoder's stack run only when there is an image.
    numbers = setting(owner, "cross_attention_layers") or ()
    return {child for index, child in enumerate(stack.children) if index in numbers}
