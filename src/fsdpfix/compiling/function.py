"""Calling a function compiled where that can be done, and eagerly where it cannot."""

import logging
import textwrap
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat import compiler
from .gradients import like_eager

_log = logging.getLogger("fsdpfix")


class Compiler:
    """The compiled code that callers of one kind share, such as the blocks of one class."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._calls: dict[tuple[bool, bool], Callable[..., Any]] = {}
        self._first_shapes: dict[Hashable, Hashable] = {}  # by caller
        self._failed: set[Hashable] = set()
        self._said: set[str] = set()
        self._caller: Hashable = None

    def run(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        caller: Hashable,
        shapes: Hashable,
        copy_out: Callable[[Any, Any], Any] | None = None,
    ) -> tuple[Any, bool]:
        """Return the result, and whether it came from compiled code.

        With `copy_out`, that code is a CUDA graph, and its outputs and inputs are given to that.

        A caller's first `shapes` get code of their own, and all others share one with dynamic
        shapes. dynamo would choose by what it has seen so far, and so might recompute a
        checkpoint with other code than its forward pass had.
        """
        variant = self._first_shapes.setdefault(caller, shapes) != shapes, copy_out is not None
        attempt = caller, variant, torch.is_grad_enabled()
        if attempt in self._failed or compiler.is_observed():
            return function(*args, **kwargs), False
        if variant not in self._calls:
            self._calls[variant] = compiler.compiled_call(
                self._device, *variant, partial(self._wrap, copy_out)
            )
        self._caller = caller
        try:
            return self._calls[variant](function, args, kwargs), True
        except compiler.NotCompiled:
            return function(*args, **kwargs), False
        except compiler.failures() as error:
            reason = _first_line(error)
        # If this raises too, the fault is the caller's, and the next call may well compile.
        result = function(*args, **kwargs)
        self._failed.add(attempt)
        self.say_why(reason)
        return result, False

    def _wrap(
        self, copy_out: Any, graph: Any, inputs: Any, compile_graph: Callable[[], Any]
    ) -> Any:
        """A probe that a hook trains on detached states must not share a node with the block."""
        own = set(map(id, self._caller.parameters())) if isinstance(self._caller, nn.Module) else ()
        for each in inputs:
            if isinstance(each, nn.Parameter) and each.requires_grad and id(each) not in own:
                raise NotImplementedError("it uses a trained weight from outside itself")
        run = like_eager(graph, compile_graph)
        return run if copy_out is None else lambda *given: copy_out(run(*given), given)

    def say_why(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            _log.warning("fsdpfix runs %s without compiling it: %s.", self._name, reason)


def _first_line(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
    explained = [line.partition(": ")[2] for line in lines if line.startswith("Explanation: ")]
    return textwrap.shorten((explained or lines or [type(cause).__name__])[0], 300).rstrip(".")
