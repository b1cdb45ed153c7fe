"""The edits of Trainer for a model with adapters that transformers sharded while loading it.

Trainer does not pass such a model to accelerate's FSDP, and cannot checkpoint it. With the patch,
`apply_fsdp2` takes the model over, and its checkpoints have the files that Trainer writes under
FSDP with `FULL_STATE_DICT`.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import fsdp2, modules, tensors
from ...fsdp2.runtime import runtimes_in
from ...weights.adapters.adapter_loading import load_adapter
from ...weights.shards.view import View
from .. import presharded, wrapped
from ..accelerate import model_files, optimizer_files
from ..accelerate.accelerate_folder import Place
from ..edits import Edit, Original

_FLAG = presharded.BY_TRANSFORMERS
_MODEL, _OPTIMIZER, _SCHEDULER = "pytorch_model_fsdp", "optimizer", "scheduler.pt"


def is_ours(trainer: Any) -> bool:
    """Whether Trainer's model was sharded by transformers, and has been taken over by fsdpfix."""
    model = trainer.model
    return bool(vars(trainer).get(_FLAG) and runtimes_in(model)) and wrapped.has_adapters(model)


def needs_taking_over(trainer: Any) -> bool:
    return bool(vars(trainer).get(_FLAG)) and presharded.needs_taking_over(trainer.model)


def _init(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Hide from `Trainer.__init__` that transformers sharded the model, or it would refuse to save
    checkpoints. Trainer's own flag is set afterwards."""
    model: Any = args[0] if args else kwargs.get("model")
    if not (getattr(model, _FLAG, False) and wrapped.has_adapters(model)):
        return original(trainer, *args, **kwargs)
    with ExitStack() as undo:
        vars(trainer)["_move_model_to_device"] = lambda *args: None
        undo.callback(vars(trainer).pop, "_move_model_to_device")
        for module in modules.walk(model):
            if vars(module).get(f"_{_FLAG}"):
                undo.enter_context(fsdp2.setting(module, **{f"_{_FLAG}": False}))
        original(trainer, *args, **kwargs)
    trainer.place_model_on_device = False
    # If FSDP is turned on as well, leave the flag off: accelerate's `prepare` takes the model over.
    vars(trainer)[_FLAG] = not trainer.is_fsdp_enabled


def _sync(original: Original, trainer: Any, model: nn.Module) -> None:
    """Skip Trainer's syncing of replicated trained weights, which fsdpfix keeps equal itself."""
    if not runtimes_in(model):
        original(trainer, model)


def _has_mixed_meshes(original: Original, trainer: Any, model: nn.Module) -> bool:
    """Keep Trainer from using its own clipping for gradients on different meshes. fsdpfix's
    clipping handles those, and unlike Trainer's it unscales fp16 gradients first."""
    return not runtimes_in(model) and original(trainer, model)


def _splits_groups(original: Original, given: Iterable[Tensor]) -> bool:
    """Keep Trainer from splitting parameter groups by how they are sharded. The scheduler saves one
    learning rate for each group, so it could not resume on another layout."""
    given = list(given)
    return not any(map(tensors.is_our_shard, given)) and original(given)


def _place(folder: Any, name: str, root: str) -> Place | None:
    """Where the checkpoint in `folder` keeps `name`, as a file or a DCP folder. None if it has
    none."""
    if (file := Path(folder, f"{name}.bin")).is_file():
        return Place(file, None)
    return Place(path, root) if (path := Path(folder, f"{name}_0")).is_dir() else None


def _agreed_place(view: View, folder: Any, name: str, root: str) -> Place | None:
    """`_place` as the first rank sees it, since only that rank's disk may have the file."""
    return view.ranks().gather(_place(folder, name, root))[0]


def _save_state(original: Original, trainer: Any, output_dir: str) -> None:
    if not is_ours(trainer):
        return original(trainer, output_dir)
    view = View(trainer.model)
    model_files.save(view, Place(Path(output_dir, f"{_MODEL}.bin"), None), peft_keys=False)
    optimizer_files.save(
        view, trainer.optimizer, Place(Path(output_dir, f"{_OPTIMIZER}.bin"), None)
    )
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))


def load_model(trainer: Any, folder: Any) -> None:
    view = View(trainer.model)
    if place := _agreed_place(view, folder, _MODEL, "model"):
        return model_files.load(view, place)
    load_adapters(view, folder)


def load_adapters(view: View, folder: Any) -> None:
    """Load each of the model's adapters from the files that `save_pretrained` wrote to `folder`."""
    for name in view.peft_configs():
        if name == "default" or Path(folder, name).is_dir():
            load_adapter(view.model, Path(folder), name, check_base=False)


def _load_best(original: Original, trainer: Any) -> None:
    if not is_ours(trainer):
        return original(trainer)
    load_model(trainer, trainer.state.best_model_checkpoint)


def _load_state(original: Original, trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or not is_ours(trainer):
        return original(trainer, checkpoint)
    view = View(trainer.model)
    if place := _agreed_place(view, checkpoint, _OPTIMIZER, "optimizer"):
        optimizer_files.load(view, trainer.optimizer, place)
        with view.ranks().raise_on_all_ranks(f"resume from {checkpoint}"):
            state = torch.load(Path(checkpoint, _SCHEDULER), weights_only=True)
            return trainer.lr_scheduler.load_state_dict(state)
    # One process or DDP may have saved the checkpoint. Load its full tensors, and then shard them.
    original(trainer, checkpoint)
    for param, state in trainer.optimizer.state.items():
        for key, value in state.items() if tensors.is_dtensor(param) else ():
            if type(value) is Tensor and value.shape == param.shape:
                state[key] = tensors.shard_like(value, param)


def edits(module: Any) -> list[Edit]:
    if not hasattr(getattr(module, "Trainer", None), "_sync_replicated_trainable_parameters"):
        return []
    return [
        Edit("Trainer.__init__", "self model args ...", _init),
        Edit("Trainer._sync_replicated_trainable_parameters", "self model", _sync),
        Edit("Trainer._has_mixed_mesh_grads", "self model", _has_mixed_meshes),
        Edit("has_mixed_dtensor", "...", _splits_groups, everywhere=False),
        Edit("Trainer._save_optimizer_and_scheduler", "self output_dir", _save_state),
        Edit("Trainer._load_optimizer_and_scheduler", "self checkpoint", _load_state),
        Edit("Trainer._load_best_model", "self", _load_best),
    ]
