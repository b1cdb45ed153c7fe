"""`adapter_state_dict`: one adapter's weights, whole, under PEFT's keys."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FsdpFixError
from . import transfer
from .team import agreed, listed
from .twin import Twin
from .view import View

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
        save_embedding_layers: as in PEFT, where "auto" adds embeddings that were resized or adapted.
    """
    return export(View(model), adapter_name, save_embedding_layers)[0]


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
        with ranks.together(action), torch.no_grad():
            state = peft_state(Twin(view, owner, wholes, own_buffers=True).module, name, embeddings)
            state = {
                key: value.detach().to(CPU).contiguous().clone() for key, value in state.items()
            }
    seen: set[int] = set()
    for key, value in state.items():  # safetensors refuses tensors that share memory
        state[key] = value.clone() if id(value) in seen else value
        seen.add(id(value))
    return state, keys


def owners(view: View) -> dict[str, nn.Module]:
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


def choose(owner: Any, name: str | None) -> str:
    known = list(owner.peft_config)
    if name is None:
        active = known if len(known) == 1 else _active(owner)
        if len(active) != 1:
            raise FsdpFixError(f"The active adapters are {active}. Pass one as adapter_name.")
        return active[0]
    if name not in known:
        raise FsdpFixError(f"The model has no adapter named {name!r}. Pass one of {known}.")
    return name


def _active(owner: Any) -> list[str]:
    active = getattr(owner, "active_adapters", None) or getattr(owner, "active_adapter", None)
    active = active() if callable(active) else active
    return [active] if isinstance(active, str) else list(active or owner.peft_config)


def peft_state(twin: nn.Module, name: str, embeddings: bool | str) -> dict[str, Tensor]:
    import peft

    takes = "save_embedding_layers" in peft.get_peft_model_state_dict.__code__.co_varnames
    options = {"save_embedding_layers": embeddings} if takes else {}
    return peft.get_peft_model_state_dict(twin, twin.state_dict(keep_vars=True), name, **options)


def keys_of(view: View, owner: Any, name: str, embeddings: bool | str) -> Keys:
    shapes = [(key, part.shape) for key, part in view.parts.items()]
    signature = shapes, repr(owner.peft_config[name]), embeddings
    known = _KNOWN.setdefault(owner, {})
    if name not in known or known[name][0] != signature:
        known[name] = signature, _find_keys(view, owner, name, embeddings)
    return known[name][1]


def _find_keys(view: View, owner: nn.Module, name: str, embeddings: bool | str) -> Keys:
    twin, names = Twin(view, owner), view.names()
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
