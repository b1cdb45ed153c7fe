"""Run one scenario twice: sharded on real ranks, and in one process that sees every batch."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

from .ranks import BACKEND, device, run_alone, run_ranks


def adamw(params):
    # A large eps keeps rounding noise in gradients that should be zero from being amplified.
    return torch.optim.AdamW(params, lr=1e-2, eps=1e-3, weight_decay=0.1, foreach=False)


def sgd(params):
    return torch.optim.SGD(params, lr=0.2, momentum=0.5, foreach=False)


def train(run):
    optimizer = run.optimizer()
    for step in range(3):
        run.step(optimizer, step)


@dataclass(frozen=True)
class Scenario:
    """One row of the table. `build` and `loop` run unchanged on the ranks and in the oracle."""

    build: Callable  # () -> model, under a fixed seed
    batch: Callable  # (generator, step, rank) -> keyword arguments of the model
    loop: Callable = train  # (Run) -> None
    optimizer: Callable = adamw
    world: int = 2
    replicas: int = 1  # above 1, hybrid sharding
    param_dtype: torch.dtype | None = None  # of the mixed-precision policy
    fsdp_kwargs: Callable = dict  # () -> more of FSDP2's keywords
    options: dict = field(default_factory=dict)  # `config` and `is_lora`
    start: str = "same"  # or "own seed", or "meta" on all ranks but the first
    tolerance: float = 2e-4  # as a share of the oracle's own update
    needs: dict = field(default_factory=dict)  # package -> its least version
    slow: bool = False
    ordered: bool = True  # False if the model reorders its own parameters as it runs


def _move_tied_views(model):
    """`Module.to` would give each of two parameters on one storage a copy of its own."""
    views = defaultdict(list)
    for param in model.parameters():
        views[param.data_ptr()].append(param)
    for first, *others in views.values():
        for param in others if first.device != device() else ():
            first.data = first.data.to(device())
            param.data = first.data.as_strided(param.shape, param.stride())


class Engine:
    """No sharding. Subclasses say how one way of sharding does each of these things."""

    timeout = 30  # seconds that a rank waits for another

    def shard(self, model, scenario):
        _move_tied_views(model)
        return model.to(device())

    def weights(self, model):
        return {name: self.whole(param) for name, param in model.named_parameters()}

    def whole(self, param):
        full = tensors.full_tensor(param) if tensors.is_dtensor(param) else param.data.clone()
        full = full.as_subclass(torch.Tensor).cpu()
        return full.view(torch.uint8) if tensors.is_packed(param) else full

    def clip(self, model, max_norm):
        return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)

    def no_sync(self, model):
        return contextlib.nullcontext()

    def call(self, model, name, *args, **kwargs):
        return getattr(model, name)(*args, **kwargs)


class Fsdp2(Engine):
    def __init__(self, apply=fsdpfix.apply_fsdp2, **options):
        self.apply = functools.partial(apply, **options)

    def shard(self, model, scenario):
        from torch.distributed.device_mesh import init_device_mesh

        shape, names = (scenario.replicas, scenario.world // scenario.replicas), ("dp", "fsdp")
        first = int(scenario.replicas == 1)
        kwargs = {
            "mesh": init_device_mesh(device().type, shape[first:], mesh_dim_names=names[first:])
        }
        if scenario.param_dtype:
            kwargs["mp_policy"] = fsdp2.api().MixedPrecisionPolicy(
                scenario.param_dtype, torch.float32
            )
        state = model.state_dict() if scenario.start == "meta" else None
        self.apply(model, {**kwargs, **scenario.fsdp_kwargs()}, **scenario.options)
        if state is not None:
            _load_from_first_rank(model, state)
        return model

    def clip(self, model, max_norm):
        return fsdpfix.clip_grad_norm_(model.parameters(), max_norm)

    @contextlib.contextmanager
    def no_sync(self, model):
        model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            model.set_requires_gradient_sync(True)


def _load_from_first_rank(model, state):
    """verl's order of calls."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    model.to(device()) if dist.get_rank() == 0 else model.to_empty(device=device())
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state if dist.get_rank() == 0 else {}, options=options)
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)


class Run:
    """What a loop is given. `ranks` is this rank alone, or in the oracle all of them."""

    def __init__(self, scenario, engine, rank=None):
        self.scenario, self.engine, self.sharded = scenario, engine, rank is not None
        self.ranks = [rank] if self.sharded else list(range(scenario.world))
        self.records = {rank: [] for rank in self.ranks}
        torch.manual_seed(rank if rank and scenario.start == "own seed" else 0)
        self.inner = scenario.build()  # the user's model, under any wrapper
        if rank and scenario.start == "meta":
            tied = dict(self.inner.named_parameters())
            for param in tied.values():
                empty = torch.nn.Parameter(param.to("meta"), param.requires_grad)
                torch.utils.swap_tensors(param, empty)
        self.start = None if self.sharded else Engine().weights(self.inner)
        self.model = engine.shard(self.inner, scenario)

    def optimizer(self):
        return self.scenario.optimizer([p for p in self.model.parameters() if p.requires_grad])

    def batch(self, step, rank):
        generator = torch.Generator().manual_seed(1000 * step + rank)
        batch = self.scenario.batch(generator, step, rank)
        return {k: v.to(device()) if torch.is_tensor(v) else v for k, v in batch.items()}

    def forward(self, step, rank):
        batch, dtype = self.batch(step, rank), self.scenario.param_dtype
        if self.sharded or dtype is None:
            return self.model(**batch)

        def cast(value):
            floating = torch.is_tensor(value) and value.is_floating_point()
            return value.to(dtype) if floating and not tensors.is_packed(value) else value

        params = {name: cast(param) for name, param in self.model.named_parameters()}
        return torch.func.functional_call(
            self.model, params, (), {k: cast(v) for k, v in batch.items()}
        )

    def loss(self, step, rank):
        output = self.forward(step, rank)
        return output if torch.is_tensor(output) else output.loss

    def backward(self, step, loss=None):
        for rank in self.ranks:
            ((loss or self.loss)(step, rank) / len(self.ranks)).backward()

    def step(self, optimizer, step, loss=None):
        self.backward(step, loss)
        optimizer.step()
        optimizer.zero_grad()

    def record(self, rank, value):
        """Keep a value that this rank must agree on with the oracle."""
        self.records[rank].append(value.detach().float().cpu())

    def finish(self):
        self.scenario.loop(self)
        return self.start, self.engine.weights(self.model), self.records


_ORACLES = {}


def distance(scenario, engine, timeout=30, backend=BACKEND):
    """The worst tensor's distance from the oracle, as a share of the oracle's update; its name."""
    key = id(scenario), backend
    if key not in _ORACLES:
        alone = run_alone(lambda: Run(scenario, Engine()).finish(), backend=backend)
        _ORACLES[key] = scenario, alone
    start, expected, records = _ORACLES[key][1]
    results = run_ranks(
        lambda r: Run(scenario, engine, r).finish(),
        scenario.world,
        timeout=timeout,
        backend=backend,
    )

    def gap(a, b):
        return (a.double() - b.double()).norm().nan_to_num(torch.inf).item()

    updates = {n: gap(w, start.get(n, 0 * w)) for n, w in expected.items() if w.is_floating_point()}
    moved = max(update for name, update in updates.items() if name in start)
    assert 0 < moved < torch.inf, "the oracle did not train"
    gaps = {}
    for rank, (_, weights, recorded) in enumerate(results):
        assert list(weights) == list(expected) or not scenario.ordered
        for name, want in expected.items():
            assert (weights[name].dtype, weights[name].shape) == (want.dtype, want.shape), name
            scale = max(updates.get(name, 0), 0.05 * moved)
            gaps[f"{name} on rank {rank}"] = gap(weights[name], want) / scale
        for index, (got, want) in enumerate(zip(recorded[rank], records[rank], strict=True)):
            assert got.shape == want.shape
            gaps[f"record {index} on rank {rank}"] = gap(got, want) / max(gap(want, 0 * want), 1e-9)
    worst = max(gaps, key=gaps.get)
    return gaps[worst], worst


def assert_equals_oracle(scenario, engine, backend=BACKEND):
    share, name = distance(scenario, engine, engine.timeout, backend)
    assert share <= scenario.tolerance, f"{name} is off by {share:.2g} of the oracle's update"
