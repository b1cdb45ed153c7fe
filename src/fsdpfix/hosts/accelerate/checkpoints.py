"""The edits of accelerate's FSDP save and load functions.

For a model with adapters, they read and write accelerate's files from the local shards, through
`model_files` and `optimizer_files`.
"""

import functools
import inspect
from pathlib import Path
from typing import Any

from ...compat import fsdp_version, versions
from ...distributed import barriers
from ...distributed.ranks import Ranks
from ...fsdp2.runtime import runtimes_in
from ...weights import host_saving, trained
from ...weights.shards.view import View
from .. import wrapped
from ..edits import Edit, Original
from . import model_files, optimizer_files
from .accelerate_folder import Place, replacing_state


def _arguments(original: Original, args: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, including the defaults."""
    call = inspect.signature(original).bind(*args, **options)
    call.apply_defaults()
    return call.arguments


def _place(call: dict[str, Any], kind: str) -> Place | None:
    """Where accelerate keeps the "model" or the "optimizer". None if each rank has its own file."""
    folder = Path(call.get("output_dir") or call["input_dir"])
    name, index = "pytorch_model_fsdp" if kind == "model" else kind, call[f"{kind}_index"]
    layout = call["fsdp_plugin"].state_dict_type.name
    if layout == "FULL_STATE_DICT":
        return Place(folder / (f"{name}_{index}.bin" if index else f"{name}.bin"), None)
    if layout != "SHARDED_STATE_DICT" or not call.get("use_dcp", True):
        return None
    # When loading, the caller may give the DCP folder itself instead of its parent.
    is_itself = "input_dir" in call and folder.name == f"{name}_{index}"
    return Place(folder if is_itself else folder / f"{name}_{index}", kind)


def _is_adapters_alone(call: dict[str, Any], view: View) -> bool:
    """Whether accelerate would leave out the base."""
    return bool(call.get("adapter_only")) and host_saving.is_peft_model(view.root)


def _is_full_model_file(place: Place, view: View) -> bool:
    """Whether this is a single-file checkpoint of a full FSDP2 model that `model_files` can load.
    torch's own loader would lose track of its tied weights."""
    if place.root or view.is_fsdp1 or trained.with_extra_state(view):
        return False
    return len(view.peft_models()) == 1


def _save_model(original: Original, *args: Any, **options: Any) -> Any:
    call = _arguments(original, args, options)
    if view := wrapped.adapted_view(call["model"]):
        barriers.wait_for_all(view.ranks(), "save_state() or save_fsdp_model()")
    if not (place := _place(call, "model")) or not view or not _is_adapters_alone(call, view):
        return original(*args, **options)
    model_keys = place.root is None and not view.is_fsdp1 and versions.accelerate_saves_own_keys()
    return model_files.save(view, place, peft_keys=not model_keys)


class _AsFirstRank:
    """A proxy for an `Accelerator` that claims to be rank 0."""

    process_index = 0

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


def _load_model(fsdp_utils: Any, original: Original, *args: Any, **options: Any) -> Any:
    """Around `load_fsdp_model`. `fsdp_utils` is the module of accelerate that defines it."""
    call = _arguments(original, args, options)
    place, view = _place(call, "model"), wrapped.adapted_view(call["model"])
    if place and view and (_is_adapters_alone(call, view) or _is_full_model_file(place, view)):
        call["accelerator"].wait_for_everyone()
        return model_files.load(view, place)
    if place and not place.root and fsdp_version(call["model"]) == 1:
        # Unless the model's class is FSDP itself, accelerate loads on rank 0 alone.
        return original(**call | {"accelerator": _AsFirstRank(call["accelerator"])})
    result = original(*args, **options)
    if result is not None or call["accelerator"].is_main_process or not runtimes_in(call["model"]):
        return result
    # In accelerate 1.8 the other ranks return early, and rank 0 broadcasts to nobody.
    sd_options = fsdp_utils._prepare_sd_options(call["fsdp_plugin"])  # noqa: SLF001
    return fsdp_utils._set_model_state_dict(call["model"], {}, sd_options=sd_options)  # noqa: SLF001


def _save_optimizer(original: Original, *args: Any, **options: Any) -> Any:
    call = _arguments(original, args, options)
    if (place := _place(call, "optimizer")) and (view := wrapped.adapted_view(call["model"])):
        return optimizer_files.save(view, call["optimizer"], place)
    return original(*args, **options)


def _load_optimizer(original: Original, *args: Any, **options: Any) -> Any:
    """Around `load_fsdp_optimizer`.

    From a DCP folder, accelerate loads only the keys that the optimizer's state dict already has. A
    new optimizer has no state, so it would silently load none.
    """
    call = _arguments(original, args, options)
    model, optimizer, place = call["model"], call["optimizer"], _place(call, "optimizer")
    from_folder = fsdp_version(model) if place and place.root else 0
    view = wrapped.sharded_view(model) if from_folder == 1 else wrapped.adapted_view(model)
    if place and view:
        call["accelerator"].wait_for_everyone()
        return optimizer_files.load(view, optimizer, place)
    if from_folder != 2 or versions.accelerate_loads_optimizer_state():
        return original(*args, **options)
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    # This creates the optimizer's state, so that accelerate finds every key that it should load.
    wanted = get_optimizer_state_dict(model, optimizer)
    vars(optimizer)["state_dict"] = lambda: wanted
    try:
        return original(*args, **options)
    finally:
        del vars(optimizer)["state_dict"]


def save_state(
    original: Original, accelerator: Any, output_dir: Any = None, *args: Any, **options: Any
) -> Any:
    """Write to a staging folder, and commit it at the end.

    accelerate overwrites an earlier save file by file, so a failure would leave a mix of the two.
    """
    views = map(wrapped.adapted_view, accelerator._models)  # noqa: SLF001
    # With automatic naming, every save goes to a new folder.
    is_new = accelerator.project_configuration.automatic_checkpoint_naming
    if is_new or output_dir is None or not any(views):
        return original(accelerator, output_dir, *args, **options)
    barriers.wait_for_all(ranks := Ranks.of_group(), "save_state()")
    with replacing_state(Path(output_dir), ranks) as staging:
        original(accelerator, str(staging), *args, **options)
    return Path(output_dir)


def edits(module: Any) -> list[Edit]:
    if not hasattr(module, "_prepare_sd_options"):
        return []  # this accelerate is older than its full checkpoints for FSDP2
    load_model = functools.partial(_load_model, module)
    model = "fsdp_plugin accelerator model {}_dir model_index ..."
    optimizer = "fsdp_plugin accelerator optimizer model {}_dir optimizer_index ..."
    return [
        Edit("save_fsdp_model", model.format("output"), _save_model),
        Edit("load_fsdp_model", model.format("input"), load_model),
        Edit("save_fsdp_optimizer", optimizer.format("output"), _save_optimizer),
        Edit("load_fsdp_optimizer", optimizer.format("input"), _load_optimizer),
    ]
