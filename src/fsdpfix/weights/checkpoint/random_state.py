"""One rank's random generators: torch's, Python's and NumPy's."""

import importlib
import random
from typing import Any

import torch


def _numpy() -> Any:
    return importlib.import_module("numpy.random")  # on first use: NumPy is not a dependency


def collect(device: torch.device) -> dict[str, Any]:
    """The state of the generators, including that of `device`, or of CUDA if it is in use."""
    state: dict[str, Any] = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    if device.type != "cpu" or (torch.cuda.is_available() and torch.cuda.is_initialized()):
        kind = "cuda" if device.type == "cpu" else device.type
        state[kind] = getattr(torch, kind).get_rng_state()
    name, keys, *rest = _numpy().get_state()  # transformers' SpecAugment draws from it
    state["numpy"] = name, keys.tolist(), *rest  # a pickled array would depend on NumPy's version
    return state


def restore(state: dict[str, Any]) -> None:
    for kind, value in state.items():
        if kind == "cpu":
            torch.set_rng_state(value)
        elif kind == "python":
            random.setstate(value)
        elif kind == "numpy":
            _numpy().set_state(value)
        elif getattr(torch, kind).is_available():
            getattr(torch, kind).set_rng_state(value)
