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
    """The compiled code that callers of one kind share, such as the blocks of one class. `name` is
    what warnings call them."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._calls: dict[tuple[bool, bool], Callable[..., Any]] = {}  # by (dynamic, CUDA graph)
        self._first_shapes: dict[Hashable, Hashable] = {}  # by caller
        self._failed: set[Hashable] = set()
        self._said: set[str] = set()
        self._caller: Hashable = None  # of the latest `run`, for `_wrap`

    def run(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        caller: Hashable,
        shapes: Hashable,
        copy_out: Callable[[Any, Any], Any] | None = None,
    ) -> tuple[Any, bool]:
        """Call `function`. Return its result, and whether that came from compiled code.

        With `copy_out`, the code runs as a CUDA graph, and `copy_out(outputs, inputs)` gives the
        outputs to use.

        The first `shapes` of each `caller` get code with static shapes, and all other shapes share
        code with dynamic shapes. dynamo would choose by the shapes that it has seen so far, and so
        might recompute a checkpoint with other code than its forward pass ran.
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
        # If the eager call raises too, the arguments were at fault, and the next call may compile.
        # So the failure is recorded only afterwards.
        result = function(*args, **kwargs)
        self._failed.add(attempt)
        self.say_why(reason)
        return result, False

    def _wrap(
        self, copy_out: Any, graph: Any, inputs: Any, compile_graph: Callable[[], Any]
    ) -> Any:
        """Compile one of dynamo's graphs, unless it uses a trainable weight from outside the
        caller.

        A forward hook may train such a weight, as a linear probe on detached hidden states does. It
        must not share the one autograd node of the compiled block.
        """
        own = set(map(id, self._caller.parameters())) if isinstance(self._caller, nn.Module) else ()
        for value in inputs:
            if isinstance(value, nn.Parameter) and value.requires_grad and id(value) not in own:
                raise NotImplementedError("it uses a trained weight from outside itself")
        run = like_eager(graph, compile_graph)
        return run if copy_out is None else lambda *given: copy_out(run(*given), given)

    def say_why(self, reason: str) -> None:
        """Log, once for each reason, that calls run without being compiled."""
        if reason not in self._said:
            self._said.add(reason)
            _log.warning("fsdpfix runs %s without compiling it: %s.", self._name, reason)


def _first_line(error: BaseException) -> str:
    cause = getattr(error, "inner_exception", error)
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
    explained = [line.partition(": ")[2] for line in lines if line.startswith("Explanation: ")]
    return textwrap.shorten((explained or lines or [type(cause).__name__])[0], 300).rstrip(".")
