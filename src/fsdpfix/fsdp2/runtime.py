"""The objects that run one model from `apply_fsdp2`. Each is given only those made before it.

Note [Shards between passes]
~~~~~~~~~~~~~~~~~~~~~~~~~~~~
Whenever no pass is running, and outside `gathered`, every module holds its shards. So the user
may do to the model whatever they could before the first pass: edit, move or freeze a weight, build
an optimizer, add an adapter. fsdpfix is not told of any of that. Each forward pass begins by
looking for it (`ForwardPass.catch_up`). See Note [Cached parameters] for what stays in memory.

Note [Ranks decide alike]
~~~~~~~~~~~~~~~~~~~~~~~~~
Whether a collective runs may depend only on what all ranks share: the plan, the calls that the
user must make on every rank, and the results of earlier collectives. It never depends on a rank's
batch, or on an edit that one rank has seen. Such a fact is all-reduced first, as in `mask.py` and
`residency.py`. Where that would cost a collective that a step has no other use for, the fact goes
into the order check (`distributed/order.py`), which stops the step if the ranks differed.

Note [Every pass ends]
~~~~~~~~~~~~~~~~~~~~~~
A pass that raises is ended before the caller sees the exception, so that the first note holds in
an `except` block too. Where torch runs no hook that could do so, the next call into the model ends
it (`PassState.in_pass`, `BackwardPass.recover`). Gradients that were already computed stay.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from torch import nn

from ..compat import modules
from ..distributed.ranks import Ranks
from ..planning import Plan
from ..planning.sizes import CUDA_GRAPHS
from . import controls
from .backward_pass import BackwardPass
from .buffers import TURNS, Buffer
from .forward_pass import ForwardPass
from .generation_weights import GenerationWeights
from .gradients import Gradients
from .listener import Listener
from .model_parallel.agreement import Agreement
from .model_parallel.mesh_info import MeshInfo
from .param_index import ParamIndex
from .phases import PassState
from .prefetch import Prefetcher
from .reduction import ReductionSettings
from .replicated import Replicated
from .residency import Residency
from .root_state import RootState
from .spare_memory import AutoBudget
from .submodule_calls import SubmoduleCalls
from .unit_calls import UnitCalls
from .units import Units
from .write_back import WriteBacks

ATTRIBUTE = "_fsdpfix_runtime"  # on the model, and on each module between it and its units


@dataclass(frozen=True, eq=False)
class Runtime:
    """What the hooks, `gathered` and PEFT's calls reach a sharded model through."""

    plan: Plan
    mesh_info: MeshInfo
    state: PassState
    units: Units
    index: ParamIndex
    root_state: RootState
    agreement: Agreement
    forward: ForwardPass
    backward: BackwardPass
    unit_calls: UnitCalls
    generation_weights: GenerationWeights
    auto: AutoBudget | None
    compiled: Any  # the `Compiled`, or None
    write_backs: WriteBacks
    listener: Listener  # the changes to the process last as long as it does

    @property
    def ranks(self) -> Ranks:
        return self.units.ranks

    @property
    def in_gathered(self) -> bool:
        return self.state.in_gathered

    def __deepcopy__(self, memo: Any) -> "Runtime":
        return self  # a copied layer brings its hooks along, and must not copy the model


def build(
    model: nn.Module,
    plan: Plan,
    mesh_info: MeshInfo,
    replicated: Replicated,
    resident_bytes: float | None,
    compile: bool | str,
) -> Runtime:
    """Call it once `fully_shard` has made the units of `plan`."""
    state = PassState()
    units = Units(model, plan, replicated, mesh_info.ranks, state)
    units.order.can_join = not mesh_info.exchanges_tokens
    # Under tensor or expert parallelism, a CUDA graph would have collectives in it.
    wants_graphs = compile == CUDA_GRAPHS and not mesh_info.model_meshes
    compiled = _compile(units, state, plan, wants_graphs) if compile else None
    cuda_graphs = compiled.graphs if compiled and compiled.graphs.enabled else None
    _assign_memory(units, fixed_addresses=cuda_graphs is not None)

    index = ParamIndex(units, mesh_info, has_towers=bool(plan.towers))
    experts = [g.module for g in units.groups if g.inner.mesh_info.mesh is not mesh_info.mesh]
    agreement = Agreement(model, mesh_info, experts)
    root_state = RootState(units)
    residency = Residency(units, state, resident_bytes, has_pools=bool(cuda_graphs))
    settings = ReductionSettings(units, index)
    gradients = Gradients(units, mesh_info, settings, residency, agreement)
    prefetcher = Prefetcher(units, state)
    submodule_calls = SubmoduleCalls(units, index)
    backward = BackwardPass(
        units,
        state,
        root_state,
        gradients,
        prefetcher,
        submodule_calls,
        cuda_graphs,
        residency.auto,
    )
    forward = ForwardPass(
        units,
        state,
        index=index,
        root_state=root_state,
        residency=residency,
        agreement=agreement,
        gradients=gradients,
        prefetcher=prefetcher,
        submodule_calls=submodule_calls,
        backward=backward,
        compiled=compiled,
    )
    generation_weights = GenerationWeights(units, has_pools=bool(cuda_graphs))
    controls.install(units, state, index, settings, gradients, forward, backward)
    return Runtime(
        plan=plan,
        mesh_info=mesh_info,
        state=state,
        units=units,
        index=index,
        root_state=root_state,
        agreement=agreement,
        forward=forward,
        backward=backward,
        unit_calls=UnitCalls(
            units, root_state, gradients, prefetcher, backward, generation_weights
        ),
        generation_weights=generation_weights,
        auto=residency.auto,
        compiled=compiled,
        write_backs=WriteBacks(units),
        listener=Listener(
            units, state, mesh_info, forward.calls, gradients, backward, agreement, submodule_calls
        ),
    )


def _compile(units: Units, state: PassState, plan: Plan, wants_graphs: bool) -> Any:
    from ..compiling.model import Compiled  # only `compile=` needs that package

    blocks, device = [unit.name for unit in plan.units if unit.kind == "block"], units.ranks.device
    return Compiled(
        units.model, blocks, device, wants_graphs, lambda: state.in_pass, units.writes_near
    )


def _assign_memory(units: Units, *, fixed_addresses: bool) -> None:
    """Blocks take the buffers in turn. A CUDA graph needs the adapters to stay in place too."""
    buffers = [Buffer(units.ranks.device, fixed_addresses) for _ in range(TURNS)]
    for block, buffer in zip(units.blocks, cycle(buffers)):
        block.share(buffer)
    for group in units.groups:
        for param in group.params:
            param.has_fixed_address = fixed_addresses and param.is_adapter


def runtimes_in(model: nn.Module) -> Sequence[Runtime]:
    """That of `model` or of the sharded model around it, or else those of its submodules."""
    if runtime := vars(model).get(ATTRIBUTE):
        return [runtime]
    found = (runtime for _, child in modules.children(model) for runtime in runtimes_in(child))
    return list(dict.fromkeys(found))
