"""Whether a module's `forward` calls every member of one of its lists, whatever its input.

The tree cannot tell a stage's blocks from branches of which the input picks one, so this reads the
source. Anything but a plain call or a plain loop, and source that cannot be read, counts as no.
"""

import ast
import functools
import inspect
import textwrap
from typing import Any

from torch import nn

from .tree import Node

# Their stages run all their blocks, but for what `towers.may_skip` knows of.
_KNOWN = ("torch", "transformers", "diffusers", "timm", "torchvision")
_EXITS = (ast.Continue, ast.Break, ast.Return)
_BRANCHING = (ast.stmt, ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension)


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
        if isinstance(statement, ast.For) and (
            name := _member(statement.target, statement.iter, own)
        ):
            inside = list(ast.walk(statement))
            return not any(isinstance(node, _EXITS) for node in inside) and _runs(
                statement.body, name
            )
        if own in _mentions(statement):
            return not isinstance(child.core, nn.ModuleList) and _runs([statement], own)
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return False
    return False


def _member(target: ast.expr, iterable: ast.expr, own: str) -> str | None:
    """What a loop calls the members of the list `own`, if it runs through them all."""
    if ast.unparse(iterable) == own:
        return ast.unparse(target)
    if not (isinstance(iterable, ast.Call) and isinstance(target, ast.Tuple)):
        return None
    names = {"zip": target.elts, "enumerate": target.elts[1:]}.get(ast.unparse(iterable.func), [])
    pairs = zip(names, iterable.args, strict=False)
    return next(filter(None, (_member(name, each, own) for name, each in pairs)), None)


def _runs(body: list[ast.stmt], name: str) -> bool:
    """Whether `body` uses `name` once, in a call. Both sides of an `if` must."""
    uses = [statement for statement in body if name in _mentions(statement)]
    if len(uses) != 1:
        return False
    if isinstance(use := uses[0], ast.If):
        return _runs(use.body, name) and _runs(use.orelse, name)
    if isinstance(use, ast.With):
        return _runs(use.body, name)
    inner = list(ast.walk(use))[1:]
    is_plain = not any(isinstance(node, _BRANCHING) for node in inner)
    return is_plain and any(_callee(node) == name for node in inner if isinstance(node, ast.Call))


def _callee(call: ast.Call) -> str:
    """Activation checkpointing calls its first argument. Any other function may not."""
    if "checkpoint" not in (name := ast.unparse(call.func)) or not call.args:
        return name
    first = call.args[0]
    if isinstance(first, ast.Call) and first.args:  # such as partial(block, mask=mask)
        first = first.args[0]
    return ast.unparse(first).removesuffix(".__call__")


def _mentions(tree: ast.AST) -> set[str]:
    nodes = ast.walk(tree)
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
