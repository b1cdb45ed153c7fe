"""Trainer, for a model with adapters that transformers sharded while it loaded it.

Trainer leaves such a model out of accelerate's FSDP, and cannot checkpoint it. `apply_fsdp2` takes
it over, and its checkpoints are those that Trainer writes under FSDP with `FULL_STATE_DICT`.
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
    model = trainer.model
    return bool(vars(trainer).get(_FLAG) and runtimes_in(model)) and wrapped.has_adapters(model)


def needs_taking_over(trainer: Any) -> bool:
    return bool(vars(trainer).get(_FLAG)) and presharded.needs_taking_over(trainer.model)


def _init(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Trainer refuses checkpoints if it sees that transformers has sharded the model."""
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
    # With FSDP turned on as well, accelerate's `prepare` takes it over.
    vars(trainer)[_FLAG] = not trainer.is_fsdp_enabled


def _sync(original: Original, trainer: Any, model: nn.Module) -> None:
    if not runtimes_in(model):
        original(trainer, model)


def _has_mixed_meshes(original: Original, trainer: Any, model: nn.Module) -> bool:
    """fsdpfix's clipping takes them, and unlike Trainer's it unscales fp16's gradients."""
    return not runtimes_in(model) and original(trainer, model)


def _splits_groups(original: Original, given: Iterable[Tensor]) -> bool:
    """The scheduler keeps a rate for each group, so the groups must not depend on the layout."""
    given = list(given)
    return not any(map(tensors.is_our_shard, given)) and original(given)


def _place(folder: Any, name: str, root: str) -> Place | None:
    if (file := Path(folder, f"{name}.bin")).is_file():
        return Place(file, None)
    return Place(path, root) if (path := Path(folder, f"{name}_0")).is_dir() else None


def _agreed_place(view: View, folder: Any, name: str, root: str) -> Place | None:
    """Only the first rank's disk may have the file."""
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
    original(trainer, checkpoint)  # one process or DDP may have saved it, whole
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
