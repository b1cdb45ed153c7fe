"""Arguments, adapters and batches that a mixed batch would get wrong."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat import modules, tensors
from ..errors import FsdpFixError
from ..fsdp2.runtime import Runtime
from ..weights.adapters import settings
from .mix import BASE, Mix

IN_TURNS = "Train it in batches of its own, with set_adapter() and without adapter_names."


def checked_names(adapter_names: Any, known: Sequence[str]) -> list[str]:
    if isinstance(adapter_names, str) or not isinstance(adapter_names, Collection):
        raise FsdpFixError(
            f"adapter_names is {adapter_names!r}. Pass a list with one name for each row."
        )
    if not (names := list(adapter_names)):
        raise FsdpFixError("adapter_names has 0 names. Give every rank at least one row.")
    for name in dict.fromkeys(names):
        if name != BASE and name not in known:
            raise FsdpFixError(
                f"adapter_names has {name!r}, and the model has no such adapter. "
                f"Use one of {[*known, BASE]}."
            )
    return names


def require_lora_on_one_base(runtime: Runtime, configs: Mapping[str, Any], mix: Mix) -> None:
    if runtime.mesh_info.model_meshes:
        raise FsdpFixError(
            "adapter_names does not train under tensor or expert parallelism. Shard with FSDP "
            "alone, or train the adapters in turns, with set_adapter()."
        )
    for name, config in configs.items():
        kind = getattr(config.peft_type, "value", config.peft_type)
        if kind != "LORA":
            raise FsdpFixError(
                f"adapter_names trains only LoRA, and the adapter {name!r} is {kind}. {IN_TURNS}"
            )
        if (setting := _change_to_base(config)) and mix.names != (name,):
            raise FsdpFixError(
                f"The adapter {name!r} has {setting}, which changes the base model for every "
                "row of adapter_names. Build it without that, or give it a model of its own."
            )


def _change_to_base(config: Any) -> str | None:
    if init := settings.rewrites_base(config):
        return f"init_lora_weights={init!r}"
    if getattr(config, "layer_replication", None):
        return "layer_replication"
    return None if config.bias == "none" else f"bias={config.bias!r}"


def beside_towers(runtime: Runtime) -> set[nn.Module]:
    """The modules in each tower, and in those of its siblings that have no block: its projector."""
    model, found = runtime.units.model, set[nn.Module]()
    for name in runtime.plan.towers:
        for _, sibling in modules.children(model.get_submodule(name.rpartition(".")[0])):
            if runtime.units.block_numbers.keys().isdisjoint(inside := modules.walk(sibling)):
                found.update(inside)
    return found


def require_image_in_each_row(config: Any, layer: str, input_ids: Any) -> None:
    """A vision encoder's rows are images. There may be as many as the batch has rows, and yet
    two of them belong to one row. The same holds for video and audio."""
    for kind in ("image", "video", "audio") if isinstance(input_ids, Tensor) else ():
        token = getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None))
        if token is not None and len(set((input_ids == token).any(-1).tolist())) > 1:
            raise FsdpFixError(
                f"Only some rows of the batch have {kind} tokens, so adapter_names does not "
                f"say which adapter each input of {layer} has. Leave the {kind} encoder "
                f"and its projector out of target_modules, or give every row one {kind} input."
            )


def sequence_first(subject: str, rows: int) -> FsdpFixError:
    return FsdpFixError(
        f"{subject} has the sequence first, and the batch has as many tokens as rows ({rows}), so "
        "adapter_names might be applied to tokens. Leave layers that take the sequence first out "
        "of target_modules. If none is adapted, pad the batch by one token."
    )


class RowsStayFirst(TorchFunctionMode):
    """Refuses a model that swaps a batch's rows with its sequence, as XLNet and ChatGLM do.

    It is needed only for a batch with as many tokens as rows. In any other, a layer's input has
    the wrong shape.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not tensors.is_compiling() and args and _swaps_first_two(func, args[1:]):
            x = args[0]
            is_batch = x.ndim == 3 if x.is_floating_point() else x.dtype == torch.int64
            # `nn.MultiheadAttention(batch_first=True)` swaps them for its kernel, and back.
            if is_batch and x.shape[:2] == (self._rows,) * 2 and not _is_called_by_torch_nn():
                raise sequence_first("A tensor in the model", self._rows)
        return func(*args, **kwargs or {})


def _is_called_by_torch_nn() -> bool:
    caller = sys._getframe(2)  # noqa: SLF001
    return caller.f_globals.get("__name__", "").startswith("torch.nn.")


def _swaps_first_two(func: Any, dims: Sequence[Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name == "permute" and dims:
        return tuple(dims if len(dims) > 1 else dims[0])[:2] == (1, 0)
    return name == "t" or (name in ("transpose", "swapaxes") and set(dims) == {0, 1})
