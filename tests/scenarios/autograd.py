"""Uses of autograd beyond `loss.backward()`, and models that get around FSDP's hooks."""

import contextlib
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from harness import device
from harness.oracle import Scenario, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

from . import models as m


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def mean_loss(run, step, loss=None):
    """In one backward pass, so that a hook in the oracle sees the whole batch's gradient."""
    return sum((loss or run.loss)(step, rank) for rank in run.ranks) / len(run.ranks)


def steps(one):
    """A loop of three steps, whose gradients `one(run, step)` makes."""

    def loop(run):
        optimizer = run.optimizer()
        for step in range(3):
            one(run, step)
            optimizer.step()
            optimizer.zero_grad()

    return loop


def hook_all(model):
    """No rank could compute this from its own gradient, or from its own shard."""
    for param in trained(model):
        param.register_hook(lambda grad: (grad - grad.mean(0)).clamp(-0.004, 0.004))
    return model


def hooks_after_sharding(run):
    hook_all(run.model)
    steps(lambda run, step: [mean_loss(run, step + more).backward() for more in (0, 5)])(run)


def hooks_without_sync(run):
    """They run once, on the sum."""

    def one(run, step):
        if not run.sharded:
            return (mean_loss(run, step) + mean_loss(run, step + 5)).backward()
        with run.engine.no_sync(run.model):
            mean_loss(run, step).backward()
        return mean_loss(run, step + 5).backward()

    hook_all(run.model)
    steps(one)(run)


def watching_hooks(run):
    """As wandb.watch does, on one rank."""
    for param in trained(run.model) if run.ranks == [0] else ():
        param.register_hook(lambda grad: grad.abs().max().item() and None)
    steps(lambda run, step: run.backward(step))(run)


def optimizer_in_backward(run):
    optimizers = {param: run.scenario.optimizer([param]) for param in trained(run.model)}

    def hook(param):
        optimizers[param].step()
        optimizers[param].zero_grad()

    for param in optimizers:
        param.register_post_accumulate_grad_hook(hook)
    for step in range(3):
        mean_loss(run, step).backward()


def some_inputs(run, step):
    mean_loss(run, step).backward(inputs=trained(run.model)[step % 2 :: 2])


def own_gradients(run, step):
    params = trained(run.model)
    grads = torch.autograd.grad(mean_loss(run, step), params, allow_unused=True)
    assert all(param.grad is None for param in params)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


def _input_gradient(run, step, rank, by_backward=False):
    kept = []
    hook = lambda module, args, out: kept.append(out.detach().requires_grad_()) or kept[0] * 1  # noqa: E731
    with run.inner.embed.register_forward_hook(hook):
        loss = run.loss(step, rank)
    if by_backward:
        loss.backward(inputs=kept, create_graph=True)
        return loss, kept[0].grad
    return loss, torch.autograd.grad(loss, kept, create_graph=True)[0]


def input_penalty(run, step):
    def loss(step, rank):
        value, grad = _input_gradient(run, step, rank)
        return value + 50 * grad.pow(2).sum()

    run.backward(step, loss)


def two_penalties(run, step):
    """Alone, and each after the other's graph was made."""
    for rank in run.ranks:
        grads = [_input_gradient(run, step + more, rank, bool(more))[1] for more in (0, 5)]
        for grad in grads:
            (50 * grad.pow(2).sum() / len(run.ranks)).backward()


def weight_gradient_penalty(run, step):
    def loss(step, rank):
        value = run.loss(step, rank)
        grads = torch.autograd.grad(value, trained(run.model), create_graph=True, allow_unused=True)
        return value + sum(grad.pow(2).sum() for grad in grads if grad is not None)

    run.backward(step, loss)


def loss_from_a_hook(run, step):
    def loss(step, rank):
        kept = []
        hook = lambda module, args, out: kept.append(out)  # noqa: E731
        with run.inner.blocks[1].down.register_forward_hook(hook):
            run.forward(step, rank)
        return kept[0].float().pow(2).mean()

    run.backward(step, loss)


def fed_back(run, step):
    """A tensor from inside a block is the input of a second pass."""

    def loss(step, rank):
        kept = []
        with run.inner.blocks[1].down.register_forward_hook(lambda *all: kept.append(all[2])):
            run.forward(step, rank)
        with run.inner.embed.register_forward_hook(lambda *all: all[2] + kept[0]):
            batch = run.batch(step, rank)
            return (
                run.model(**batch, experts=Prefix(kept[0])) if run.sharded else run.loss(step, rank)
            )

    run.backward(step, loss)


class Prefix:
    """An argument that holds a tensor out of sight, as a key-value cache does."""

    def __init__(self, value):
        self.value = value

    def __bool__(self):
        return False


def probe_on_one_rank(run, step):
    """Its nodes are made during the model's call, and have nothing to do with the model."""
    probe, losses = nn.Linear(m.WIDTH, 1).to(device()), []
    hook = lambda *all: losses.append(probe(all[2].detach().float()).sum())  # noqa: E731
    with run.inner.blocks[1].down.register_forward_hook(hook):
        loss = mean_loss(run, step)
    if run.ranks == [0]:
        losses[0].backward()
    loss.backward()


def weight_penalty(of, alone=False):
    def one(run, step):
        penalty = sum(map(of, trained(run.model)))
        if alone:
            run.backward(step)
            penalty.backward()
        else:
            (mean_loss(run, step) + penalty).backward()

    return steps(one)


def step_without_sync(clip):
    def loop(run):
        optimizer = run.optimizer()
        with run.engine.no_sync(run.model):
            for step in range(3):
                run.backward(step), run.backward(step + 5)
                if clip:
                    run.engine.clip(run.model, 0.05)
                optimizer.step()
                optimizer.zero_grad(set_to_none=step != 1)

    return loop


def foreach_zero_grad(run):
    optimizer = torch.optim.SGD(trained(run.model), lr=0.2, foreach=True)
    for step in range(3):
        with run.engine.no_sync(run.model):
            run.backward(step + 5)
            optimizer.zero_grad(set_to_none=False)
        run.backward(step)
        optimizer.step()
        optimizer.zero_grad(set_to_none=bool(step))


def failed_micro_batch(run, step):
    """Each of three fails in turn, halfway, and is skipped. The last has sync on."""

    def fail(grad):
        raise MemoryError

    def hook(block, args, output):
        output.register_hook(fail)

    for micro in range(3):
        with contextlib.nullcontext() if micro == 2 else run.engine.no_sync(run.model):
            if micro != step:
                run.backward(step + 3 * micro)
                continue
            for rank in run.ranks:
                with run.inner.blocks[1].register_forward_hook(hook):
                    loss = run.loss(step, rank) / len(run.ranks)
                with pytest.raises(MemoryError):
                    loss.backward()


def closure_without_sync(run):
    optimizer = run.optimizer()
    with run.engine.no_sync(run.model):
        for step in range(3):
            optimizer.step(lambda step=step: run.backward(step))
            optimizer.zero_grad()


def writes_in_forward(model):
    def shrink(layer, args):  # each is a projection, so the oracle's extra calls change nothing
        layer.weight.data.clamp_(-0.12, 0.12)

    def assign(layer, args):
        layer.weight.data = layer.weight.data.clamp(-0.1, 0.1)

    @torch.no_grad()
    def in_place(layer, args):
        if layer.weight.abs().max() > 0.08:
            layer.weight.clamp_(-0.08, 0.08)

    for block, hook in zip(model.blocks, (shrink, assign, in_place), strict=True):
        for layer in block.up.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(hook)
    return model


class Carrier:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class CarriedBlock(m.Block):
    def forward(self, x, expert=None):
        return Carrier(super().forward(x.value))


class Carried(m.Plain):
    """Its blocks pass their tensor inside an object, as ShadowPEFT's do."""

    def __init__(self):
        super().__init__(CarriedBlock)

    def hidden(self, input_ids, experts=None):
        x = Carrier(self.embed(input_ids))
        for block in self.blocks:
            x = block(x)
        return x.value


class Viewed(m.Plain):
    """Its blocks return views, as a linear layer with a bias does, and it changes them in place."""

    def __init__(self, block=m.Block):
        super().__init__(block)
        for each in self.blocks:
            each.register_forward_hook(lambda block, args, output: output.view(output.shape))

    def run(self, x, experts):
        for index, block in enumerate(self.blocks):
            x = block(x, experts and experts[index])
            x[:, 1:] *= 0.5
        return x

    def hidden(self, input_ids, experts=None):
        return self.run(self.embed(input_ids), experts)


class ViewedAndRecomputed(Viewed):
    def hidden(self, input_ids, experts=None):
        x = self.embed(input_ids).requires_grad_()
        return checkpoint(self.run, x, experts, use_reentrant=True)


class Freezes(m.Plain):
    """Some of its runs are frozen, as a critic is for the actor's loss."""

    frozen, held = (), None

    def forward(self, input_ids, labels, experts=None):
        losses = []
        for at, is_frozen in enumerate(self.frozen):
            params = self.held or trained(self) if is_frozen else []
            for param in params:
                param.requires_grad_(False)
            losses.append(super().forward(input_ids.roll(at, 1), labels, experts))
            for param in params:
                param.requires_grad_()
        return sum(losses)


def freezing(holds):
    """The list of parameters is from before the pass if it `holds` one."""

    def one(run, step):
        model = next(each for each in run.model.modules() if isinstance(each, Freezes))
        model.frozen = [(True, False), (False, True), (True, False, True)][step]
        model.held = trained(model) if holds else None
        mean_loss(run, step).backward()

    return use(steps(one), cls=Freezes)


class FreezesAnywhere(m.Plain):
    """Between two runs of the blocks, and inside each block, it freezes or unfreezes some of its
    adapters, through any list of them. All are trainable again when it returns."""

    draws = random.Random(0)

    def __init__(self, block=m.Block):
        super().__init__(block)
        for each in self.blocks:
            each.down.register_forward_pre_hook(self.toggle)

    def adapters(self):
        return [param for name, param in self.named_parameters() if "lora_" in name]

    def toggle(self, *unused):
        params = self.program.choice([*self.lists, self.adapters()])
        if self.program.random() < 0.3:
            params = [param for param in params if param.requires_grad]
        flag = self.program.random() < 0.6
        for param in params[self.program.randrange(2) :: self.program.randrange(1, 3)]:
            if self.program.random() < 0.5:
                param.requires_grad = flag
            else:
                param.requires_grad_(flag)

    def forward(self, input_ids, labels, experts=None):
        self.program, losses = random.Random(self.seed), []
        for shift in range(2):
            self.toggle()
            losses.append(super().forward(input_ids.roll(shift, 1), labels, experts))
        for param in self.program.choice([*self.lists, self.adapters()]):
            param.requires_grad_()
        return sum(losses)


def listed_before_sharding(model):
    model.base_model.model.early = trained(model)
    return model


def freeze_anywhere(run, step):
    model = next(each for each in run.model.modules() if isinstance(each, FreezesAnywhere))
    model.seed, model.lists = model.draws.random(), [model.early, model.adapters()]
    if (loss := mean_loss(run, step)).requires_grad:  # by chance, all may have been frozen
        loss.backward()


class Relists(m.Plain):
    """It finds its parameters again to unfreeze them, and so gets other tensors than it froze."""

    def unfreeze(self, names):
        for name in names:
            self.get_parameter(name).requires_grad_()

    def freeze(self):
        names = [name for name, param in self.named_parameters() if param.requires_grad]
        self.requires_grad_(False)
        return names

    def forward(self, input_ids, labels, experts=None):
        names = self.freeze()
        with torch.no_grad():
            reference = self.logits(self.hidden(input_ids, experts))
        self.unfreeze(names)
        x = self.embed(input_ids)
        self.freeze()
        for index, block in enumerate(self.blocks):
            x = block(x, experts and experts[index])
        self.unfreeze(names)
        other = super().forward(input_ids, labels, experts)
        return other + (self.logits(x) - reference.flip(1)).square().mean()


class Stock(nn.Module):
    """One of torch's own sequence models."""

    def __init__(self, body):
        super().__init__()
        self.embed, self.body = nn.Embedding(m.VOCAB, 8), body

    def forward(self, input_ids, labels):
        output = self.body(self.embed(input_ids))
        output = output[0] if isinstance(output, tuple) else output
        return SimpleNamespace(loss=output[..., 0].pow(2).mean())


def attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    return m.lora(Stock(nn.TransformerEncoder(layer, 2)), ["self_attn"])


def looking_and_merging(run, step):
    run.model.state_dict()
    if hasattr(run.inner, "merge_adapter"):
        run.model.merge_adapter()
        with torch.no_grad():
            for rank in run.ranks:
                run.record(rank, run.loss(step, rank))
        run.model.unmerge_adapter()
    run.backward(step)


def adapted(cls=m.Plain):
    return m.lora(cls(), ["up", "down"])


def use(loop, change=lambda model: model, cls=m.Plain):
    """Functions of how to build the model, so that each use can meet each other option."""
    return lambda base: replace(base, loop=loop, build=lambda: change(base.build(cls)))


ORDINARY = steps(lambda run, step: mean_loss(run, step).backward())
USES = {
    "hooks-before-sharding": use(ORDINARY, hook_all),
    "hooks-after-sharding": use(hooks_after_sharding),
    "hooks-without-sync": use(hooks_without_sync),
    "hooks-that-watch": use(watching_hooks),
    "hooks-and-grad": use(steps(own_gradients), hook_all),
    "optimizer-in-backward": use(optimizer_in_backward),
    "backward-inputs": use(steps(some_inputs)),
    "grad": use(steps(own_gradients)),
    "input-penalty": use(steps(input_penalty)),
    "two-penalties": use(steps(two_penalties)),
    "weight-gradient-penalty": use(steps(weight_gradient_penalty)),
    "loss-from-a-hook": use(steps(loss_from_a_hook)),
    "hidden-state-fed-back": use(steps(fed_back)),
    "probe-on-one-rank": use(steps(probe_on_one_rank)),
    "squares": use(weight_penalty(lambda param: 0.01 * (param - 0.1).pow(2).sum())),
    "squared-squares": use(weight_penalty(lambda param: 0.01 * param.pow(2).sum() ** 2)),
    "squares-alone": use(weight_penalty(lambda param: 0.01 * param.pow(2).sum(), alone=True)),
    "norms": use(weight_penalty(lambda param: 0.01 * param.norm())),
    "step-without-sync": use(step_without_sync(clip=False)),
    "clip-without-sync": use(step_without_sync(clip=True)),
    "foreach-zero-grad": use(foreach_zero_grad),
    "failed-micro-batch": use(steps(failed_micro_batch)),
    "closure-without-sync": use(closure_without_sync),
    "writes-in-forward": use(ORDINARY, writes_in_forward),
    "output-in-an-object": use(ORDINARY, cls=Carried),
    "output-changed-in-place": use(ORDINARY, cls=Viewed),
    "recomputed-output-changed-in-place": use(ORDINARY, cls=ViewedAndRecomputed),
    "frozen-and-listed-again": use(ORDINARY, cls=Relists),
    "frozen-anywhere": use(steps(freeze_anywhere), listed_before_sharding, FreezesAnywhere),
    "frozen-for-a-run": freezing(holds=False),
    "frozen-through-a-held-list": freezing(holds=True),
}
STOCK_LAYERS = {
    "attention": Scenario(
        attention, m.text, steps(looking_and_merging), sgd, tolerance=2e-3, ordered=False
    ),
    "lstm": Scenario(
        lambda: Stock(nn.LSTM(8, 8, 2, batch_first=True)), m.text, steps(looking_and_merging)
    ),
}
