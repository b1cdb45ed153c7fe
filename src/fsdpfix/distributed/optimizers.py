"""Finding out whether an optimizer steps shards as it would step whole weights.

One that takes a norm or a sum of what it is given, as Prodigy does, gets another value on each
rank. So a second optimizer of its kind takes a few steps on a small matrix, whole and then sharded.
"""

import inspect
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import fsdp1, fsdp2, meshes, tensors
from .ranks import Ranks

_STEPS = 12  # some begin as Adam, and adapt only later
_TOLERANCE = 0.05  # of the update. Products of shards round differently in bfloat16.
# The trial cannot build these, which need names or a closure, or would not say why they fail.
_KNOWN = {
    "adafactor": "keeps statistics of each weight's rows and columns",
    "lorafa": "multiplies each gradient by a whole lora_A",
    "riemannian": "multiplies each gradient by a whole lora_A or lora_B",
    "lbfgs": "takes all the weights as one vector",
}


@dataclass(frozen=True)
class Kind:
    """What it takes to build another optimizer like a given one."""

    cls: Any
    settings: Mapping[str, Any]  # those that the constructor does not name are left out
    params: Sequence[Tensor] = ()  # of the given one, whose gradients the trial must not reach

    @classmethod
    def of(cls, optimizer: Any) -> "Kind":
        defaults = vars(optimizer).get("defaults", {})
        group: dict[str, Any] = next(iter(optimizer.param_groups), {})
        rate = {"lr": defaults["lr"]} if "lr" in defaults else {}  # a warm-up starts from zero
        params = [param for each in optimizer.param_groups for param in each["params"]]
        return cls(type(optimizer), {**vars(optimizer), **defaults, **group, **rate}, params)

    def known_objection(self, *, flat: bool) -> str | None:
        names = " ".join(each.__name__ for each in self.cls.__mro__).lower()
        if not flat and any(e.__module__.startswith("bitsandbytes") for e in self.cls.__mro__):
            return "has kernels that take only plain tensors"
        return next((reason for name, reason in _KNOWN.items() if name in names), None)

    def objection(self, ranks: Ranks, like: Any = None) -> str | None:
        """Why it cannot step DTensors that are sharded `like` that one, or else FSDP1's flat
        shards. Every one of `ranks` must call this."""
        reason = self.known_objection(flat=like is None)
        if reason or ranks.simulated or self.cls.step.__module__.startswith("torch.optim"):
            return reason
        shard = partial(_flat_shard, ranks.shard_group) if like is None else partial(_shard, like)
        with ExitStack() as stack:
            on_cuda = [ranks.device] if ranks.device.type == "cuda" else []
            stack.enter_context(torch.random.fork_rng(on_cuda))
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            for param in self.params:
                stack.enter_context(fsdp2.setting(param, grad=None))
            unknown, fails, differs = ranks.maximum(self._try(ranks, shard))
        if unknown or not (fails or differs):
            return None
        return "fails on shards" if fails else "updates a shard otherwise than a whole weight"

    def _try(self, ranks: Ranks, shard: Callable[[Tensor], Tensor]) -> tuple[bool, bool, bool]:
        """Whether nothing can be told, whether it fails on shards, and whether they differ."""
        try:
            whole, again = (self._update(ranks, Tensor.clone) for _ in range(2))
        except Exception:  # it needs more than its settings and a matrix
            return True, False, False
        is_random = _differ(again, whole)
        try:
            return is_random, False, _differ(self._update(ranks, shard), shard(whole))
        except Exception:
            return False, True, False

    def _update(self, ranks: Ranks, shard: Callable[[Tensor], Tensor]) -> Tensor:
        """The rows differ in scale, and the later ones' gradients change sign at each step."""
        rows = ranks.size * -(-8 // ranks.size)
        values = torch.randn(2, rows, 4, generator=torch.Generator().manual_seed(0), device="cpu")
        start, grad = values.to(ranks.device) * torch.logspace(0, 1, rows).to(ranks.device)[:, None]
        param = nn.Parameter(shard(start := start / 1000))
        vars(param).update(fsdp1.FLATTENED if param.ndim == 1 else {})  # Prodigy looks for it
        optimizer = self.cls([param], **self._keywords())
        getattr(optimizer, "train", list)()  # schedule-free optimizers have modes
        for _ in range(_STEPS):
            grad[rows // 2 :] *= -1
            param.grad = shard(grad)
            optimizer.step()
        return param.detach() - shard(start)

    def _keywords(self) -> dict[str, Any]:
        names: list[str] = []
        for cls in self.cls.__mro__:  # as long as each passes `**kwargs` on
            taken = list(inspect.signature(cls.__init__).parameters.values())[2:]
            names += [each.name for each in taken if each.name != "defaults"]
            if all(each.kind is not each.VAR_KEYWORD for each in taken):
                break
        given = {name: self.settings[name] for name in names if name in self.settings}
        return {name: value for name, value in given.items() if _is_plain(value)}


def _is_plain(setting: Any) -> bool:
    """The second optimizer must get no model, callback or optimizer of the user's."""
    if isinstance(setting, tuple | list):
        return all(map(_is_plain, setting))
    is_number = isinstance(setting, Tensor) and not setting.ndim and not setting.requires_grad
    return is_number or isinstance(setting, int | float | str | torch.dtype | None)


def _differ(got: Tensor, expected: Tensor) -> bool:
    got, expected = tensors.local(got), tensors.local(expected)
    return bool((got - expected).norm() > _TOLERANCE * expected.norm())


def _flat_shard(group: Any, whole: Tensor) -> Tensor:
    return whole.flatten().chunk(group.size())[group.rank()].clone()


def _shard(like: Any, whole: Tensor) -> Tensor:
    mesh = like.device_mesh
    placements = [each if each.is_replicate() else meshes.shard(0) for each in like.placements]
    mine = whole
    for axis in (axis for axis, each in enumerate(placements) if each.is_shard()):
        mine = meshes.chunk(mine, 0, mesh.size(axis), mesh.get_local_rank(axis))
    return tensors.from_local(mine.clone(), mesh, placements, whole.shape)
