"""Turning a quantised parameter into a plain tensor that FSDP can shard, and back.

scheme                       what is sharded                    what every rank holds in full
bitsandbytes, 4 or 8 bits    the packed weight                  its scales
a frozen tensor subclass     its inner tensors, as bytes        nothing
FP8                          the weight and its scales          a scale that is a scalar
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import modules, subclasses, tensors
from ..compat.subclasses import ByteLayout
from . import bnb, foreign, fp8


@dataclass(frozen=True, eq=False)
class Packing:
    """How to rebuild a quantised parameter from its all-gathered `payload`.

    With no field set, it marks a plain parameter that must never be cast.
    """

    cls: Any = None  # bitsandbytes' subclass of `Parameter`
    attributes: dict[str, Any] = field(default_factory=dict)  # of such a parameter, like its scales
    layout: ByteLayout | None = None  # for a tensor subclass, such as torchao's

    @property
    def is_plain(self) -> bool:
        return self.cls is None and self.layout is None

    def restore(self, data: Tensor) -> nn.Parameter:
        """The frozen parameter that a layer computes with. It shares the memory of `data`."""
        if self.layout:
            return nn.Parameter(self.layout.build(self.layout.views(data.data)), False)
        made = nn.Parameter.__new__(self.cls or nn.Parameter, data.data, False)
        vars(made).update(self.attributes)
        return made

    def attach(self, shard: Tensor) -> None:
        """Mark `shard` with this packing, and give it the attributes that bitsandbytes and PEFT
        read from a weight, such as `quant_state`."""
        vars(shard).update(self.attributes, **{tensors.PACKING: self})
        if self.cls is not None:
            # torch's `get_model_state_dict` looks up each key, such as `weight.absmax`, by name.
            like = self.restore(torch.empty(0))
            for key, value in vars(self.cls).items():
                if isinstance(value, property) and not hasattr(Tensor, key) and hasattr(like, key):
                    vars(shard)[key] = getattr(like, key)


def of(param: Any) -> Packing | None:
    """The packing of a parameter or a shard. None if it is not quantised, or is the shard of a
    tensor subclass that `shards_itself`."""
    if known := vars(param).get(tensors.PACKING):
        return known
    if tensors.is_dtensor(param) or not tensors.is_packed(param):
        return None
    if subclasses.is_wrapper(param):
        return Packing(layout=ByteLayout.of(param))
    public = {key: value for key, value in vars(param).items() if key[0] != "_"}
    return Packing(
        type(param), public | {"CB": None} if "CB" in public else public
    )  # CB aliases the weight


def payload(param: Tensor) -> Tensor:
    """The plain tensor that is sharded in place of the full parameter `param`."""
    return subclasses.as_bytes(param) if subclasses.is_wrapper(param) else param.data


def shards_itself(param: Any, shards: int) -> bool:
    """Whether `param` is a tensor subclass that FSDP2 can shard as it is.

    It must implement FSDP2's all-gather extensions. A frozen one must also divide evenly into
    `shards`, and is otherwise sharded as bytes.
    """
    if not hasattr(param, "fsdp_pre_all_gather"):
        return False
    if param.requires_grad:
        return True
    try:
        # With one rank, FSDP2 passes on only the first of the tensors that it should all-gather.
        return shards > 1 and len(torch.chunk(param, shards)[-1]) * shards == len(param)
    except (AssertionError, RuntimeError):
        return False


def prepare(model: nn.Module) -> None:
    """Prepare the quantised layers of `model` for sharding, and mark the weights that must not be
    cast."""
    for module in modules.walk(model):
        bnb.prepare(module)
        for codes in filter(tensors.holds_values, foreign.codes(module).values()):
            vars(codes)[tensors.PACKING] = Packing()  # bytes viewed as floats: never cast them
    for param in scaled_parameters(model):
        vars(param).setdefault(tensors.PACKING, Packing())


def scaled_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """FP8 weights and their scales. A cast would make their layers drop or round the scales."""
    for module in modules.walk(model):
        yield from map(modules.own_parameters(module).__getitem__, fp8.parameter_names(module))
