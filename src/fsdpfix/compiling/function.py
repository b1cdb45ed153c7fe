"""Calling a function compiled where that can be done, and eagerly where it cannot."""

import logging
import textwrap
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..common import backward, calls
from ..compat import autograd, compiler
from ..errors import FsdpFixError

_log = logging.getLogger("fsdpfix")


class Compiler:
    """The compiled code that callers of one kind share, such as the blocks of one class."""

    def __init__(self, name: str, device: torch.device, before_eager: Callable[[], None]) -> None:
        self._name, self._device, self._before_eager = name, device, before_eager
        self._calls: dict[tuple[bool, bool], Callable[..., Any]] = {}
        self._first_shapes: dict[Hashable, Hashable] = {}  # by caller
        self._failed: set[Hashable] = set()
        self._said: set[str] = set()

    def run(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        caller: Hashable,
        shapes: Hashable,
        cuda_graph: bool = False,
    ) -> tuple[Any, bool]:
        """Return the result, and whether it came from compiled code.

        A caller's first `shapes` get code of their own, and all others share one with dynamic
        shapes. dynamo would choose by what it has seen so far, and so might recompute a
        checkpoint with other code than its forward pass had.
        """
        variant = self._first_shapes.setdefault(caller, shapes) != shapes, cuda_graph
        attempt = caller, variant, torch.is_grad_enabled()
        if attempt in self._failed or compiler.is_observed():
            return self.run_eagerly(function, args, kwargs), False
        if variant not in self._calls:
            self._calls[variant] = compiler.compiled_call(self._device, *variant)
        start = autograd.next_number()
        try:
            result = self._calls[variant](function, args, kwargs)
        except compiler.NotCompiled:
            return self.run_eagerly(function, args, kwargs), False
        except compiler.failures() as error:
            reason = _first_line(error)
        else:
            for node in calls.made_since(start, backward.in_graph(result)):
                node.register_prehook(_refuse_create_graph)
                compiler.permit_retaining(node)
            return result, True
        # If this raises too, the fault is the caller's, and the next call may well compile.
        result = self.run_eagerly(function, args, kwargs)
        self._failed.add(attempt)
        self.say_why(reason)
        return result, False

    def run_eagerly(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._before_eager()
        return function(*args, **kwargs)

    def say_why(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            _log.warning("fsdpfix runs %s without compiling it: %s.", self._name, reason)


def _refuse_create_graph(grads: Any) -> None:
    if torch.is_grad_enabled():
        raise FsdpFixError(
            "create_graph=True reached compiled code, which torch cannot differentiate twice. "
            "Shard this model without `compile`."
        )


def _first_line(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
    explained = [line.partition(": ")[2] for line in lines if line.startswith("Explanation: ")]
    return textwrap.shorten((explained or lines or [type(cause).__name__])[0], 300).rstrip(".")
