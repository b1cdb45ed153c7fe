"""Whether a module's `forward` calls every member of one of its lists, whatever its input.

The tree cannot tell a stage's blocks from branches of which the input picks one, so this reads the
source. Anything but a plain call or a plain loop, and source that cannot be read, counts as no.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Sequence
from typing import Any

from torch import nn

from .tree import Node

# These packages' source is not read. Their modules call every member of a list, except in the cases
# that `towers.may_skip` knows.
_KNOWN = ("torch", "transformers", "diffusers", "timm", "torchvision")
_EXITS = (ast.Continue, ast.Break, ast.Return)
# Syntax that always evaluates all its children, unlike an `if` or an `and`.
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
_PLAIN = (*_STATEMENTS, ast.Call, ast.BinOp, ast.Subscript, ast.Attribute, ast.Tuple, ast.List)


def always_calls(block: Node, member: Node) -> bool:
    """Whether every call of `block` calls its descendant `member`."""
    while member is not block and (owner := member.parent):
        is_known = type(owner.core).forward.__module__.partition(".")[0] in _KNOWN
        if not is_known and not source_calls(owner, member):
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


def source_calls(owner: Node, child: Node) -> bool:
    """Whether the source shows a call of `child`, or of each member if it is a list."""
    attribute = f"self.{child.key}"
    for statement in _statements(type(owner.core).forward):
        kinds = set(map(type, ast.walk(statement)))
        loop = statement if isinstance(statement, ast.For) else None
        if loop and (name := _member(loop.target, loop.iter, attribute)):
            return kinds.isdisjoint(_EXITS) and _runs(loop.body, name)
        if attribute in _mentions(statement):
            return not isinstance(child.core, nn.ModuleList) and _runs([statement], attribute)
        if ast.Return in kinds:
            return False
    return False


def _member(target: ast.expr, iterable: ast.expr, attribute: str) -> str | None:
    """The loop variable that takes each member of the list `attribute`, if the loop visits them
    all: directly, or through `zip` or `enumerate`."""
    if ast.unparse(iterable) == attribute:
        return ast.unparse(target)
    if not (isinstance(iterable, ast.Call) and isinstance(target, ast.Tuple)):
        return None
    names = {"zip": target.elts, "enumerate": target.elts[1:]}.get(ast.unparse(iterable.func), [])
    pairs = zip(names, iterable.args, strict=False)
    return next(filter(None, (_member(name, arg, attribute) for name, arg in pairs)), None)


def _runs(body: Sequence[ast.AST], name: str) -> bool:
    """Whether `body` mentions `name` in just one place, and always calls it there. If that place is
    an `if`, both branches must call it."""
    uses = [node for node in body if name in _mentions(node)]
    if len(uses) != 1:
        return False
    match use := uses[0]:
        case ast.If():
            return _runs(use.body, name) and _runs(use.orelse, name)
        case ast.IfExp():
            return _runs([use.body], name) and _runs([use.orelse], name)
        case ast.With():
            return _runs(use.body, name)
        case ast.Call() if _callee(use) == name:
            return True
    return isinstance(use, _PLAIN) and _runs(list(ast.iter_child_nodes(use)), name)


def _callee(call: ast.Call) -> str:
    """The source of what `call` calls. For activation checkpointing that is its first argument. No
    other function is trusted to call what it is given."""
    if "checkpoint" not in (name := ast.unparse(call.func)) or not call.args:
        return name
    first = call.args[0]
    if isinstance(first, ast.Call) and first.args:  # such as partial(block, mask=mask)
        first = first.args[0]
    return ast.unparse(first).removesuffix(".__call__")


def _mentions(tree: ast.AST) -> set[str]:
    nodes = ast.walk(tree)
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
