"""Finding the token embedding and the head: the two layers as wide as the vocabulary."""

from contextlib import suppress

from torch import nn

from .tree import Node, base_layer


def _layers(root: Node) -> list[Node]:
    return [node for node in root.walk(lambda n: n is root or not n.is_layer) if node.is_layer]


def _declared(root: Node, getter: str) -> set[nn.Module]:
    found = set()
    for node in root.walk(lambda n: n is root or not n.is_layer):
        if hasattr(type(node.core), getter):
            with suppress(NotImplementedError, AttributeError, TypeError, ValueError):
                if isinstance(layer := getattr(node.core, getter)(), nn.Module):
                    found.add(base_layer(layer))
    return found


def embeddings(root: Node) -> list[Node]:
    """What transformers calls the input embeddings, or else the longest table."""
    tables = [node for node in _layers(root) if isinstance(base_layer(node.core), nn.Embedding)]
    declared = _declared(root, "get_input_embeddings")
    if declared:
        return [node for node in tables if base_layer(node.core) in declared]
    longest = max((base_layer(node.core).num_embeddings for node in tables), default=0)
    return [node for node in tables if base_layer(node.core).num_embeddings == longest]


def heads(root: Node, tables: list[Node]) -> list[Node]:
    """What transformers calls the output embeddings, or else a layer with an output per token."""
    declared = _declared(root, "get_output_embeddings")
    if declared:
        return [node for node in _layers(root) if base_layer(node.core) in declared]
    sizes = {base_layer(node.core).num_embeddings for node in tables}
    wide = [n for n in _layers(root) if getattr(base_layer(n.core), "out_features", 0) in sizes]
    return wide[-1:]
