"""Making the backward pass of compiled code give the gradients that eager code gives.

A compiled graph is one autograd node. If the loss ignores one of its outputs, torch passes in zeros
for that output, so the parameters behind it get a gradient of zeros where they should get None.
AdamW then decays them. The last block of Qwen-Image has such an output.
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
    """Compile dynamo's `graph`. Each call hooks its node, to drop the gradients that eager code
    would not compute."""
    sources = _sources(graph)  # before the compiler changes the graph
    run = compile_graph()

    def call(*inputs: Any) -> Any:
        start, outputs = autograd.next_number(), run(*inputs)
        by_node: dict[Any, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for output, needed in zip(outputs, sources, strict=True):
            made = compiler.as_computed(output) if isinstance(output, Tensor) else None
            if made is not None and autograd.number(made.grad_fn) >= start:
                by_node[made.grad_fn][made.output_nr] |= needed
        for node, by_output in by_node.items():
            compiler.permit_retaining(node)
            edges = _edges(node, inputs, by_output) if len(by_output) > 1 else {}
            node.register_hook(partial(_after_backward, edges))
        return outputs

    return call


def _sources(graph: Any) -> list[set[int]]:
    """For each output, the positions of the inputs that it may depend on."""
    sources: dict[Any, set[int]] = {}
    inputs = {node: at for at, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
    for node in graph.graph.nodes:
        needed = node.all_input_nodes
        if node.target is operator.getitem and compiler.is_checkpoint(node.args[0]):
            body, *given = node.args[0].args
            needed = [given[at] for at in _sources(getattr(graph, body.target))[node.args[1]]]
        itself = {inputs[node]} if node in inputs else set()
        sources[node] = itself.union(*(sources.get(arg, ()) for arg in needed))
        if node.op == "output":
            return [sources.get(arg, set()) for arg in node.args[0]]
    return []


def _edges(node: Any, inputs: Sequence[Any], sources: dict[int, set[int]]) -> dict[int, set[int]]:
    """For each output of `node`, the positions of the gradients that do not depend on it."""
    known: dict[Any, int] = {}  # input positions, by a leaf's `id` or another tensor's edge
    for at, tensor in enumerate(inputs):
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            known[id(tensor) if tensor.is_leaf else (tensor.grad_fn, tensor.output_nr)] = at
    edges = (id(e[0].variable) if hasattr(e[0], "variable") else e for e in node.next_functions)
    origins = {position: known[edge] for position, edge in enumerate(edges) if edge in known}
    return {
        output: {position for position, at in origins.items() if at not in needed}
        for output, needed in sources.items()
    }


def refuse_create_graph() -> None:
    """Raise if the running backward pass has `create_graph=True`, which turns grad mode on."""
    if torch.is_grad_enabled():
        raise FsdpFixError(
            "create_graph=True reached compiled code, which torch cannot differentiate twice. "
            "Shard this model without `compile`."
        )


def _after_backward(unrelated: dict[int, set[int]], grads: Any, given: Any) -> Any:
    """Replace with None each of `grads` that is unrelated to every output that was `given` a
    gradient."""
    refuse_create_graph()
    used = [unrelated.get(at, set()) for at, grad in enumerate(given) if grad is not None]
    dropped = set.intersection(*used) if used else range(len(grads))
    return tuple(None if at in dropped else g for at, g in enumerate(grads)) if dropped else None
