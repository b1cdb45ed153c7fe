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
    """Whether it is such a subclass. A DTensor does not count, nor does the pending result of a
    collective."""
    return hasattr(tensor, "__tensor_flatten__") and not (
        hasattr(tensor, "placements") or hasattr(tensor, "trigger_wait")
    )


def leaves(tensor: Any) -> list[Tensor]:
    """The plain tensors inside a wrapper, or else the tensor itself."""
    if not is_wrapper(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [leaf for child in inner for leaf in leaves(child)]


def nbytes(tensor: Tensor) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in leaves(tensor))


def flat_bytes(leaf: Tensor) -> Tensor:
    """The bytes of a plain tensor, as uint8 of one dimension.

    `view(-1)` will not do: it keeps the stride of a single element, and torch refuses to view a
    tensor as bytes unless that stride is 1.
    """
    return leaf.detach().contiguous().as_strided([leaf.numel()], [1]).view(torch.uint8)


def moved(tensor: Any, device: torch.device, *, copy: bool = False) -> Tensor:
    """`tensor.to(device)`, leaf by leaf. A wrapper's own `to` may dequantise and quantise again."""
    return mapped(tensor, lambda leaf: leaf.to(device, copy=copy))


def mapped(tensor: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    """A detached `tensor`, with `function` applied to each of its leaves."""
    results = (function(leaf.detach()) for leaf in leaves(tensor))
    return ByteLayout.of(tensor).build(results) if is_wrapper(tensor) else next(results)


@dataclass(frozen=True, eq=False)
class ByteLayout:
    """All that is needed to rebuild a wrapper, except the values of its leaves."""

    cls: Any
    context: Any  # as `__tensor_flatten__` returns it
    like: Tensor  # on meta, with the wrapper's shape, strides and dtype
    inner: dict[str, "ByteLayout | Tensor"]  # by attribute name; each plain tensor is on meta

    @classmethod
    def of(cls, wrapper: Any) -> "ByteLayout":
        names, context = wrapper.__tensor_flatten__()
        inner = {
            name: cls.of(child) if is_wrapper(child) else torch.empty_like(child, device="meta")
            for name, child in ((name, getattr(wrapper, name)) for name in names)
        }
        shape, strides = wrapper.shape, wrapper.stride()
        like = torch.empty_strided(shape, strides, dtype=wrapper.dtype, device="meta")
        return cls(type(wrapper), context, like, inner)

    def leaves(self) -> Iterator[Tensor]:
        for child in self.inner.values():
            yield from child.leaves() if isinstance(child, ByteLayout) else [child]

    def build(self, values: Iterator[Tensor]) -> Tensor:
        """A wrapper whose leaves are the next items of `values`, uncopied."""
        inner = {
            name: child.build(values) if isinstance(child, ByteLayout) else next(values)
            for name, child in self.inner.items()
        }
        made = self.cls.__tensor_unflatten__(
            inner, self.context, self.like.shape, self.like.stride()
        )
        device = next(iter(inner.values())).device
        return made if made.device == device else made.to(device)  # `context` may name a device

    @property
    def nbytes(self) -> int:
        """The size of the leaves when they are laid end to end, each of them aligned."""
        return sum(map(_padded, self.leaves()))

    def views(self, data: Tensor) -> Iterator[Tensor]:
        """Each leaf, as a view of `data`, which is a uint8 tensor of `nbytes` elements."""
        like = list(self.leaves())
        for leaf, span in zip(like, data.split(list(map(_padded, like))), strict=True):
            yield span.view(leaf.dtype).as_strided(leaf.shape, leaf.stride())


def aligned(size: int) -> int:
    """The room that a leaf of `size` bytes takes when leaves are laid end to end."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _padded(leaf: Tensor) -> int:
    return aligned(nbytes(leaf))


def as_bytes(wrapper: Tensor) -> Tensor:
    """A copy of the wrapper's leaves, laid end to end as uint8."""
    layout, values = ByteLayout.of(wrapper), leaves(wrapper)
    data = torch.zeros(layout.nbytes, dtype=torch.uint8, device=values[0].device)
    for place, leaf in zip(layout.views(data), values, strict=True):
        place.copy_(leaf.detach())
    return data


def share_unsharded(shard: Any, full: Any) -> None:
    """Give the wrapper `full` those inner tensors of `shard` that sharding has not divided, such as
    one scale for the full tensor."""
    for name in shard.__tensor_flatten__()[0] if shard.shape != full.shape else ():
        if (leaf := getattr(shard, name)).shape == getattr(full, name).shape:
            setattr(full, name, leaf.to(full.device, non_blocking=True))


def any_pair(test: Callable[[Tensor, Tensor], bool], one: Tensor, other: Tensor) -> bool:
    """Whether `test` holds for any leaf of `one` with any leaf of `other`."""
    return any(test(mine, theirs) for mine in leaves(one) for theirs in leaves(other))


def call_plainly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """From a subclass's `__torch_function__`: call `function` as if there were none."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


# The methods and properties of a tensor that only describe it.
_NO_VALUES = """shape dtype device layout ndim nbytes itemsize size dim numel nelement stride
    __len__ element_size is_contiguous is_floating_point is_complex is_inference is_cuda is_cpu
    is_meta is_sparse is_nested is_quantized requires_grad grad_fn is_leaf _base"""


def function_name(function: Any) -> str:
    """The name of the function that `__torch_function__` was given. For a getter or a setter, that
    is the name of the property."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def reads_no_values(name: str) -> bool:
    """Whether this method or property of a tensor only describes it."""
    return name in _NO_VALUES.split()
