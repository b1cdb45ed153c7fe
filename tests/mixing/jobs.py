"""Several adapters on one base, trained in mixed batches, and each of them alone by plain PEFT."""

import contextlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import peft
import torch
from harness import device, run_alone, run_ranks
from harness.oracle import Engine, Fsdp2, Scenario, adamw
from scenarios import models as m

import fsdpfix

BASE = "__base__"
CONFIGS = {
    "a": {"r": 4, "lora_alpha": 8, "target_modules": m.LLAMA_LINEARS},
    "b": {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"], "use_rslora": True},
    "c": {
        "r": 3,
        "lora_alpha": 3,
        "target_modules": ["v_proj", "up_proj"],
        "layers_to_transform": 2,
    },
}
# For each micro-batch, the rows of each rank. "c" is in the last block alone, "b" misses a step,
# and one rank has no adapter at all.
MIXES = [
    [["a", "b", "a"], ["c", BASE, "b"]],
    [["c", "c", "c"], ["a", "c", "a"]],
    [[BASE, BASE, BASE], ["b", "a", "c"]],
    [["b", "a", "b"], ["a", "a", "c"]],
]


def add(model, name, **options):
    """The same values in any process, whatever other adapters the model has."""
    config = peft.LoraConfig(**options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config, adapter_name=name)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    with torch.no_grad():
        for param in own(model, name).values():
            param.copy_(0.1 * torch.randn(param.shape, generator=generator))
    return model


def own(model, name):
    return {key: param for key, param in model.named_parameters() if name in key.split(".")}


def weights(model, name):
    found = own(model, name).items()
    return {key.replace("._checkpoint_wrapped_module", ""): Engine().whole(p) for key, p in found}


def activate(model, names):
    if len(names) == 1 or not any(each.modules_to_save for each in model.peft_config.values()):
        model.base_model.set_adapter(list(names))
    else:  # PEFT activates only one such adapter at a time
        model.set_requires_grad(list(names))


def rows(number, rank, names, width=6):
    """Rows differ in how many of their tokens have labels."""
    generator = torch.Generator().manual_seed(100 * number + rank)
    ids = torch.randint(3, m.VOCAB - 1, (len(names), width), generator=generator)
    counts = torch.randint(2, width + 1, (len(names), 1), generator=generator)
    labels = ids.masked_fill(torch.arange(width) >= counts, -100)
    return {"input_ids": ids.to(device()), "labels": labels.to(device()), "adapter_names": names}


@dataclass(frozen=True)
class Jobs:
    base: Callable = m.llama
    configs: dict = field(default_factory=lambda: CONFIGS)
    change: Callable = lambda model: None  # made to the sharded model alone, before sharding
    engine: Callable = Fsdp2
    sharding: Scenario = field(default_factory=lambda: Scenario(None, None))
    optimizer: Callable = adamw
    accumulate: int = 1
    tolerance: float = 2e-4  # as a share of the adapter's own update
    batch: Callable = rows

    def build(self, names=None):
        torch.manual_seed(0)
        model = self.base()
        for name in names or self.configs:
            model = add(model, name, **self.configs[name])
        activate(model, names or self.configs)
        return model.train()

    def start(self, names=None):
        """The sharded model, its engine, and an optimizer for each adapter."""
        self.change(model := self.build(names))
        model = (engine := self.engine()).shard(model, self.sharding)
        params = {name: fsdpfix.adapter_parameters(model, name) for name in model.peft_config}
        return model, engine, {name: self.optimizer(each) for name, each in params.items()}

    def steps(self):
        return [range(at, at + self.accumulate) for at in range(0, len(MIXES), self.accumulate)]

    def batches(self, step, rank):
        return [self.batch(number, rank, MIXES[number][rank % 2]) for number in step]

    def mixed(self, rank):
        model, engine, optimizers = self.start()
        history = {name: [] for name in optimizers}
        for step in self.steps():
            losses = train_step(model, optimizers, self.batches(step, rank))
            for name in history.keys() & losses.keys():
                history[name].append(losses[name])
        engine.weights(model)  # which checks that the blocks were compiled
        return {name: (weights(model, name), torch.stack(history[name])) for name in history}

    def alone(self, name):
        """A model with no other adapter sees this one's rows of every rank."""
        model = self.build([name]).to(device())
        start, history = weights(model, name), []
        optimizer = self.optimizer(params := list(own(model, name).values()))
        for step in self.steps():
            batches = [b for rank in range(self.sharding.world) for b in self.batches(step, rank)]
            picked = [
                (b, at) for b in batches for at, n in enumerate(b["adapter_names"]) if n == name
            ]
            if picked:
                keys = batches[0].keys() - {"adapter_names"}
                loss = model(**{k: torch.stack([b[k][at] for b, at in picked]) for k in keys}).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(params, MAX_NORM)
                optimizer.step()
                optimizer.zero_grad()
                history.append(loss.detach().cpu())
        return start, weights(model, name), torch.stack(history)

    def assert_each_equals_itself_alone(self):
        expected = run_alone(lambda: {name: self.alone(name) for name in self.configs})
        for result in run_ranks(self.mixed, self.sharding.world, timeout=180):
            for name, (start, want, losses) in expected.items():
                assert_close(result[name][0], want, start, self.tolerance)
                torch.testing.assert_close(result[name][1], losses, rtol=self.tolerance, atol=0)


MAX_NORM = 0.5


def train_step(model, optimizers, batches):
    """The loop of the manual. Return each adapter's loss."""
    totals = {}
    for batch in batches:
        with contextlib.nullcontext() if batch is batches[-1] else model.no_sync():
            losses = fsdpfix.adapter_losses(model, batch, batches)
            sum(losses.values()).backward()
        totals = {name: totals.get(name, 0) + loss.detach().cpu() for name, loss in losses.items()}
    for name, optimizer in optimizers.items():
        params = fsdpfix.adapter_parameters(model, name)
        assert name in totals or all(param.grad is None for param in params)
        fsdpfix.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return totals


def assert_close(got, want, start, tolerance):
    assert got.keys() == want.keys()
    updates = {key: (want[key] - start[key]).norm() for key in want}
    for key, update in updates.items():
        share = (got[key] - want[key]).norm() / max(update, 0.05 * max(updates.values()))
        assert share <= tolerance, f"{key} is off by {share:.2g} of its update"
