"""Finding out whether an optimizer steps shards as it would step the full weights.

One that takes a norm or a sum of what it is given, as Prodigy does, gets a different value on each
rank. So in a trial, a second optimizer of the same kind takes a few steps on a small matrix, once
unsharded and once sharded, and the updates are compared.
"""

import copy
import inspect
import io
import random
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp1, fsdp2, meshes, tensors
from .ranks import Ranks

# The gradient's scale in each step of the trial. Some optimizers begin as Adam, and adapt only
# later. Others clip a spike, lift a dip, or project a gradient that is orthogonal to the weight.
_SCALES = 1, 1, 1, 1, 1, 1, 1, 1, 0.01, 10, 1, 0
# The share by which a shard's update may differ. Products of sharded matrices round differently in
# bfloat16. FSDP1's flat shards are never multiplied as matrices.
_TOLERANCE, _FLAT_TOLERANCE = 0.05, 1e-3
# Refused by class name, with these reasons. The trial either cannot run them, since they need
# parameter names or a closure, or could not say why they fail.
_KNOWN = {
    "adafactor": "keeps statistics of each weight's rows and columns",
    "lorafa": "multiplies each gradient by the full lora_A",
    "riemannian": "multiplies each gradient by the full lora_A or lora_B",
    "lbfgs": "takes all the weights as one vector",
}
_UNTRIED = (
    "could not be tried on a small matrix, so it may need full weights (if it treats each element "
    "by itself, set `is_elementwise = True` on it)"
)
_PER_GROUP = "lr", "initial_lr", "name", "param_names"  # groups that differ only in these are alike
Build = Callable[[nn.Parameter], Any]  # makes an optimizer for one parameter


@dataclass(frozen=True)
class Kind:
    """What it takes to build another optimizer like a given one."""

    cls: Any
    settings: Mapping[str, Any]  # candidates for the constructor's keywords
    given: Any = None  # the optimizer itself, if it has been built yet
    group: int = 0  # the number of the parameter group that `settings` are from

    @classmethod
    def of(cls, optimizer: Any, number: int = 0) -> "Kind":
        defaults = vars(optimizer).get("defaults", {})
        group = optimizer.param_groups[number] if optimizer.param_groups else {}
        # The first learning rate that is not zero, since a warm-up may have set the group's to 0.
        rates = defaults.get("lr"), group.get("initial_lr"), group.get("lr")
        rate = {"lr": next(filter(None, rates), rates[0])} if "lr" in defaults else {}
        return cls(
            type(optimizer), {**vars(optimizer), **defaults, **group, **rate}, optimizer, number
        )

    def known_objection(self, *, flat: bool) -> str | None:
        """Why it cannot step shards, if its class alone tells. `flat` means FSDP1's shards."""
        names = " ".join(base.__name__ for base in self.cls.__mro__).lower()
        if not flat and any(c.__module__.startswith("bitsandbytes") for c in self.cls.__mro__):
            return "has kernels that take only plain tensors"
        return next((reason for name, reason in _KNOWN.items() if name in names), None)

    def objection(self, ranks: Ranks, like: Any = None) -> str | None:
        """Why it cannot step shards, or None. Every one of `ranks` must call this.

        The shards are DTensors on the mesh of the DTensor `like`, or FSDP1's if that is None.
        """
        reason = self.known_objection(flat=like is None)
        if reason or ranks.simulated or self.cls.step.__module__.startswith("torch.optim"):
            return reason
        if getattr(self.given or self.cls, "is_elementwise", False):
            return None
        shard = partial(_flat_shard, ranks.shard_group) if like is None else partial(_shard, like)
        with ExitStack() as stack:
            on_cuda = [ranks.device] if ranks.device.type == "cuda" else []
            stack.enter_context(torch.random.fork_rng(on_cuda))
            stack.callback(random.setstate, random.getstate())
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            for param in self.params:
                stack.enter_context(fsdp2.setting(param, grad=None))
            found = [kind.trial(ranks, shard) for kind in self._for_each_group()]
            untried, fails, differs = ranks.maximum(list(map(any, zip(*found, strict=True))))
        if fails or differs:
            return "fails on shards" if fails else "updates a shard differently from a full weight"
        # A class is tried again once it is built. A wrapper's inner optimizer is tried in its step,
        # and the norm that a wrapper such as SAM takes of a DTensor is over all ranks.
        is_excused = self.given is None or (self._is_wrapper and like is not None)
        return _UNTRIED if untried and not is_excused else None

    def _for_each_group(self) -> list["Kind"]:
        """A `Kind` for each parameter group with settings of its own. One group is not enough: Lamb
        takes no norm in a group without weight decay."""
        numbers: dict[str, int] = {}
        for number, group in enumerate(getattr(self.given, "param_groups", ())):
            settings = {k: v for k, v in group.items() if k not in _PER_GROUP and _is_plain(v)}
            numbers |= {repr(settings): number} if group["params"] else {}
        return [Kind.of(self.given, number) for number in numbers.values()] or [self]

    @property
    def params(self) -> list[Tensor]:
        return [p for group in getattr(self.given, "param_groups", ()) for p in group["params"]]

    @property
    def _is_wrapper(self) -> bool:
        return any(isinstance(each, torch.optim.Optimizer) for each in _leaves(self.settings))

    def trial(self, ranks: Ranks, shard: Callable[[Tensor], Tensor]) -> tuple[bool, bool, bool]:
        """Return whether no trial could be set up, whether the optimizer raises on shards, and
        whether its update of a shard differs."""
        # Some optimizers take only one dtype.
        dtypes = dict.fromkeys([torch.float32, *(p.dtype for p in self.params if p.requires_grad)])
        builds = self._construct, self._construct_around_sgd, self._copy
        for build, dtype, step in product(builds, dtypes, (_step, _step_by_closure, _step_alike)):
            update, full = partial(_update, build, dtype, step, ranks), None
            with suppress(Exception):  # it needs more than its settings and a matrix
                full, again = update(Tensor.clone), update(Tensor.clone)
            # A copy that does nothing has lost what told it which parameters to step.
            if (
                full is None
                or _differ(again, full)
                or (build != self._construct and not full.any())
            ):
                continue
            try:
                return False, False, _differ(update(shard), shard(full))
            except Exception:
                return False, True, False
        return True, False, False

    def _construct(self, param: nn.Parameter) -> Any:
        return self.cls([param], **_inert(self._keywords(self.settings), param))

    def _construct_around_sgd(self, param: nn.Parameter) -> Any:
        """For a wrapper, whose constructor takes another optimizer. Its parameter groups hold the
        inner optimizer's settings, so the keywords come from its own attributes."""
        keywords = self._keywords(vars(self.given))
        return self.cls(_plain_sgd(param), **_inert(keywords, param))

    def _copy(self, param: nn.Parameter) -> Any:
        """For a constructor that takes a model, or an argument that it does not keep."""
        twin = object.__new__(self.cls)
        # A scheduler puts a wrapper of `step` on the optimizer.
        vars(twin).update(_inert({k: v for k, v in vars(self.given).items() if k != "step"}, param))
        group = {**twin.param_groups[self.group], "params": [param]}
        group["lr"] = self.settings.get("lr")
        torch.optim.Optimizer.__init__(twin, [group], twin.defaults)
        return twin

    def _keywords(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        names: list[str] = []
        for cls in self.cls.__mro__:  # for as long as each class passes `**kwargs` on
            taken = list(inspect.signature(cls.__init__).parameters.values())[2:]
            names += [arg.name for arg in taken if arg.name != "defaults"]
            if all(arg.kind is not arg.VAR_KEYWORD for arg in taken):
                break
        given = {name: settings[name] for name in names if name in settings}
        return {k: v for k, v in given.items() if _is_plain(v) or _is_free_function(v)}


def _step(optimizer: Any) -> None:
    optimizer.step()


def _step_by_closure(optimizer: Any) -> None:
    """It returns no loss. Each rank has its own, so an optimizer must not use it."""
    optimizer.step(lambda: None)


def _step_alike(optimizer: Any) -> None:
    """For an optimizer that draws random numbers."""
    with tensors.ConstantDraws():
        optimizer.step()


def _update(
    build: Build, dtype: torch.dtype, step: Any, ranks: Ranks, shard: Callable[[Tensor], Tensor]
) -> Tensor:
    """The change that a few steps make to the shard of a small matrix.

    Its rows differ in scale, and the gradients of the later rows are new in each step, so that no
    statistic of one shard equals that of the matrix. `step` takes one step.
    """
    rows = ranks.size * -(-8 // ranks.size)
    seeded = torch.Generator().manual_seed(0)
    values = torch.randn(2 + len(_SCALES), rows, 4, generator=seeded, device="cpu")
    values *= torch.logspace(0, 1, rows, device="cpu")[:, None]
    start, grad, *draws = values.to(ranks.device, dtype)
    param = nn.Parameter(shard(start := start / 1000))
    vars(param).update(fsdp1.FLATTENED if param.ndim == 1 else {})  # Prodigy looks for it
    random.seed(0)
    optimizer = build(param)
    getattr(optimizer, "train", list)()  # schedule-free optimizers have modes
    for scale, draw in zip(_SCALES, draws, strict=True):
        grad[rows // 2 :] = draw[rows // 2 :]
        param.grad = shard(grad * scale)
        step(optimizer)
    return param.detach() - shard(start)


def _plain_sgd(param: nn.Parameter) -> torch.optim.SGD:
    """Takes the place of a wrapper's inner optimizer, so that the trial tests the wrapper alone."""
    return torch.optim.SGD([param], lr=0.1)


def _inert(value: Any, param: nn.Parameter) -> Any:
    """A copy of an optimizer's attribute through which the trial can change only its `param`."""
    if isinstance(value, torch.optim.Optimizer):
        return _plain_sgd(param)
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({key: _inert(each, param) for key, each in value.items()})
        return copied
    if type(value) in (list, tuple, set):
        return type(value)(_inert(each, param) for each in value)
    return copy.deepcopy(value) if _is_plain(value) else _InPlaceOf(value, param)


class _InPlaceOf:
    """Stands for a schedule, a logger or a model of the user's, which the trial must not disturb.

    Whatever is given a weight or a gradient is a part of the update, and cannot be left out.
    """

    def __init__(self, original: Any, param: nn.Parameter) -> None:
        self._original, self._param = original, param

    def __getattr__(self, name: str) -> Any:
        if name == "parameters" and isinstance(self._original, nn.Module):
            return lambda: iter([self._param])
        return _inert(getattr(self._original, name), self._param)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, Tensor) and each.ndim for each in _leaves([args, kwargs])):
            return 0.5  # fit for a rate or a momentum
        if not _is_free_function(self._original):
            raise NotImplementedError
        return self._original(*args, **kwargs)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    return [x for each in value for x in _leaves(each)] if type(value) in (list, tuple) else [value]


def _is_free_function(value: Any) -> bool:
    return inspect.isfunction(value) and not value.__closure__


def _is_plain(setting: Any) -> bool:
    """Whether the trial's optimizer may be given `setting`. It must get no model, callback or
    optimizer of the user's, which it could change."""
    if isinstance(setting, tuple | list):
        return all(map(_is_plain, setting))
    is_number = isinstance(setting, Tensor) and not setting.ndim and not setting.requires_grad
    return is_number or isinstance(
        setting, int | float | str | Enum | torch.dtype | torch.device | None
    )


def _differ(got: Tensor, expected: Tensor) -> bool:
    got, expected = tensors.local(got), tensors.local(expected)
    tolerance = _FLAT_TOLERANCE if got.ndim == 1 else _TOLERANCE
    return not (got - expected).norm() <= tolerance * expected.norm()  # NaN differs


def _flat_shard(group: Any, full: Tensor) -> Tensor:
    return full.flatten().chunk(group.size())[group.rank()].clone()


def _shard(like: Any, full: Tensor) -> Tensor:
    mesh = like.device_mesh
    placements = [p if p.is_replicate() else meshes.shard(0) for p in like.placements]
    local = full
    for axis in (axis for axis, p in enumerate(placements) if p.is_shard()):
        local = meshes.chunk(local, 0, mesh.size(axis), mesh.get_local_rank(axis))
    return tensors.from_local(local.clone(), mesh, placements, full.shape)
