"""Compile `csrc` against this torch, once for all processes."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

LEAST_TORCH = (2, 13)
_SOURCES = Path(__file__).with_name("csrc")
_CACHE = Path(__file__).with_name(".build_cache")


def _compiler():
    return os.environ.get("CXX") or "g++"


def why_unavailable():
    """Why the device cannot be built here, or None if it can."""
    if torch.__version__ < LEAST_TORCH:
        return "the simulated device needs torch {}.{}".format(*LEAST_TORCH)
    if not shutil.which(_compiler()):
        return f"the simulated device needs a C++20 compiler, and {_compiler()} was not found"
    return None


@functools.cache
def build():
    """The path of the shared library."""
    if reason := why_unavailable():
        raise RuntimeError(reason)
    library = _CACHE / f"torch-{torch.__version__}-{_fingerprint()}.so"
    if not library.exists():
        _CACHE.mkdir(exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():  # or another process built it while this one waited
                _compile(library.with_suffix(".partial"))
                library.with_suffix(".partial").replace(library)
    return library


def _fingerprint():
    digest = hashlib.sha256(str(torch.version.git_version).encode())
    for path in [Path(__file__), *sorted(_SOURCES.iterdir())]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(output):
    home = Path(torch.__file__).parent
    # As one unit, since nearly all the time goes into torch's headers.
    unit = "".join(f'#include "{path}"\n' for path in sorted(_SOURCES.glob("*.cpp")))
    command = [_compiler(), "-std=c++20", "-O1", "-shared", "-fPIC", "-DUSE_DISTRIBUTED"]
    command += ["-isystem", home / "include", "-x", "c++", "-", "-o", output]
    # No search path is stored: the loader uses the libraries that `import torch` has loaded.
    command += [f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
    done = subprocess.run(command, input=unit, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the simulated device did not compile:\n{done.stderr[-4000:]}")
