"""Making the backward of compiled code agree with autograd's.

A compiled graph is one node. If the loss ignores one of its outputs, torch passes zeros in, and so
the parameters behind that output get a gradient of zeros where they should get None. AdamW then
decays them. The last block of Qwen-Image has such an output.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat import autograd, compiler
from ..errors import FsdpFixError


def like_eager(graph: Any, compile_graph: Callable[[], Any]) -> Callable[..., Any]:
    """The compiled form of dynamo's `graph`, with a hook on its node."""
    sources = _sources(graph)  # before the compiler changes the graph
    run = compile_graph()

    def call(*inputs: Any) -> Any:
        start, outputs = autograd.next_number(), run(*inputs)
        by_node: dict[Any, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for output, own in zip(outputs, sources, strict=True):
            made = compiler.as_computed(output) if isinstance(output, Tensor) else None
            if made is not None and autograd.number(made.grad_fn) >= start:
                by_node[made.grad_fn][made.output_nr] |= own
        for node, by_output in by_node.items():
            compiler.permit_retaining(node)
            edges = _edges(node, inputs, by_output) if len(by_output) > 1 else {}
            node.register_hook(partial(_after_backward, edges))
        return outputs

    return call


def _sources(graph: Any) -> list[set[int]]:
    """For each output, the positions of the inputs that it may depend on."""
    found: dict[Any, set[int]] = {}
    inputs = {node: at for at, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
    for node in graph.graph.nodes:
        needed = node.all_input_nodes
        if node.target is operator.getitem and compiler.is_checkpoint(node.args[0]):
            body, *given = node.args[0].args
            needed = [given[at] for at in _sources(getattr(graph, body.target))[node.args[1]]]
        own = {inputs[node]} if node in inputs else set()
        found[node] = own.union(*(found.get(each, ()) for each in needed))
        if node.op == "output":
            return [found.get(each, set()) for each in node.args[0]]
    return []


def _edges(node: Any, inputs: Sequence[Any], sources: dict[int, set[int]]) -> dict[int, set[int]]:
    """For each of the node's outputs, the positions of the gradients that it has no part in."""
    known: dict[Any, int] = {}  # by a leaf's `id`, or another tensor's edge
    for at, each in enumerate(inputs):
        if isinstance(each, Tensor) and each.requires_grad:
            known[id(each) if each.is_leaf else (each.grad_fn, each.output_nr)] = at
    edges = (id(e[0].variable) if hasattr(e[0], "variable") else e for e in node.next_functions)
    origins = {position: known[edge] for position, edge in enumerate(edges) if edge in known}
    return {
        output: {position for position, at in origins.items() if at not in own}
        for output, own in sources.items()
    }


def _after_backward(unrelated: dict[int, set[int]], grads: Any, given: Any) -> Any:
    if torch.is_grad_enabled():
        raise FsdpFixError(
            "create_graph=True reached compiled code, which torch cannot differentiate twice. "
            "Shard this model without `compile`."
        )
    used = [unrelated.get(at, set()) for at, grad in enumerate(given) if grad is not None]
    dropped = set.intersection(*used) if used else range(len(grads))
    return tuple(None if at in dropped else g for at, g in enumerate(grads)) if dropped else None
