"""`load_adapter`. PEFT loads the file into a clone; the model changes only if that succeeds."""

import copy
import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ...compat import modules, tensors, watching
from ...distributed.consistency import agreed
from ...errors import FsdpFixError, listed
from ...fsdp1 import summoning
from ...planning import tree
from ...quantization import fp8
from .. import fingerprint
from ..checkpoint import rank_local_state
from ..formats import folders
from ..shards import base, transfer
from ..shards.clone import UnshardedClone
from ..shards.view import View
from . import adalora, adapter_folder, adapter_saving, components, injection, outside_tree, settings
from .adapter_folder import SavedAdapter
from .peft_state import peft_state


def load_adapter(
    model: Any,
    path: folders.StrPath,
    adapter_name: str = "default",
    *,
    check_base: bool = True,
    **hub_options: Any,
) -> None:
    """Load a saved PEFT adapter into `model`. Every rank must call this, and read `path`.

    Args:
        model: a PEFT model or a module that holds one, sharded or wrapped in any way. Or a
            diffusers pipeline, or a dict of its components.
        path: a folder, a hub name or diffusers' LoRA file. A subfolder called `adapter_name` comes
            first.
        adapter_name: the adapter to overwrite. A new name adds one, frozen and inactive.
        check_base: refuse an adapter that was trained on another base model.
        hub_options: for a hub name: `revision`, `token`, `cache_dir` or `local_files_only`.

    Raises:
        FsdpFixError: on every rank, with the model unchanged.
    """
    action, views = f"load the adapter from {path}", components.views(model)
    if unknown := hub_options.keys() - {"revision", "token", "cache_dir", "local_files_only"}:
        raise TypeError(f"load_adapter() got an unexpected keyword argument {min(unknown)!r}")
    find = functools.partial(adapter_folder.find, path, adapter_name, **hub_options)
    with ExitStack() as stack:
        checked = []
        for key, component in views.items():
            view = stack.enter_context(outside_tree.swapped_in(component, adapter_name))
            checked.append((view, _read(view, key, find, adapter_name, check_base, action)))
        for view, saved in checked:
            _load(view, saved, adapter_name, action)


def _read(
    view: View,
    key: str | None,
    find: Callable[[], Path],
    adapter_name: str,
    check_base: bool,
    action: str,
) -> SavedAdapter:
    """Read the adapter of the component `key`, and refuse it unless it suits the model."""
    ranks = view.ranks()

    def read() -> SavedAdapter:
        view.require_writable()
        saved = components.read(find(), key, view.peft_model())
        for old in view.renamed.keys() & saved.weights.keys():
            saved.weights[view.renamed[old]] = saved.weights.pop(old)
        clone = UnshardedClone(view, view.peft_model(), copy_buffers=True).module
        if adapter_name in clone.peft_config:
            _require_same_settings(clone, saved.config, adapter_name)
        elif not _try_adding(view, clone, saved.config, adapter_name):
            return saved
        _checked_weights(clone, saved, adapter_name)  # names and shapes need no values
        return saved

    def describe(saved: SavedAdapter) -> list[str]:
        sums = (f"{k} with checksum {watching.checksum(v)}" for k, v in saved.weights.items())
        return [f"the adapter {adapter_name!r}", *sums]

    saved = agreed(ranks, "load the adapter", read, describe)
    base_name = saved.config.base_model_name_or_path
    with ranks.raise_on_all_ranks(action):
        if check_base and saved.fingerprint:
            fingerprint.require_same_base(view, saved.fingerprint, base_name)
        elif check_base:
            fingerprint.require_same_base_name(view, base_name)
    return saved


def _load(view: View, saved: SavedAdapter, adapter_name: str, action: str) -> None:
    """Load into the adapter `adapter_name`. A new one is added first, and removed on a failure."""
    model, peft_model, ranks = view.model, view.peft_model(), view.ranks()
    if adapter_name in peft_model.peft_config:
        load_weights(view, saved, adapter_name, action)
        return
    trainable = {param for param in model.parameters() if param.requires_grad}
    try:
        with ranks.raise_on_all_ranks(action), ExitStack() as stack:
            if view.sharded and not view.is_fsdp1 and not fp8.is_plain_lora(saved.config):
                is_sharded = set(filter(tensors.is_dtensor, model.parameters())).__contains__
                stack.enter_context(
                    injection.full_layers(peft_model, saved.config, ranks, is_sharded)
                )
            _add(peft_model, saved.config, adapter_name)
        with outside_tree.swapped_in(View(model), adapter_name) as grown:
            load_weights(grown, saved, adapter_name, action)
    except FsdpFixError:
        if adapter_name in peft_model.peft_config:
            peft_model.delete_adapter(adapter_name)
        raise
    finally:
        for param in model.parameters():  # PEFT resets `requires_grad` when it adds an adapter
            if param.requires_grad != (param in trainable):
                param.requires_grad_(param in trainable)


def _require_same_settings(clone: Any, config: Any, name: str) -> None:
    # PEFT rewrites the config of an adapter from before transformers 5 fused the experts.
    with suppress(Exception):  # if it cannot, the comparison names what differs
        from peft.utils import transformers_weight_conversion as conversion

        converted = copy.deepcopy(config)
        conversion.convert_peft_config_for_transformers(converted, base.without_peft(clone), None)
        config = converted
    settings.require_same(settings.of(config), clone.peft_config[name], name)


def _try_adding(view: View, clone: Any, config: Any, name: str) -> bool:
    """Give the clone a new adapter. Return False if that needs values, which the clone lacks."""
    import peft

    known = list(clone.peft_config)
    if view.is_fsdp1 and not any(summoning.ROOT in vars(m) for m in view.modules.values()):
        raise FsdpFixError(
            f"The model has no adapter {name!r}, and plain FSDP1 cannot take in a new one. Add it "
            f"before sharding, or load into one of {known}."
        )
    if init := settings.rewrites_base(config):
        raise FsdpFixError(
            f"It was made with init_lora_weights={init!r}, which changes the base's weights, so "
            "it cannot be added beside others. Use from_pretrained(source, adapter=path)."
        )
    if not isinstance(clone, peft.PeftModel):
        raise FsdpFixError(
            f"The model has no adapter {name!r}, and is no PeftModel. Add the adapter first, or "
            f"load into one of {known}."
        )
    try:
        _add(clone, config, name)
    except Exception:  # a real fault recurs when the adapter is added to the model
        if view.is_fsdp1:
            raise FsdpFixError(
                f"PEFT cannot add {name!r} without the base's weights, which FSDP1 has flattened. "
                "Add the adapter before sharding, or use apply_fsdp2."
            ) from None
        return False
    for path, module in clone.named_modules():
        copies = dict(modules.children(module)).get("modules_to_save")
        if copies is not None and base.replacement(module) is getattr(copies, name, False):
            raise FsdpFixError(
                f"This peft would switch {path} to the new adapter permanently, as it is in "
                "its modules_to_save. Upgrade peft, or add the adapter before sharding."
            )
    return True


def _add(peft_model: Any, config: Any, name: str) -> None:
    config = copy.deepcopy(config)
    config.inference_mode = True
    peft_model.add_adapter(name, config)


def _checked_weights(clone: Any, saved: SavedAdapter, name: str) -> dict[str, Tensor]:
    """The saved weights under the clone's keys. Refuse extra or missing ones, which PEFT allows."""
    prefix = adapter_saving.missing_prefix(clone)
    given = {key.removeprefix(prefix): value for key, value in saved.weights.items()}
    if pruned := adalora.is_adalora(saved.config):
        clone.peft_config[name].rank_pattern = None  # or PEFT would resize the parameters
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            needed = peft_state(clone, name, False)
            allowed = peft_state(clone, name, True)
        except Exception:  # the method needs values to tell, and the clone may have none yet
            if all(param.is_meta for param in clone.parameters()):
                return given
            needed = allowed = peft_state(clone, name, False)
    if pruned:
        given = adalora.unpruned(given, saved.config.rank_pattern, needed)
    converted = given
    if needed.keys() - given.keys():  # it may be from before transformers 5 renamed some weights
        with suppress(Exception):  # if PEFT cannot convert it, the comparison names what is missing
            from peft.utils import transformers_weight_conversion as conversion

            config = clone.peft_config[name]
            converted = conversion.convert_peft_adapter_state_dict_for_transformers(
                model=clone, peft_config=config, adapter_state_dict=dict(given), adapter_name=name
            )
    remedy = "Load it into the model and adapter config that it was saved from."
    if needed.keys().isdisjoint(converted):
        has = f"has {listed(converted)}" if converted else "is empty"
        raise FsdpFixError(f"No key matches: it {has}; the model wants {listed(needed)}. {remedy}")
    shapes = {key: value.shape for key, value in converted.items()}
    fingerprint.require_same_shapes(shapes, needed, allowed, remedy)
    return given


def load_weights(view: View, saved: SavedAdapter, name: str, action: str) -> None:
    """Have PEFT load into a clone, then copy what it wrote there to the local shards."""
    import peft

    peft_model, ranks = view.peft_model(), view.ranks()

    def choose() -> list[str]:
        keys, required = adapter_saving.keys_to_load(view, name)
        # Embeddings are large, so they are gathered only if the file holds them.
        small = set(required.needed)
        prefix = adapter_saving.missing_prefix(peft_model)
        in_file = {source for key, source in keys.direct.items() if prefix + key in saved.weights}
        chosen = [each for each in keys.needed if each in small or each in in_file]
        view.require_values(view.shards[each] for each in chosen)
        return chosen

    shards = [view.shards[each] for each in agreed(ranks, action, choose, list)]
    rank_local_state.require_alike(view, shards, action)
    full = transfer.all_gather(shards, view.holders(), transfer.CPU)
    with ranks.raise_on_all_ranks(action), tensors.outside_inference_mode():
        clone = UnshardedClone(view, peft_model, full, copy_buffers=True)
        params, buffers = clone.params, clone.buffers
        versions = {each: tensors.version(each) for each in (*params.values(), *buffers.values())}
        for key in ("peft_version", "_peft_version_missing"):  # PEFT converts an old file by these
            if key in vars(saved.config):
                vars(clone.module.peft_config[name])[key] = vars(saved.config)[key]
        weights = _checked_weights(clone.module, saved, name)
        known = set(clone.module.parameters())
        peft.set_peft_model_state_dict(clone.module, weights, name)
        _require_faithful(clone, known, saved, name)
        written = {each for each, version in versions.items() if tensors.version(each) != version}
        values = [(s.local, s.local_slice(params[s].data)) for s in full if params[s] in written]
        values += [(buffer, copied) for buffer, copied in buffers.items() if copied in written]
    view.write(values)
    _copy_unregistered_tensors(clone, name)
    if adalora.is_adalora(saved.config):
        peft_model.peft_config[name].rank_pattern = copy.deepcopy(saved.config.rank_pattern)


def _require_faithful(
    clone: UnshardedClone, known: set[Any], saved: SavedAdapter, name: str
) -> None:
    """Refuse if copying the clone's `known` parameters back would not give the saved adapter."""
    if new := [key for key, param in modules.named_parameters(clone.module) if param not in known]:
        raise FsdpFixError(
            f"PEFT replaces {listed(new)} when it loads this adapter, which would undo their "
            "sharding. Load it with PEFT before sharding."
        )
    if (prompt := saved.weights.get("prompt_embeddings")) is not None:
        ours = peft_state(clone.module, name, False)["prompt_embeddings"]
        if not ours.equal(prompt.to(ours)):
            raise FsdpFixError(
                "The file holds only the output of the prompt encoder, not the network that the "
                "model's adapter has. Load it under a new adapter_name for inference; to resume "
                "training, use save_checkpoint and load_checkpoint."
            )


def _copy_unregistered_tensors(clone: UnshardedClone, name: str) -> None:
    """Copy back the tensors that some methods keep in plain dicts, such as a mask's indices."""
    for module, cloned in clone.modules.items():
        for key, loaded in tree.tensor_tables(cloned).items():
            if isinstance(loaded.get(name), Tensor):
                ours = vars(module)[key]
                ours[name] = loaded[name].to(ours[name].device)
