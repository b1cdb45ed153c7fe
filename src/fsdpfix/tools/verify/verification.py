"""`verify`: training on local ranks and in one process, and comparing the two runs."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...compat import fsdp_version
from ...compat.modules import plain_name
from ...distributed import checks
from ...errors import FsdpFixError
from ...planning import plan_sharding
from ...weights.adapters.adapter_loading import load_adapter
from ...weights.adapters.adapter_saving import save_adapter
from ...wrap import apply_fsdp2
from .. import MOST_RANKS
from . import reading
from .comparing import compare, compare_runs, distance
from .launch import Launcher, Stopped, as_rank, choose_launcher
from .report import STAGES, Gap, Report
from .training import Trace, Trial, adamw, model_loss

Shard = Callable[[nn.Module], Any]
Sharded = Callable[[], tuple[nn.Module, nn.Module]]  # a fresh wrapper, and the model inside it
# Summing in another order moves a tensor by about 1e-6 in float32, and by 1e-2 in 16 bits.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-3, 0.1


def verify(
    model: nn.Module | Callable[[], nn.Module],
    batches: Iterable[Any] | Callable[[int, int], Any],
    shard: Shard | None = None,
    *,
    ranks: int = 2,
    steps: int = 3,
    loss: Callable[[nn.Module, Any], Tensor] | None = None,
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None,
    tolerance: float | None = None,
    adapter: bool = True,
    device: str | None = None,
    timeout: float = 60,
    start_method: str | None = None,
) -> Report:
    """Train `model` on local ranks and in one unsharded process, and compare the two.

    Call it from a plain process: it starts the ranks itself, and leaves `model` as it is.

    Args:
        model: an unsharded module, or a function that builds one. Each rank holds all of it.
        batches: given to the ranks in turn, and used again if they run out; or a function of
            (step, rank). A dict is the model's keyword arguments, and a tuple its arguments.
        shard: takes the model, and shards it in place or returns a wrapper. `apply_fsdp2` if None.
        loss: a function of (model, batch). By default, the loss that the model returns.
        optimizer: a function of the trainable parameters. By default, AdamW.
        tolerance: the largest gap that passes. By default 0.001, or 0.1 if layers run in 16 bits.
        adapter: whether to save a PEFT model's adapter and load it again.
        device: "cpu" or "cuda". By default, GPUs if there is one for each rank.
        timeout: seconds that a rank waits for the others before that counts as a hang.
        start_method: "fork" or "spawn". By default, fork where it works.

    Returns:
        A `Report`, which is true if the runs agree. Ranks that fail or hang give a false one.

    Raises:
        FsdpFixError: for bad arguments, or a model that does not train even in one process.
    """
    _check_arguments(model, ranks, steps, tolerance, timeout)
    for name, function in ("shard", shard), ("loss", loss), ("optimizer", optimizer):
        if function is not None and not callable(function):
            raise FsdpFixError(f"{name} is a {type(function).__name__}. Pass a function, or None.")
    by_step = _by_step_and_rank(batches, steps, ranks)
    launcher = choose_launcher(ranks, device, start_method)
    trial = Trial(model, by_step, loss or model_loss, optimizer or adamw, launcher.device)
    sharded = partial(_shard, trial, shard or apply_fsdp2)
    return run_trial(trial, sharded, launcher, tolerance, adapter, timeout)


def run_trial(
    trial: Trial,
    sharded: Sharded,
    launcher: Launcher,
    tolerance: float | None,
    adapter: bool,
    timeout: float,
) -> Report:
    """The body of `verify`. Each rank calls `sharded` to get its model, so that may also load
    it."""
    steps, ranks = len(trial.batches), len(trial.batches[0]) * trial.tp
    began = time.monotonic()
    try:
        (reference,) = launcher.run(partial(_run_alone, trial))
    except Stopped as stop:
        error = FsdpFixError(f"The model does not train even in one unsharded process. {stop}")
        raise error from RuntimeError(stop.details)
    deadline = 3 * timeout + 10 * ranks * (time.monotonic() - began)

    report = partial(Report, ranks, launcher.device, steps)
    task = partial(_run_sharded, trial, sharded, reference, adapter)
    task = partial(as_rank, task, trial.device, ranks, timeout)
    try:
        results = launcher.run(task, ranks, deadline)
    except Stopped as stop:
        limit = _TOLERANCE if tolerance is None else tolerance
        return report(limit, error=str(stop), traceback=stop.details)
    default = _LOW_PRECISION_TOLERANCE if any(low for _, low in results) else _TOLERANCE
    worst = _worst_of_each_stage([gap for gaps, _ in results for gap in gaps])
    return report(default if tolerance is None else tolerance, worst)


def _check_arguments(model: Any, ranks: Any, steps: Any, tolerance: Any, timeout: Any) -> None:
    if dist.is_available() and dist.is_initialized():
        raise FsdpFixError(
            "verify starts ranks of its own, and this process already is one. Call it from a "
            "script that is not launched by torchrun, or before init_process_group()."
        )
    if not callable(model):
        raise FsdpFixError(
            f"model is a {type(model).__name__}. Pass a module, or a function that builds one."
        )
    if isinstance(model, nn.Module):
        checks.require_shardable(model)
    if not isinstance(ranks, int) or not 1 <= ranks <= MOST_RANKS:
        raise FsdpFixError(f"ranks is {ranks!r}. Give a whole number from 1 to {MOST_RANKS}.")
    if not isinstance(steps, int) or steps < 1:
        raise FsdpFixError(f"steps is {steps!r}. Give a whole number, 1 or more.")
    if not isinstance(tolerance, int | float | None) or not 0 <= (tolerance or 0) < math.inf:
        raise FsdpFixError(f"tolerance is {tolerance!r}. Give a number, 0 or more, or None.")
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise FsdpFixError(f"timeout is {timeout!r}. Give a number of seconds, above 0.")


def _by_step_and_rank(batches: Any, steps: int, ranks: int) -> list[list[Any]]:
    if callable(batches):
        return [[batches(step, rank) for rank in range(ranks)] for step in range(steps)]
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | Tensor | str):
        raise FsdpFixError(
            f"batches is a {type(batches).__name__}. Pass a list of batches, or a function of "
            "(step, rank)."
        )
    first = list(itertools.islice(batches, steps * ranks))
    if len(first) < ranks:
        raise FsdpFixError(
            f"batches holds {len(first)}, for {ranks} ranks. Give each rank a batch of its own: "
            "ranks that see the same data agree even if no gradient is reduced."
        )
    repeated = itertools.cycle(first)
    return [[next(repeated) for _ in range(ranks)] for _ in range(steps)]


@dataclass(frozen=True)
class _Reference:
    """The run in one unsharded process, with which the ranks compare themselves."""

    trace: Trace
    trained: set[str]
    adapters: set[str]  # those of `trained` that belong to an adapter
    updates: dict[str, float]  # how far each weight moved


def _run_alone(trial: Trial, rank: int, folder: Path) -> _Reference:
    model = trial.build().to(trial.device)
    trained = {plain_name(n) for n, param in model.named_parameters() if param.requires_grad}
    if not trained:
        raise FsdpFixError("No parameter requires a gradient. Add an adapter, or unfreeze some.")
    start = reading.weights(model, model)
    trace = trial.train(model, model, trained, range(len(trial.batches[0])))
    updates = {name: distance(start.get(name), weight) for name, weight in trace.weights.items()}
    if not all(map(math.isfinite, [*trace.losses.values(), *updates.values()])):
        raise FsdpFixError("Its loss or weights are not finite. Use float32, or other batches.")
    learned = any(grad.any() for step in trace.gradients for grad in (step or {}).values())
    if not learned or not any(updates.values()):
        raise FsdpFixError("No weight learned anything, so a comparison would prove nothing.")
    adapters = trained & {*map(plain_name, plan_sharding(model, {"disable": True}).adapters)}
    return _Reference(trace, trained, adapters, updates)


def _shard(trial: Trial, shard: Shard) -> tuple[nn.Module, nn.Module]:
    inner = trial.build().to(trial.device)
    result = shard(inner)
    return result if isinstance(result, nn.Module) else inner, inner


def _run_sharded(
    trial: Trial, sharded: Sharded, reference: _Reference, adapter: bool, rank: int, folder: Path
) -> tuple[tuple[Gap, ...], bool]:
    """Train on one rank. Return its worst gaps, and whether either run computed in 16 bits."""
    (outer, inner), batch = sharded(), rank // trial.tp
    trace = trial.train(outer, inner, reference.trained, [batch])
    low = trace.low_precision or reference.trace.low_precision
    floor = 0.1 if low else 0.01
    gaps = list(compare_runs(trace, reference.trace, reference.updates, rank, batch, floor))
    if adapter and fsdp_version(outer) and (name := _saved_adapter(inner)):
        saved = {key: each for key, each in trace.weights.items() if key in reference.adapters}
        for reader, loaded in _reloaded(trial, sharded, outer, name, rank, folder / "adapter"):
            gaps += compare("adapter", reader, loaded, saved, reference.updates, floor)
    return _worst_of_each_stage(gaps), low


def _saved_adapter(model: nn.Module) -> str | None:
    """The active adapter of a PEFT model, if its file holds its parameters as they are."""
    name, configs = getattr(model, "active_adapter", None), getattr(model, "peft_config", {})
    if name is None and configs:  # after diffusers' add_adapter, only the layers know
        layers: Any = (m for m in model.modules() if hasattr(m, "adapter_layer_names"))
        name = next((name for each in layers for name in each.active_adapters), None)
    config = configs.get(name) if isinstance(name, str) else None
    return None if config is None or getattr(config, "is_prompt_learning", False) else name


def _reloaded(
    trial: Trial, sharded: Sharded, trained: nn.Module, name: str, rank: int, path: Path
) -> Iterator[tuple[str, reading.Tensors]]:
    """Save the adapter, and give its weights as each reader loads them into an untrained model."""
    save_adapter(trained, path, name)
    path = path / name if (path / name).is_dir() else path
    outer, inner = sharded()
    load_adapter(outer, path, name)
    readers = {"load_adapter": (outer, inner)}
    if rank == 0:
        plain: Any = trial.build()
        if hasattr(plain, "load_adapter"):
            plain.load_adapter(str(path), name)
        else:
            import peft

            peft.set_peft_model_state_dict(plain, peft.load_peft_weights(str(path), "cpu"), name)
        readers["plain PEFT"] = plain, plain
    for reader, models in readers.items():
        yield f"rank {rank}, read by {reader}", reading.weights(*models)


def _worst_of_each_stage(gaps: list[Gap]) -> tuple[Gap, ...]:
    stages = ([gap for gap in gaps if gap.stage == stage] for stage in STAGES)
    return tuple(max(same, key=lambda gap: gap.share) for same in stages if same)
