"""Calls `fsdpfix.patch()` once torch is imported. `fsdpfix run` puts this folder on PYTHONPATH.

Every Python process runs this file as it starts, whatever its version and its packages. So it
imports nothing that Python has not loaded already, which rules out `typing` and wrapt's hooks.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Finder:
    """An import hook that gives torch and fsdpfix a `_Loader`.

    It watches fsdpfix too because, if the script imports that first, torch's import finishes while
    fsdpfix is only half imported, which is too early to call `patch`.
    """

    def __init__(self) -> None:
        self.finding: set[str] = set()
        self.loading = 0

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ("torch", "fsdpfix") or name in self.finding:
            return None
        from importlib.util import find_spec

        self.finding.add(name)
        try:
            spec: Any = find_spec(name)
        finally:
            self.finding.discard(name)
        if spec and spec.origin and hasattr(spec.loader, "exec_module"):  # not a bare folder
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    """Wraps a module's loader, and patches once neither torch nor fsdpfix is mid-import."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        _finder.loading += 1
        try:
            self._loader.exec_module(module)
        finally:
            _finder.loading -= 1
        if not _finder.loading and _finder in sys.meta_path:
            # A new list, since another thread may be looping over this one.
            sys.meta_path = [each for each in sys.meta_path if each is not _finder]
            _patch()


def _patch() -> None:
    try:
        __import__("fsdpfix").patch()
    except Exception as error:  # this may be another Python, in which fsdpfix is not installed
        print(
            f"fsdpfix run: {sys.executable} imports torch, and goes on without the patch: "
            f"{type(error).__name__}: {error}. If it trains, it needs a working fsdpfix.",
            file=sys.stderr,
        )


_finder = _Finder()
sys.meta_path.insert(0, _finder)

# Run the user's own sitecustomize, which this file hides. If there is none, `site` ignores the
# ImportError.
_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
del sys.modules["sitecustomize"]
__import__("sitecustomize")
