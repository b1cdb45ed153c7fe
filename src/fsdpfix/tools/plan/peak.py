"""The peak memory of a job on one rank, from simulated steps.

A step on fake tensors takes time for each block, and advice needs many steps. But where blocks
repeat, each further one adds the same bytes to each stretch of the step. So the model is simulated
with two small numbers of blocks, and each stretch is extended to the real number.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...compat import fake_tensors, fsdp2, meshes, modules, versions
from ...errors import FsdpFixError
from ...fsdp2.apply import MOST_REPLICATED
from ...planning import Plan, planner
from ...wrap import apply_fsdp2
from ..cli_options import CliOptions
from ..models import sources, stand_ins
from ..models.schemes import NAMED
from . import kernels, step

MOST_TOKENS, _MOST_RANKS = 2**22, 2**14  # more would take minutes to simulate


@dataclass(frozen=True)
class Setup:
    """The settings of a job that advice may change, and its layout."""

    tokens: int  # on one rank, in one micro-batch
    world_size: int
    shards: int  # ranks that share one replica of the model, or of a tensor-parallel slice
    dtype: torch.dtype
    param_dtype: torch.dtype | None = None
    quantize: str | None = None  # the name of the scheme
    resident: float = 0  # bytes a rank
    activation_checkpointing: bool = False
    compile: bool = False
    offload: bool = False
    sequences: int = 1  # that the tokens are divided into
    tp: int = 1
    ep: int = 1


def has_small_adapters(model: nn.Module, plan: Plan) -> bool:
    """Whether `compile=True` would replicate them."""
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    return bool(plan.adapters) and trained <= MOST_REPLICATED


class CannotTell(FsdpFixError):
    """The model does not run on fake tensors. The message says why."""


@dataclass(frozen=True)
class _Stack:
    """The model's longest list of blocks, which repeat with `period` after the first `short`."""

    name: str
    length: int
    short: int
    period: int


class Simulator:
    """`model` is the unsharded model of `options` on meta, and `plan` is its plan."""

    def __init__(self, options: CliOptions, model: Any, plan: Plan) -> None:
        self._options, self.has_routed, self._is_checked = options, False, False
        self._blocks = [unit.name for unit in plan.units if unit.kind == "block"]
        # A shorter model has fewer adapters, so what depends on their size is decided here.
        trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
        self._most_in_root = planner.MOST_IN_ROOT * (trained <= planner.MOST_IN_ROOT)
        self._replicates_if_compiled = has_small_adapters(model, plan)
        self._stack = None if options.recipe.is_diffusers else _find_stack(model, plan)
        self._simulate = functools.cache(self._extrapolated)

    def peak(self, setup: Setup) -> int:
        return self.parts(setup).total()

    def parts(self, setup: Setup) -> Counter[str]:
        """The bytes of each of `step.PARTS` at the peak. Raise `CannotTell` if the step fails."""
        if setup.resident in (0, math.inf):
            return self._simulate(setup)
        # A shorter model would spend the budget on other units, so add all of it.
        spent = self._simulate(replace(setup, resident=0)) + Counter(gathered=int(setup.resident))
        return min(spent, self._simulate(replace(setup, resident=math.inf)), key=Counter.total)

    def _extrapolated(self, setup: Setup) -> Counter[str]:
        if stack := self._stack:
            with suppress(CannotTell):  # the model may count on having all its blocks
                # The first time, a third length checks that memory does grow along a line.
                lengths = [stack.short + n * stack.period for n in range(3 - self._is_checked)]
                records = [self._record(setup, (stack.name, length)) for length in lengths]
                found = list(map(_extended, records, records[1:], lengths, repeat(stack)))
                if math.isclose(found[0].total(), found[-1].total(), rel_tol=0.01):
                    self._is_checked = True
                    return found[0]
        parts = self.in_full(setup)
        self._stack = None
        return parts

    def in_full(self, setup: Setup) -> Counter[str]:
        """`parts` from a step of the model with all its blocks."""
        return max(self._record(setup, None).peaks.values(), key=Counter.total)

    def _record(self, setup: Setup, first_blocks: tuple[str, int] | None) -> step.Record:
        if self._options.recipe.is_diffusers:
            raise CannotTell("the shapes of a diffusers model's inputs are not known")
        if setup.tokens > MOST_TOKENS or setup.world_size > _MOST_RANKS:
            raise CannotTell(f"the limit is {MOST_TOKENS:,} tokens and {_MOST_RANKS:,} ranks")
        if first := versions.first_torch_for_cpu(2):
            raise CannotTell(f"the simulation needs torch {first}")
        try:
            with fake_tensors.fake_ranks(setup.world_size), meshes.without_accelerator():
                with fsdp2.setting(planner, MOST_IN_ROOT=self._most_in_root):
                    model, blocks, head = self._sharded(setup, first_blocks)
                shape = setup.sequences, -(-setup.tokens // setup.sequences)
                with step.recording(model, setup.offload) as recorder:
                    recorder.follow(blocks, head)
                    step.train(model, recorder, shape)
        except fake_tensors.NEEDS_VALUES as error:
            raise CannotTell(f"its path depends on the values of tensors ({error.func})") from error
        except Exception as error:
            kind = "" if isinstance(error, FsdpFixError) else f"{type(error).__name__}: "
            raise CannotTell(f"{kind}{str(error)[:300]}".rstrip(".")) from error
        record = recorder.record()
        self.has_routed |= record.has_routed
        return record

    def _sharded(self, setup: Setup, first_blocks: tuple[str, int] | None) -> tuple[Any, Any, Any]:
        """The model on meta after `apply_fsdp2`, the blocks to follow, and its head."""
        options = self._options
        recipe = replace(options.recipe, dtype=setup.dtype, first_blocks=first_blocks)
        kwargs: dict[str, Any] = {"reshard_after_forward": options.settings.reshard}
        if setup.param_dtype:
            kwargs["mp_policy"] = fsdp2.api().MixedPrecisionPolicy(setup.param_dtype, torch.float32)
        if setup.tp > 1 or setup.ep > 1:
            model = _split_by_transformers(recipe, setup)
        else:
            kwargs["mesh"] = _mesh(setup)
            if setup.quantize:
                scheme = options.scheme or NAMED[setup.quantize]
                kernels.dequantize_in_calls(model := stand_ins.on_meta(recipe, scheme), scheme)
            else:
                model = recipe.on_meta()
        base: Any = model.get_base_model() if recipe.adapter else model
        if setup.activation_checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        apply_fsdp2(
            model.train(),
            kwargs,
            options.settings.wrap,
            resident=bool(setup.resident),
            replicate_adapters=options.replicate_adapters
            or (setup.compile and self._replicates_if_compiled),
            compile=setup.compile,  # nothing is compiled while a dispatch mode is on
        )
        blocks = map(model.get_submodule, self._blocks)
        blocks = base.get_submodule(first_blocks[0]) if first_blocks else blocks
        return model, blocks, base.get_output_embeddings()


def _mesh(setup: Setup) -> Any:
    sizes = {"replicate": setup.world_size // setup.shards, "shard": setup.shards}
    if sizes["replicate"] == 1:
        del sizes["replicate"]
    return dist.device_mesh.init_device_mesh("cpu", (*sizes.values(),), mesh_dim_names=(*sizes,))


def _split_by_transformers(recipe: Any, setup: Setup) -> Any:
    """The model on meta, as `from_pretrained` has it under a `distributed_config`."""
    sizes = {"fsdp_size": setup.shards, "tp_size": setup.tp, "ep_size": setup.ep}
    if (replicas := setup.world_size // (setup.shards * setup.tp)) > 1:
        sizes["dp_replicate_size"] = replicas
    with torch.device("meta"):
        base = recipe.base()
    adapter = recipe.adapter_for(base)
    config, _, mesh = base.prepare_distribute_model(sizes)
    base = base.maybe_distribute_model(base, config, mesh)
    if adapter is None:
        return base
    return sources.require("peft").get_peft_model(base, adapter, low_cpu_mem_usage=True)


def _find_stack(model: Any, plan: Plan) -> _Stack | None:
    """None if simulating two shorter models would save no time."""
    parents = Counter(unit.name.rpartition(".")[0] for unit in plan.units if unit.kind == "block")
    blocks = model.get_submodule(parents.most_common(1)[0][0]) if parents else None
    if not isinstance(blocks, nn.ModuleList):
        return None
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    name = next((name for name, module in base.named_modules() if module is blocks), None)
    types = getattr(base.config.get_text_config(), "layer_types", None) or [None]
    kinds = [(types[at % len(types)], _kind(block)) for at, block in enumerate(blocks)]
    pattern = _pattern(kinds)
    return _Stack(name, len(blocks), *pattern) if name and pattern else None


def _kind(block: nn.Module) -> Hashable:
    """What tells blocks apart that may take different memory: their modules, the switches of those
    and the shapes of their parameters."""
    return tuple(
        (
            type(module),
            *(value for value in vars(module).values() if isinstance(value, bool)),
            *((p.shape, p.dtype, p.requires_grad) for p in module.parameters(recurse=False)),
        )
        for module in modules.walk(block)
    )


def _pattern(kinds: Sequence[Hashable]) -> tuple[int, int] | None:
    """The length of the shortest beginning of `kinds` that is followed by whole repeats of its own
    end, and the length of one repeat."""
    length = len(kinds)
    for longer in range(4, length):
        # The first block and the last differ from the rest in what is gathered and saved.
        for period in range(1, longer // 2):
            shorter = longer - period
            repeats = kinds[shorter:] == kinds[shorter - period : -period]
            if repeats and (length - shorter) % period == 0:
                return (shorter, period) if shorter + longer < length else None
    return None


def _extended(few: step.Record, more: step.Record, short: int, stack: _Stack) -> Counter[str]:
    """The peak with all the blocks, from steps with `short` blocks and with one period more.

    Only the stretches at the two ends of the stack count, since those in between lie on a line from
    the one end to the other.
    """
    times, peaks = (stack.length - short) // stack.period, []
    for (phase, number, part), before in few.peaks.items():
        if number == 0 and phase != "forward":
            after = more.peaks.get((phase, 0, part))
        elif number >= short - stack.period - (phase == "forward"):  # it begins as a block ends
            after = more.peaks.get((phase, number + stack.period, part))
        else:
            continue
        if after:
            grown = {key: before[key] + times * (after[key] - before[key]) for key in step.PARTS}
            peaks.append(Counter(grown))
    return max(peaks, key=Counter.total)
