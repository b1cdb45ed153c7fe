"""Finding the token embedding and the head: the two layers as wide as the vocabulary."""

from contextlib import suppress

from torch import nn

from .tree import Node, base_layer, setting


def _declared(node: Node, getter: str) -> nn.Module | None:
    """The layer that a getter of transformers returns, such as `get_input_embeddings`, if any."""
    if hasattr(type(node.core), getter):
        with suppress(NotImplementedError, AttributeError, TypeError, ValueError, KeyError):
            if isinstance(layer := getattr(node.core, getter)(), nn.Module):
                return base_layer(layer)
    return None


def find_embeddings(root: Node) -> list[Node]:
    """What transformers calls the input embeddings, or else the embeddings with the most rows."""
    embeddings: list[Node] = []
    unclaimed: list[Node] = []  # the embeddings that are in no model with a getter
    declared: set[int] = set()  # the `id` of each weight that a getter returned
    # A tower may read tokens of its own, so only the outermost model's getter counts, and those
    # of both halves of an encoder-decoder.
    outermost: set[Node | None] = {None}  # the nodes whose children's getters count
    claimed: set[Node | None] = set()  # the nodes at or under a model with a getter
    for node in root.above_layers():
        layer = _declared(node, "get_input_embeddings")
        if isinstance(layer, nn.Embedding) and node.parent in outermost:
            declared.add(id(layer.weight))
        elif node.parent in outermost:
            outermost.add(node)
        if setting(node, "is_encoder_decoder"):
            outermost.add(node)
        if layer is not None or node.parent in claimed:
            claimed.add(node)
        if node.is_layer and isinstance(base_layer(node.core), nn.Embedding):
            embeddings.append(node)
            unclaimed += [] if node in claimed else [node]
    if declared:
        return [node for node in embeddings if id(base_layer(node.core).weight) in declared]
    longest = max((base_layer(node.core).num_embeddings for node in unclaimed), default=0)
    return [node for node in unclaimed if base_layer(node.core).num_embeddings == longest]


def find_heads(root: Node, embeddings: list[Node]) -> list[Node]:
    """What transformers calls the output embeddings, or else a layer with an output per token."""
    declared = {_declared(node, "get_output_embeddings") for node in root.above_layers()} - {None}
    layers = [node for node in root.above_layers() if node.is_layer]
    if declared:
        return [node for node in layers if base_layer(node.core) in declared]
    sizes = {base_layer(node.core).num_embeddings for node in embeddings}
    wide = [n for n in layers if getattr(base_layer(n.core), "out_features", 0) in sizes]
    return wide[-1:]
