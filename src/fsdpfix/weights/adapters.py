"""`adapter_state_dict` and `save_adapter`: an adapter's weights, whole, under PEFT's keys."""

import copy
import inspect
import warnings
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.consistency import agreed
from ..errors import FsdpFixError, listed
from . import fingerprint
from .access import base, clone, transfer
from .access.clone import UnshardedClone
from .access.view import View, children
from .formats import adapter_folder, folders

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Keys:
    """What PEFT makes of one adapter."""

    direct: dict[str, str]  # PEFT's key -> the name of the parameter that it is
    needed: tuple[str, ...]  # the parameters to gather
    complete: bool  # False if PEFT computes some entries, or takes them from elsewhere


# PEFT's search for keys is quadratic and may ask the hub, and RL loops export every step.
_KNOWN: weakref.WeakKeyDictionary[nn.Module, dict[str, tuple[Any, Keys]]]
_KNOWN = weakref.WeakKeyDictionary()


def adapter_state_dict(
    model: nn.Module, adapter_name: str | None = None, *, save_embedding_layers: bool | str = "auto"
) -> dict[str, Tensor]:
    """Return a copy of an adapter's weights on CPU, on every rank. Every rank must call this.

    The result is what `peft.get_peft_model_state_dict` gives for the unsharded model.

    Args:
        model: a PEFT model or a module that holds one, sharded or wrapped in any way.
        adapter_name: by default, the active adapter.
        save_embedding_layers: as in PEFT, where "auto" adds resized or adapted embeddings.
    """
    return export(View(model), adapter_name, save_embedding_layers)[0]


def save_adapter(
    model: nn.Module,
    path: folders.StrPath,
    adapter_name: str | None = None,
    *,
    save_embedding_layers: bool | str = "auto",
) -> None:
    """Write adapters to the folder `path` as PEFT does. Every rank must call this; rank 0 writes.

    Args:
        model: a PEFT model or a module that holds one, sharded or wrapped in any way.
        path: takes the adapter "default". Any other goes to a subfolder with its name.
        adapter_name: by default, every adapter.
        save_embedding_layers: as for `adapter_state_dict`.
    """
    view, action = View(model), f"save the adapter to {path}"
    ranks = view.ranks()

    def prepare() -> list[str]:
        folders.as_path(path)
        owner = find_owner(view)
        return list(owner.peft_config) if adapter_name is None else [choose(owner, adapter_name)]

    names = agreed(ranks, "save the adapter", prepare, list)
    owner, folder = find_owner(view), folders.as_path(path)
    for name in names:
        with nullcontext() if view.sharded else ranks.raise_on_all_ranks(action):
            state, keys = export(view, name, save_embedding_layers)
        with ranks.raise_on_all_ranks(action):
            saved = {view.parts[each] for each in keys.needed}
            sample = fingerprint.sample(view, view.holders(), saved)
            if ranks.is_first:
                target = folder if name == "default" else folder / name
                _write(view, owner, name, target, state, sample)
    with ranks.raise_on_all_ranks(action):  # in case warnings are errors
        if ranks.is_first:
            _warn_of_unsaved(view, owner)


def _write(
    view: View, owner: Any, name: str, folder: Any, state: dict[str, Tensor], sample: Any
) -> None:
    config, inside = copy.deepcopy(owner.peft_config[name]), base.without_peft(owner)
    config.base_model_name_or_path = (
        config.base_model_name_or_path or fingerprint.name_of(view) or None
    )
    cls = clone.own_class(inside)
    mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    weights = {missing_prefix(owner) + key: value for key, value in state.items()}
    saved = adapter_folder.SavedAdapter(config, weights, sample)
    adapter_folder.write(folder, saved, None if config.task_type else mapping)


def _warn_of_unsaved(view: View, owner: Any) -> None:
    covered = {view.parts[name] for _, keys in _KNOWN[owner].values() for name in keys.needed}
    trained = {p: name for p, name in view.names().items() if p.owner.requires_grad}
    if rest := trained.keys() - covered:
        rest -= set(UnshardedClone(view, owner).adapter_parts())
    if rest:
        warnings.warn(
            f"{listed(trained[part] for part in rest)}: trainable, but no part of an adapter, and "
            "so not saved. Name them in modules_to_save, or use save_checkpoint.",
            stacklevel=3,
        )


def export(view: View, name: str | None, embeddings: bool | str) -> tuple[dict[str, Tensor], Keys]:
    def prepare() -> tuple[nn.Module, str, Keys]:
        owner = find_owner(view)
        chosen = choose(owner, name)
        keys = keys_of(view, owner, chosen, embeddings)
        view.require_values(view.parts[each] for each in keys.needed)
        return owner, chosen, keys

    ranks, action = view.holders(), "export the adapter"
    owner, name, keys = agreed(ranks, action, prepare, lambda found: [*found[2].needed])
    wholes = transfer.gather([view.parts[each] for each in keys.needed], ranks, CPU)
    if keys.complete:
        state = {key: wholes[view.parts[source]] for key, source in keys.direct.items()}
    else:
        with ranks.raise_on_all_ranks(action), torch.no_grad():
            state = peft_state(
                UnshardedClone(view, owner, wholes, own_buffers=True).module, name, embeddings
            )
            state = {
                key: value.detach().to(CPU).contiguous().clone() for key, value in state.items()
            }
    seen: set[int] = set()
    for key, value in state.items():  # safetensors refuses tensors that share memory
        state[key] = value.clone() if id(value) in seen else value
        seen.add(id(value))
    return state, keys


def owners(view: View) -> dict[str, Any]:
    """By prefix, the outermost modules that have a `peft_config`."""
    found: dict[str, nn.Module] = {}
    last = None
    for prefix, module in view.modules.items():
        if last is not None and prefix.startswith(last):
            continue
        if "peft_config" in vars(module) or hasattr(type(module), "peft_config"):
            last = prefix
            if module not in found.values():
                found[prefix] = module
    return found


def find_owner(view: View) -> Any:
    found = owners(view)
    if not found:
        raise FsdpFixError(
            f"The {type(view.root).__name__} has no PEFT adapter. Add one before sharding, or use "
            "save_checkpoint and load_checkpoint, which take whatever is trainable."
        )
    if len(found) > 1:
        raise FsdpFixError(
            f"The model holds several PEFT models ({listed(key[:-1] for key in found)}). "
            "Pass the one that you mean."
        )
    return next(iter(found.values()))


def missing_prefix(owner: nn.Module) -> str:
    """What a PeftModel's keys, and so a folder's, have in front of those of `owner`."""
    if base.without_peft(owner) is owner:  # the adapter was put straight into the user's model
        return "base_model.model."
    return "" if "base_model" in dict(children(owner)) else "base_model."


def choose(owner: Any, name: str | None) -> str:
    known = list(owner.peft_config)
    if name is None:
        names = known if len(known) == 1 else _active(owner)
        if len(names) != 1:
            raise FsdpFixError(f"The active adapters are {names}. Pass one as adapter_name.")
        return names[0]
    if name not in known:
        raise FsdpFixError(f"The model has no adapter named {name!r}. Pass one of {known}.")
    return name


def _active(owner: Any) -> list[str]:
    names = getattr(owner, "active_adapters", None) or getattr(owner, "active_adapter", None)
    names = names() if callable(names) else names
    return [names] if isinstance(names, str) else list(names or owner.peft_config)


def peft_state(twin: nn.Module, name: str, embeddings: bool | str) -> dict[str, Tensor]:
    import peft

    takes = "save_embedding_layers" in inspect.signature(peft.get_peft_model_state_dict).parameters
    options = {"save_embedding_layers": embeddings} if takes else {}
    return peft.get_peft_model_state_dict(twin, twin.state_dict(keep_vars=True), name, **options)


def keys_of(view: View, owner: Any, name: str, embeddings: bool | str) -> Keys:
    shapes = [(key, part.shape) for key, part in view.parts.items()]
    signature = shapes, repr(owner.peft_config[name]), embeddings
    known = _KNOWN.setdefault(owner, {})
    if name not in known or known[name][0] != signature:
        known[name] = signature, find_keys(view, owner, name, embeddings)
    return known[name][1]


def find_keys(view: View, owner: nn.Module, name: str, embeddings: bool | str) -> Keys:
    twin, names = UnshardedClone(view, owner), view.names()
    sources = {id(param): names[part] for part, param in twin.params.items()}
    try:
        state = peft_state(twin.module, name, embeddings)
    except Exception:  # it wants values, which the twin lacks; a true fault comes up again later
        state = {}
    direct = {key: sources[id(value)] for key, value in state.items() if id(value) in sources}
    complete = 0 < len(direct) == len(state)
    needed = list(direct.values())
    if not complete:
        trained = [part for part in twin.params if part.owner.requires_grad]
        needed += [names[part] for part in (*twin.adapter_parts(), *trained)]
    return Keys(direct, tuple(dict.fromkeys(needed)), complete)
