"""Whether a module's `forward` calls every member of one of its lists, whatever its input.

The tree cannot tell a stage's blocks from branches of which the input picks one, so this reads the
source. Anything but a plain call or a plain loop, and source that cannot be read, counts as no.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

from torch import nn

from .tree import Node

# Their stages run all their blocks, but for what `towers.may_skip` knows of.
_KNOWN = ("torch", "transformers", "diffusers", "timm", "torchvision")
_BRANCHING = (ast.IfExp, ast.BoolOp, ast.Continue, ast.Break, ast.Return, ast.While, ast.Try)


def always_calls(block: Node, member: Node) -> bool:
    while member is not block and (owner := member.parent):
        forward = type(owner.core).forward
        if forward.__module__.partition(".")[0] not in _KNOWN and not _calls(forward, member):
            return False
        member = owner
    return True


@functools.cache
def _statements(forward: Any) -> list[ast.stmt]:
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    return function.body if isinstance(function, ast.FunctionDef) else []


def _calls(forward: Any, child: Node) -> bool:
    own = f"self.{child.key}"
    for statement in _statements(forward):
        if isinstance(statement, ast.For) and own in _arguments(statement.iter):
            return _loop_calls(statement.body, _mentions([statement.target]))
        if own in _mentions([statement]):
            is_module = not isinstance(child.core, nn.ModuleList)
            return is_module and _is_plain(statement) and own in _callees(statement)
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return False
    return False


def _loop_calls(body: list[ast.stmt], names: set[str]) -> bool:
    """Both sides of an `if` must call the member, as they do for activation checkpointing."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    reads = (node.value for node in nodes if isinstance(node, ast.Attribute | ast.Subscript))
    if any(isinstance(node, _BRANCHING) for node in nodes) or names & set(map(ast.unparse, reads)):
        return False
    sides = (node for node in nodes if isinstance(node, ast.If | ast.For))
    return all(names & _mentions(node.body) == names & _mentions(node.orelse) for node in sides)


def _is_plain(statement: ast.stmt) -> bool:
    inner = list(ast.walk(statement))[1:]
    return not any(isinstance(node, (ast.stmt, *_BRANCHING)) for node in inner)


def _callees(statement: ast.stmt) -> set[str]:
    return {ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)}


def _arguments(iterable: ast.expr) -> set[str]:
    """What a loop runs through whole."""
    if isinstance(iterable, ast.Call) and ast.unparse(iterable.func) in ("enumerate", "zip"):
        return {name for argument in iterable.args for name in _arguments(argument)}
    return {ast.unparse(iterable)}


def _mentions(trees: Iterable[ast.AST]) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
