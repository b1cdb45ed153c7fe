"""Tensor subclasses that wrap other tensors, such as torchao's, through `__tensor_flatten__`.

Such a wrapper has no bytes of its own, and implements only the operators that its authors needed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes; CUDA's 8-bit matrix products need it


def is_wrapper(tensor: object) -> bool:
    """A DTensor does not count, nor does the pending result of a collective."""
    return hasattr(tensor, "__tensor_flatten__") and not (
        hasattr(tensor, "placements") or hasattr(tensor, "trigger_wait")
    )


def leaves(tensor: Any) -> list[Tensor]:
    """The plain tensors inside a wrapper, or else the tensor itself."""
    if not is_wrapper(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [leaf for each in inner for leaf in leaves(each)]


def nbytes(tensor: Tensor) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in leaves(tensor))


def flat_bytes(leaf: Tensor) -> Tensor:
    """`view(-1)` would keep the stride of a single element, which a view as bytes refuses."""
    return leaf.detach().contiguous().as_strided([leaf.numel()], [1]).view(torch.uint8)


def moved(tensor: Any, device: torch.device, *, copy: bool = False) -> Tensor:
    """`to(device)`. A wrapper's own copy may decode and quantise it again."""
    return mapped(tensor, lambda leaf: leaf.to(device, copy=copy))


def mapped(tensor: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    found = (function(leaf.detach()) for leaf in leaves(tensor))
    return ByteLayout.of(tensor).build(found) if is_wrapper(tensor) else next(found)


@dataclass(frozen=True, eq=False)
class ByteLayout:
    """All of a wrapper but the values of its leaves."""

    cls: Any
    context: Any
    like: Tensor  # on meta, with the wrapper's shape, strides and dtype
    inner: dict[str, "ByteLayout | Tensor"]  # a leaf is on meta

    @classmethod
    def of(cls, wrapper: Any) -> "ByteLayout":
        names, context = wrapper.__tensor_flatten__()
        inner = {
            name: cls.of(each) if is_wrapper(each) else torch.empty_like(each, device="meta")
            for name, each in ((name, getattr(wrapper, name)) for name in names)
        }
        shape, strides = wrapper.shape, wrapper.stride()
        like = torch.empty_strided(shape, strides, dtype=wrapper.dtype, device="meta")
        return cls(type(wrapper), context, like, inner)

    def leaves(self) -> Iterator[Tensor]:
        for each in self.inner.values():
            yield from each.leaves() if isinstance(each, ByteLayout) else [each]

    def build(self, values: Iterator[Tensor]) -> Tensor:
        """A wrapper around the next `values`, which it shares."""
        inner = {
            name: each.build(values) if isinstance(each, ByteLayout) else next(values)
            for name, each in self.inner.items()
        }
        made = self.cls.__tensor_unflatten__(
            inner, self.context, self.like.shape, self.like.stride()
        )
        device = next(iter(inner.values())).device
        return made if made.device == device else made.to(device)  # the context may name one

    @property
    def nbytes(self) -> int:
        """Of the leaves laid end to end."""
        return sum(map(_padded, self.leaves()))

    def views(self, data: Tensor) -> Iterator[Tensor]:
        """Each leaf's place in `data`, which is `nbytes` of uint8."""
        like = list(self.leaves())
        for leaf, part in zip(like, data.split(list(map(_padded, like))), strict=True):
            yield part.view(leaf.dtype).as_strided(leaf.shape, leaf.stride())


def aligned(size: int) -> int:
    """What a leaf of `size` bytes takes among the others."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _padded(leaf: Tensor) -> int:
    return aligned(nbytes(leaf))


def as_bytes(wrapper: Tensor) -> Tensor:
    """A copy of the leaves, laid end to end."""
    layout, found = ByteLayout.of(wrapper), leaves(wrapper)
    data = torch.zeros(layout.nbytes, dtype=torch.uint8, device=found[0].device)
    for place, leaf in zip(layout.views(data), found, strict=True):
        place.copy_(leaf.detach())
    return data


def share_uncut(part: Any, whole: Any) -> None:
    """Give `whole` the inner tensors of which `part`, one of several, has all."""
    for name in part.__tensor_flatten__()[0] if part.shape != whole.shape else ():
        if (leaf := getattr(part, name)).shape == getattr(whole, name).shape:
            setattr(whole, name, leaf.to(whole.device, non_blocking=True))


def any_pair(test: Callable[[Tensor, Tensor], bool], one: Tensor, other: Tensor) -> bool:
    return any(test(mine, theirs) for mine in leaves(one) for theirs in leaves(other))


def call_plainly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """From a subclass's `__torch_function__`: call `function` as if there were none."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


_NO_VALUES = """shape dtype device layout ndim nbytes itemsize size dim numel nelement stride
    __len__ element_size is_contiguous is_floating_point is_complex is_inference is_cuda is_cpu
    is_meta is_sparse is_nested is_quantized requires_grad grad_fn is_leaf _base"""


def function_name(function: Any) -> str:
    """Of what a `__torch_function__` is given. That of a property's getter is the property's."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def reads_no_values(name: str) -> bool:
    """Whether this method or property of a tensor only describes it."""
    return name in _NO_VALUES.split()
