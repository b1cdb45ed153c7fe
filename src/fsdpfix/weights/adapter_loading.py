"""`load_adapter`. PEFT loads the file into a twin; only if that goes well is the model changed."""

import copy
import warnings
from typing import Any

from torch import Tensor, nn

from ..compat import modules, tensors, watching
from ..distributed.consistency import agreed
from ..errors import FsdpFixError, listed
from ..fsdp1 import summoning
from ..planning import tree
from . import adapters, fingerprint
from .access import base, transfer
from .access.clone import UnshardedClone
from .access.view import View
from .formats import adapter_folder, folders
from .formats.adapter_folder import SavedAdapter


def load_adapter(
    model: nn.Module,
    path: folders.StrPath,
    adapter_name: str = "default",
    *,
    check_base: bool = True,
) -> None:
    """Load a saved PEFT adapter into `model`. Every rank must call this, and read `path`.

    Args:
        model: a PEFT model or a module that holds one, sharded or wrapped in any way.
        path: a folder or a hub name. A subfolder called `adapter_name` comes first.
        adapter_name: the adapter to overwrite. A new name adds one, frozen and inactive.
        check_base: refuse an adapter that was trained on another base model.

    Raises:
        FsdpFixError: on every rank, with the model unchanged.
    """
    view, action = View(model), f"load the adapter from {path}"
    ranks = view.ranks()

    def read() -> SavedAdapter:
        view.require_writable()
        saved = adapter_folder.read(adapter_folder.find(path, adapter_name))
        owner = adapters.find_owner(view)
        twin = UnshardedClone(view, owner, own_buffers=True).module
        if adapter_name in owner.peft_config:
            config = owner.peft_config[adapter_name]
            fingerprint.require_settings(
                fingerprint.settings(_as_applied(saved.config, twin)), config, adapter_name
            )
        else:
            _require_addable(view, saved.config, adapter_name)
            _add(twin, saved.config, adapter_name)
            _require_inactive(twin, adapter_name)
        _matched(twin, saved, adapter_name)  # names and shapes can be compared without values
        return saved

    def describe(saved: SavedAdapter) -> list[str]:
        sums = (f"{k} with checksum {watching.checksum(v)}" for k, v in saved.weights.items())
        return [f"the adapter {adapter_name!r}", *sums]

    saved = agreed(ranks, "load the adapter", read, describe)
    owner = adapters.find_owner(view)
    with ranks.raise_on_all_ranks(action):
        if check_base:
            _check_base(view, saved)
    if adapter_name in owner.peft_config:
        _fill(view, saved, adapter_name, action)
        return
    flags = [(param, param.requires_grad) for param in model.parameters()]
    try:
        with ranks.raise_on_all_ranks(action):
            _add(owner, saved.config, adapter_name)
        _fill(View(model), saved, adapter_name, action)
    except FsdpFixError:
        if adapter_name in owner.peft_config:
            owner.delete_adapter(adapter_name)
        raise
    finally:
        before = dict(flags)
        for param in model.parameters():  # PEFT resets these when it adds an adapter
            if param.requires_grad != before.get(param, False):
                param.requires_grad_(not param.requires_grad)


def _as_applied(config: Any, twin: nn.Module) -> Any:
    """PEFT rewrites the config of an adapter from before transformers 5 fused the experts."""
    converted = copy.deepcopy(config)
    try:
        from peft.utils import transformers_weight_conversion as conversion

        conversion.convert_peft_config_for_transformers(converted, base.without_peft(twin), None)
    except Exception:  # nothing to convert with; the comparison then names what differs
        return config
    return converted


def _require_addable(view: View, config: Any, name: str) -> None:
    known = list(adapters.find_owner(view).peft_config)
    if view.flat and not any(summoning.ROOT in vars(m) for m in view.modules.values()):
        raise FsdpFixError(
            f"The model has no adapter {name!r}, and plain FSDP1 cannot take in a new one. Add it "
            f"before sharding, or load into one of {known}."
        )
    if start := fingerprint.rewrites_base(config):
        raise FsdpFixError(
            f"It was made with init_lora_weights={start!r}, which changes the base's weights, so "
            "it cannot be added beside others. Use from_pretrained(source, adapter=path)."
        )


def _add(owner: Any, config: Any, name: str) -> None:
    import peft

    config = copy.deepcopy(config)
    config.inference_mode = True
    if isinstance(owner, peft.PeftModel):
        owner.add_adapter(name, config)
        return
    raise FsdpFixError(
        f"The model has no adapter {name!r}, and is no PeftModel. Add the adapter first, or load "
        f"into one of {list(owner.peft_config)}."
    )


def _require_inactive(twin: nn.Module, name: str) -> None:
    for path, module in twin.named_modules():
        copies = dict(modules.children(module)).get("modules_to_save")
        if copies is not None and base.kept(module) is getattr(copies, name, False):
            raise FsdpFixError(
                f"This peft would switch {path} to the new adapter for good, as it is in its "
                "modules_to_save. Upgrade peft, or add the adapter before sharding."
            )


def _check_base(view: View, saved: SavedAdapter) -> None:
    theirs, ours = saved.config.base_model_name_or_path, fingerprint.name_of(view)
    if saved.sample:
        if name := fingerprint.differing_weight(view, view.holders(), saved.sample):
            raise fingerprint.refuse_base(f"{name} has other values here", theirs)
    elif not fingerprint.same_name(theirs, ours):
        raise fingerprint.refuse_base(f"this one is {ours}", theirs)


def _expected(twin: nn.Module, name: str, embeddings: bool) -> dict[str, Tensor] | None:
    try:
        return adapters.peft_state(twin, name, embeddings)
    except Exception:  # the method needs values to tell, and the twin has none yet
        return None


def _matched(twin: Any, saved: SavedAdapter, name: str) -> dict[str, Tensor]:
    """The saved weights, if each has its place and none is missing. PEFT would skip the others."""
    prefix = adapters.missing_prefix(twin)
    given = {key.removeprefix(prefix): value for key, value in saved.weights.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        needed, allowed = _expected(twin, name, False), _expected(twin, name, True)
        if needed is None or allowed is None:
            if all(param.is_meta for param in twin.parameters()):
                return given
            needed = allowed = adapters.peft_state(twin, name, False)
    _compare(
        _converted(twin, given, name) if needed.keys() - given.keys() else given, needed, allowed
    )
    return given


def _load(twin: Any, saved: SavedAdapter, name: str) -> None:
    import peft

    for key in ("peft_version", "_peft_version_missing"):  # PEFT converts older files
        if key in vars(saved.config):
            vars(twin.peft_config[name])[key] = vars(saved.config)[key]
    peft.set_peft_model_state_dict(twin, _matched(twin, saved, name), name)


def _converted(twin: Any, given: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """The keys of an adapter from before transformers 5 renamed and fused some weights."""
    try:
        from peft.utils import transformers_weight_conversion as conversion

        config = twin.peft_config[name]
        return conversion.convert_peft_adapter_state_dict_for_transformers(
            model=twin, peft_config=config, adapter_state_dict=dict(given), adapter_name=name
        )
    except Exception:  # nothing to convert with; the comparison then names what is missing
        return given


def _compare(
    given: dict[str, Tensor], needed: dict[str, Tensor], allowed: dict[str, Tensor]
) -> None:
    missing, extra = needed.keys() - given.keys(), given.keys() - allowed.keys()
    remedy = "Load it into the model and adapter config that it was saved from."
    if missing == needed.keys():
        has = f"has {listed(given)}" if given else "is empty"
        raise FsdpFixError(f"No key matches: it {has}; the model wants {listed(needed)}. {remedy}")
    if missing:
        raise FsdpFixError(f"It lacks {listed(missing)}. {remedy}")
    if extra:
        raise FsdpFixError(f"It has {listed(extra)}, for which the model has no place. {remedy}")
    for key, value in given.items():
        if value.shape != allowed[key].shape:
            raise FsdpFixError(
                f"{key} has the shape {tuple(value.shape)}, where the model has "
                f"{tuple(allowed[key].shape)}. {remedy}"
            )


def _fill(view: View, saved: SavedAdapter, name: str, action: str) -> None:
    owner, ranks = adapters.find_owner(view), view.ranks()

    def choose() -> list[str]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            keys = adapters.find_keys(view, owner, name, True)
        # An embedding is as large as it gets, and only some files hold one.
        small = set(adapters.find_keys(view, owner, name, False).needed)
        prefix = adapters.missing_prefix(owner)
        held = {source for key, source in keys.direct.items() if prefix + key in saved.weights}
        chosen = [each for each in keys.needed if each in small or each in held]
        view.require_values(view.parts[each] for each in chosen)
        return chosen

    parts = [view.parts[each] for each in agreed(ranks, action, choose, list)]
    wholes = transfer.gather(parts, view.holders(), adapters.CPU)
    with ranks.raise_on_all_ranks(action), tensors.lasting_tensors():
        twin = UnshardedClone(view, owner, wholes, own_buffers=True)
        every = [*twin.params.values(), *twin.buffers.values()]
        versions = {tensor: tensors.version(tensor) for tensor in every}
        _load(twin.module, saved, name)
        _require_faithful(twin, saved, name)
        written = {tensor for tensor in every if tensors.version(tensor) != versions[tensor]}
        values = [
            (p.local, p.cut(twin.params[p].data)) for p in wholes if twin.params[p] in written
        ]
        values += [(real, ours) for real, ours in twin.buffers.items() if ours in written]
    view.write(values)
    _copy_loose_tensors(twin, name)


def _require_faithful(twin: UnshardedClone, saved: SavedAdapter, name: str) -> None:
    known = set(twin.params.values())
    if new := [key for key, param in modules.named_parameters(twin.module) if param not in known]:
        raise FsdpFixError(
            f"PEFT replaces {listed(new)} when it loads this adapter, which would undo their "
            "sharding. Load it with PEFT before sharding."
        )
    if (prompt := saved.weights.get("prompt_embeddings")) is not None:
        ours = adapters.peft_state(twin.module, name, False)["prompt_embeddings"]
        if not ours.equal(prompt.to(ours)):
            raise FsdpFixError(
                "The file holds only the output of the prompt encoder, not the network that the "
                "model's adapter has. Load it under a new adapter_name for inference; to resume "
                "training, use save_checkpoint and load_checkpoint."
            )


def _copy_loose_tensors(twin: UnshardedClone, name: str) -> None:
    """Some methods keep a tensor, such as a mask's indices, in a plain dict."""
    for module, double in twin.copies.items():
        for key, table in vars(double).items() if tree.holds_adapters(module) else ():
            loose = type(table) is dict and not key.startswith("_")
            if loose and type(table.get(name)) is Tensor:
                ours = vars(module)[key]
                ours[name] = table[name].to(ours[name].device)
