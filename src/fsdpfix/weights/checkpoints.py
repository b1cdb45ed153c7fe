"""`save_checkpoint` and `load_checkpoint`: what training changes, on any number of ranks.

A checkpoint is a subfolder `fsdpfix-checkpoint-N` in `torch.distributed.checkpoint`'s format. It
gets that name by one rename, once it is whole. Its entries are `model/NAME`, `optimizer/NAME/KEY`
for state that is shaped like the parameter, and `notes` for the rest, as bytes of `torch.save`.
"""

import dataclasses
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..compat import dcp, purge_fsdp, tensors
from ..compat.parts import Part
from ..errors import FsdpFixError
from ..runtime.ranks import Ranks
from . import adapters, folders, identity, optimizers, transfer
from .team import agreed, listed
from .twin import Twin
from .view import View

_NAME, _FORMAT = "fsdpfix-checkpoint-", 1
_BATCH = 2**28  # bytes that are whole at a time, under FSDP1
_LARGEST_BUFFER = 2**20  # elements; running statistics are small, and masks and tables are not


def save_checkpoint(
    model: nn.Module, optimizer: Any, path: folders.StrPath, *, extra: Any = None
) -> None:
    """Save the trainable weights, the adapters, and the optimizer's and random generators' state.

    Every rank must call this, and all must see the folder. The frozen base is left out.

    Args:
        model: any module, sharded or wrapped in any way.
        optimizer: a torch optimizer, or None.
        path: a folder. A previous checkpoint there is replaced, and other files are left alone.
        extra: what `load_checkpoint` will return, such as the step and a scheduler's state dict.
            Rank 0's counts.
    """
    view, action = View(model), f"save the checkpoint to {path}"
    ranks, names = view.ranks(), view.names()

    def prepare() -> tuple[Path, optimizers.State, list[Part]]:
        if len(ranks.groups) > 1 and ranks.size != dist.get_world_size():
            raise FsdpFixError("The 2-D mesh covers only some ranks. Use save_adapter.")
        state = _optimizer_state(optimizer, names)
        kept = _changing(view)
        view.require_values(kept)
        return folders.as_path(path), state, kept

    folder, state, kept = agreed(
        ranks, "save the checkpoint", prepare, lambda found: [names[p] for p in found[2]]
    )
    mine = state.values, {key: piece.local.dtype for key, piece in state.pieces.items()}
    reports = ranks.gather((*mine, _random_state(ranks)))
    dtypes = {key: dtype for _, found, _ in reports for key, dtype in found.items()}
    stepped = {name for name, _ in dtypes} | {name for values, _, _ in reports for name in values}
    kept += [view.parts[name] for name in sorted(stepped) if view.parts[name] not in set(kept)]
    entries = {f"model/{names[part]}": part for part in kept}
    for (name, key), dtype in sorted(dtypes.items()):
        part = view.parts[name]
        absent = dataclasses.replace(part, local=part.local.new_zeros(1, dtype=dtype))
        absent.local = absent.local.expand(part.local.shape)
        entries[f"optimizer/{name}/{key}"] = state.pieces.get((name, key), absent)
    notes = {
        "format": _FORMAT,
        "base": identity.name_of(view),
        "sample": identity.sample(view, view.holders(), set(kept)),
        "settings": {key: identity.settings(config) for key, config in _configs(view).items()},
        "optimizer": optimizer and type(optimizers.core(optimizer)).__name__,
        "groups": state.groups,
        "values": {k: v for values, _, _ in reversed(reports) for k, v in values.items()},
        "buffers": {k: v.cpu() for k, v in view.buffers().items() if v.numel() <= _LARGEST_BUFFER},
        "random": [random for _, _, random in reports],
        "extra": extra,
    }
    _write(_shares(entries, ranks), notes, folder, ranks, action)


def _optimizer_state(optimizer: Any, names: dict[Part, str]) -> optimizers.State:
    if optimizer is None:
        return optimizers.State([], {}, {})
    return optimizers.read(optimizers.core(optimizer), names)


def _changing(view: View) -> list[Part]:
    """An adapter counts even while it is frozen, as it may have been trained before."""
    adapted = set(Twin(view, view.root).adapter_parts())
    return [part for part in view.names() if part.owner.requires_grad or part in adapted]


def _configs(view: View) -> dict[str, Any]:
    owners = adapters.owners(view).items()
    return {at + name: config for at, o in owners for name, config in o.peft_config.items()}


def _random_state(ranks: Ranks) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if ranks.device.type != "cpu" or (torch.cuda.is_available() and torch.cuda.is_initialized()):
        kind = "cuda" if ranks.device.type == "cpu" else ranks.device.type
        state[kind] = getattr(torch, kind).get_rng_state()
    return state


def _batches(entries: Mapping[str, Part]) -> Iterator[dict[str, Part]]:
    batch: dict[str, Part] = {}
    used = 0
    for key, part in entries.items():
        if batch and used + part.nbytes > _BATCH:
            yield batch
            batch, used = {}, 0
        batch[key] = part
        used += part.nbytes
    yield from [batch] if batch else []


def _shares(entries: dict[str, Part], ranks: Ranks) -> dict[str, Tensor]:
    """What this rank is to write."""
    shares, flat = {}, {}
    for key, part in entries.items():
        if tensors.is_dtensor(part.owner):
            shares[key] = part.as_dtensor(part.local)
        elif part.group is not None:
            flat[key] = part
        elif ranks.is_first:
            shares[key] = part.local.reshape(part.shape).contiguous()
    # The format has no place for a slice of a flat parameter, so the ranks take whole ones in turn.
    turns = {key: at % part.group.size() for at, (key, part) in enumerate(flat.items())}
    writes = all(group.rank() == 0 for group in ranks.groups[:-1])
    for batch in _batches(flat):
        wholes = transfer.gather(batch.values(), ranks, adapters.CPU)
        shares |= {k: wholes[p] for k, p in batch.items() if writes and turns[k] == p.group.rank()}
    return shares


def _write(shares: dict[str, Tensor], notes: Any, folder: Path, ranks: Ranks, action: str) -> None:
    stage = folders.stage_of(folder, "checkpoint")
    mark = stage / ranks.gather(os.urandom(8).hex())[0]
    with folders.discarding(stage, ranks.is_first):
        with ranks.together(action):
            if ranks.is_first:
                torch.save(notes, raw := io.BytesIO())
                shares["notes"] = torch.frombuffer(bytearray(raw.getvalue()), dtype=torch.uint8)
                folders.begin(stage)
                mark.mkdir()
        with ranks.together(action):
            if mark.name not in (os.listdir(stage) if stage.is_dir() else ()):
                raise FsdpFixError(
                    f"This rank does not see what rank 0 wrote in {folder}. Pass the same folder "
                    "on every rank, on a file system that they share."
                )
        with ranks.together(action):
            group = ranks.groups[0] if len(ranks.groups) == 1 else dist.group.WORLD
            dcp.save(shares, mark, group if ranks.size > 1 else None)
        with ranks.together(action):
            if ranks.is_first:
                previous = _saves(folder)
                folders.flush(mark / ".metadata")
                folders.publish(mark, folder / f"{_NAME}{max(previous, default=0) + 1}")
                for old in previous.values():
                    _remove(old)


def _saves(folder: Path) -> dict[int, Path]:
    found = ((re.fullmatch(rf"{_NAME}(\d+)", each.name), each) for each in folder.iterdir())
    return {int(match[1]): each for match, each in found if match and each.is_dir()}


def _remove(save: Path) -> None:
    for file in (save / ".metadata", *save.glob("__*.distcp")):
        file.unlink(missing_ok=True)
    if not any(save.iterdir()):
        save.rmdir()


def load_checkpoint(
    model: nn.Module, optimizer: Any, path: folders.StrPath, *, check_base: bool = True
) -> Any:
    """Resume from `save_checkpoint`, on any number of ranks. Every rank must call this.

    The format holds pickles, which can run code: load only a folder that you trust.

    Args:
        model: the same base with the same adapters, sharded or wrapped in any way.
        optimizer: built as it was for the save, or None to load the weights alone.
        path: the folder that was given to `save_checkpoint`.
        check_base: refuse a checkpoint that was trained on another base model.

    Returns:
        The `extra` that was saved.

    Raises:
        FsdpFixError: on every rank, with the model and the optimizer unchanged.
    """
    view, action = View(model), f"load the checkpoint from {path}"
    ranks, names = view.ranks(), view.names()

    def read() -> tuple[Path, dict[str, Any], dict[str, Any]]:
        view.require_writable()
        save = _newest(folders.as_path(path))
        stored, notes = _open(save)
        _check(view, optimizer, stored, notes)
        return save, stored, notes

    save, stored, notes = agreed(ranks, action.split(" from")[0], read, lambda f: [f[0].name])
    with ranks.together(action):
        if check_base and (odd := identity.differing_weight(view, view.holders(), notes["sample"])):
            raise identity.refuse_base(f"{odd} has other values here", notes["base"])
    with ranks.together(action), tensors.lasting_tensors():
        wanted = ("model/", "optimizer/") if optimizer is not None else ("model/",)
        pieces = _read({k: v for k, v in stored.items() if k.startswith(wanted)}, view, save)
        if optimizer is not None:
            own = {tuple(k.split("/")[1:]): v for k, v in pieces.items() if k.startswith(wanted[1])}
            state = optimizers.State(notes["groups"], notes["values"], own)  # type: ignore[arg-type]
            if view.flat:
                purge_fsdp(model)  # a flat parameter must have the size of its shard
            state_dict = optimizers.state_dict(optimizers.core(optimizer), names, state)
    if optimizer is not None:
        with ranks.together(action):
            optimizers.core(optimizer).load_state_dict(state_dict)
    values = [(view.parts[k[6:]].local, v.local) for k, v in pieces.items() if k[:6] == "model/"]
    saved = notes["buffers"]
    values += [
        (v, saved[k]) for k, v in view.buffers().items() if k in saved and v.shape == saved[k].shape
    ]
    view.write(values)
    if optimizer is not None and len(notes["random"]) == ranks.size:
        _restore_random(notes["random"], ranks)
    return notes["extra"]


def _newest(folder: Path) -> Path:
    if (folder / ".metadata").exists():
        return folder
    if not folder.is_dir() or not (saves := _saves(folder)):
        raise FsdpFixError(
            f"{folder} holds no checkpoint. Pass the folder that save_checkpoint was given; every "
            "rank must be able to read it."
        )
    return saves[max(saves)]


def _open(save: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        stored, sizes = dcp.contents(save)
    except Exception as error:
        raise FsdpFixError(
            f"{save / '.metadata'} is missing, cut off or damaged ({error}). Restore it."
        ) from error
    for file, size in sizes.items():
        if not (save / file).is_file() or (save / file).stat().st_size < size:
            raise FsdpFixError(f"{save / file} is missing or cut off. Restore it.")
    if "notes" not in stored:
        raise FsdpFixError(f"save_checkpoint did not write {save}. Load it with the tool that did.")
    raw = torch.empty(stored["notes"][0], dtype=torch.uint8)
    dcp.load({"notes": raw}, save)
    notes = torch.load(io.BytesIO(raw.numpy().tobytes()), "cpu", weights_only=False)
    if notes["format"] > _FORMAT:
        raise FsdpFixError(f"A later fsdpfix wrote {save}. Upgrade fsdpfix.")
    return stored, notes


def _check(view: View, optimizer: Any, stored: dict[str, Any], notes: dict[str, Any]) -> None:
    for name, config in _configs(view).items():
        identity.require_settings(notes["settings"].get(name, {}), config, name)
    names, remedy = view.names(), "Build the model and its adapters as they were for the save."
    shapes = {key[6:]: shape for key, (shape, _) in stored.items() if key.startswith("model/")}
    if extra := shapes.keys() - view.parts.keys():
        raise FsdpFixError(f"It has {listed(extra)}, for which the model has no place. {remedy}")
    if missing := {names[part] for part in _changing(view)} - shapes.keys():
        raise FsdpFixError(f"It lacks {listed(missing)}. {remedy}")
    for name, shape in shapes.items():
        if shape != view.parts[name].shape:
            raise FsdpFixError(
                f"{name} has the shape {tuple(shape)}, where the model has "
                f"{tuple(view.parts[name].shape)}. {remedy}"
            )
    view.require_values(view.parts[name] for name in shapes)
    if optimizer is None:
        return
    if (kind := type(optimizers.core(optimizer)).__name__) != notes["optimizer"]:
        raise FsdpFixError(
            f"It holds the state of {notes['optimizer'] or 'no optimizer'}, not of {kind}. "
            "Pass optimizer=None to load the weights alone."
        )
    trained = {name for part, name in names.items() if part.owner.requires_grad}
    optimizers.match_groups(notes["groups"], _optimizer_state(optimizer, names), trained)


def _read(stored: dict[str, Any], view: View, save: Path) -> dict[str, Part]:
    """This rank's piece of each entry, on CPU."""
    pieces = {}
    for key, (_, dtype) in stored.items():
        part = view.parts[key.split("/")[1]]
        pieces[key] = dataclasses.replace(part, local=torch.empty(part.local.shape, dtype=dtype))
    direct = {k: p.as_dtensor(p.local) for k, p in pieces.items() if tensors.is_dtensor(p.owner)}
    if direct:
        dcp.load(direct, save)
    for batch in _batches({k: p for k, p in pieces.items() if k not in direct and p.local.numel()}):
        wholes = {key: torch.empty(p.shape, dtype=p.local.dtype) for key, p in batch.items()}
        dcp.load(wholes, save)
        for key, piece in batch.items():
            piece.local.copy_(piece.cut(wholes[key]))
    return pieces


def _restore_random(states: list[dict[str, Tensor]], ranks: Ranks) -> None:
    position = 0
    for group in ranks.groups:
        position = position * group.size() + group.rank()
    torch.set_rng_state(states[position]["cpu"])
    for kind, state in states[position].items():
        if kind != "cpu" and getattr(torch, kind).is_available():
            getattr(torch, kind).set_rng_state(state)
