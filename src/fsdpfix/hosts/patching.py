"""`patch` and `unpatch`: applying each host's edits as its modules are imported, and undoing
them."""

import difflib
import functools
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ..distributed import summary
from ..errors import FsdpFixError, warn
from ..planning.sizes import parse_compile, parse_replicate, parse_resident
from . import audiocraft, axolotl, late_adapters, peft, settings, trl, trlx, verl
from .accelerate import host as accelerate
from .edits import Edit, NotNeeded, Unrecognised
from .transformers import host as transformers

_HOSTS = {
    "verl": verl.HOST,
    "transformers": transformers.HOST,
    "accelerate": accelerate.HOST,
    "peft": peft.HOST,
    "trl": trl.HOST,
    "trlx": trlx.HOST,
    "audiocraft": audiocraft.HOST,
    "axolotl": axolotl.HOST,
}
_ALIASES = {"trainer": "transformers"}
_log = logging.getLogger("fsdpfix")


@dataclass(frozen=True)
class Report:
    """The status of each host. Every field maps a host's name to a line of details."""

    patched: dict[str, str] = field(default_factory=dict)
    pending: dict[str, str] = field(default_factory=dict)
    not_needed: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    overridden: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join(
            f"{name}: {status.replace('_', ' ')} ({details})"
            for status, hosts in vars(self).items()
            for name, details in hosts.items()
        )


@dataclass
class _State:
    """What has been done to one host since `patch` was first called for it."""

    seen: list[ModuleType] = field(default_factory=list)
    replaced: list[tuple[Edit, ModuleType]] = field(default_factory=list)
    undo: ExitStack = field(default_factory=ExitStack)
    not_needed: str = ""
    failure: str = ""


_states: dict[str, _State] = {}


def patch(
    *hosts: str,
    resident: bool | int | str | None = None,
    replicate_adapters: bool | None = None,
    compile: bool | str | None = None,
) -> Report:
    """Put fsdpfix's helpers in the place of each host's own, now or when it is imported.

    Call it on every rank, before the model is sharded. A second call changes nothing more.
    A host whose code is not as expected is left untouched, with a warning.

    Args:
        hosts: any of "verl", "transformers" (or "trainer"), "accelerate", "peft", "trl", "trlx",
            "audiocraft" and "axolotl". With no names, all of them are patched.
        resident: as for `apply_fsdp2`. The default is the variable `FSDPFIX_RESIDENT`, or False.
        replicate_adapters: likewise, with the variable `FSDPFIX_REPLICATE_ADAPTERS`.
        compile: likewise, with the variable `FSDPFIX_COMPILE`.
    """
    names = _resolve(hosts)
    given = {"resident": resident, "replicate_adapters": replicate_adapters, "compile": compile}
    given = {key: value for key, value in given.items() if value is not None}
    parse_resident(given.get("resident", settings.resident()))
    parse_replicate(given.get("replicate_adapters", settings.replicate_adapters()))
    parse_compile(given.get("compile", settings.compile()))
    settings.chosen.update(given)
    summary.patched = True
    for name in names:
        if name not in _states or _states[name].failure:
            _states[name] = _State()
        for path in _HOSTS[name].modules:
            if loaded := _imported(path, functools.partial(_on_import, name, path)):
                _edit(name, path, loaded)
    report = _report(names)
    _log.log(logging.WARNING if report.failed or report.overridden else logging.INFO, "%s", report)
    return report


def unpatch() -> None:
    """Give every host its own helpers back. Models that are already sharded stay as they are."""
    while _states:
        _states.popitem()[1].undo.close()
    settings.chosen.clear()
    late_adapters.forget()
    summary.patched = False


def _resolve(hosts: tuple[str, ...]) -> list[str]:
    """The canonical names of `hosts`, followed in each case by those of the hosts it runs on."""
    names: list[str] = []
    for host in hosts or _HOSTS:
        name = _ALIASES.get(str(host).lower(), str(host).lower())
        if name not in _HOSTS:
            near = difflib.get_close_matches(name, [*_HOSTS, *_ALIASES], n=1)
            raise FsdpFixError(
                f"patch() knows no host {host!r}. "
                + (f"Did you mean {near[0]!r}? " if near else "")
                + f"Give any of {', '.join(_HOSTS)}, each as a string of its own."
            )
        names += [name, *_HOSTS[name].runs_on]
    return list(dict.fromkeys(names))


def _imported(path: str, later: Callable[[ModuleType], None]) -> ModuleType | None:
    """The module at `path`, if it is fully imported. Otherwise None, and `later` is called with the
    module when its import finishes."""
    from wrapt import register_post_import_hook

    if path not in sys.modules:  # not `.get`: an entry of None means that the import is blocked
        register_post_import_hook(later, path)
        return None
    spec: Any = getattr(sys.modules[path], "__spec__", None)
    if not getattr(spec, "_initializing", False):
        return sys.modules[path]

    # The module is still being imported: under `fsdpfix run`, its own `import torch` calls `patch`.
    # It is too late for an import hook. The only sign that the import has finished is that Python
    # clears `spec._initializing`, so give the spec a temporary subclass that notices that.
    kind: Any = type(spec)

    def set_flag(spec: Any, name: str, value: Any) -> None:
        if name != "_initializing":
            return kind.__setattr__(spec, name, value)
        spec.__class__ = kind
        setattr(spec, name, value)
        if module := _imported(path, later):  # the import may have failed
            later(module)

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_flag})
    return None


def _on_import(name: str, path: str, module: ModuleType) -> None:
    # wrapt cannot remove an import hook, so this may be called after `unpatch`.
    if name in _states and _edit(name, path, module):
        report = _report([name])
        _log.log(logging.WARNING if report.failed else logging.INFO, "%s", report)


def _edit(name: str, path: str, module: ModuleType) -> bool:
    """Apply a host's edits to one of its modules. Return False if there was nothing to try, because
    the module has been edited already or the host has failed."""
    state = _states[name]
    if state.failure or module in state.seen:
        return False
    state.seen.append(module)
    try:
        edits = _HOSTS[name].modules[path](module)
        state.replaced += [(edit, module) for edit in edits if edit.apply(module, state.undo)]
    except NotNeeded as reason:
        state.not_needed = str(reason)
    except Unrecognised as reason:
        state.undo.close()  # in all the host's modules, as the replacements only work together
        state.failure = str(reason)
        warn(
            f"fsdpfix left {name} unpatched, as its code is not as expected: {reason}. "
            f"Upgrade fsdpfix, or use a version of {name} that fsdpfix's docs list."
        )
    return True


def _report(names: list[str]) -> Report:
    report = Report()
    for name in names:
        host, state = _HOSTS[name], _states[name]
        if state.failure:
            report.failed[name] = state.failure
        elif state.replaced:
            takers = [(edit.name, edit.overridden_by(module)) for edit, module in state.replaced]
            if ours := [edited for edited, taker in takers if not taker]:
                report.patched[name] = ", ".join(ours)
            if lost := [f"{edited} by {taker}" for edited, taker in takers if taker]:
                report.overridden[name] = ", ".join(lost)
        elif state.not_needed:
            report.not_needed[name] = state.not_needed
        else:
            report.pending[name] = f"until {next(iter(host.modules))} is imported"
    return report
