"""Optimizers and EMAs that need whole weights: right with replicated adapters, or else refused."""

import argparse
import functools
import importlib
import logging
import pkgutil

import pytest
import torch
from harness import BACKEND, RankError, device, needs_fsdp2, run_ranks, stock
from harness.layouts import LAYOUTS, batch, lora_llama, refusal, seeded
from harness.oracle import Engine
from scenarios.autograd import trained

import fsdpfix

from .test_methods import WAYS, weights

pytestmark = [needs_fsdp2, pytest.mark.slow, pytest.mark.device(extra=True)]


def of_parameters(path, **options):
    return path, lambda cls, model: cls(trained(model), lr=1e-2, **options)


def of_model(name, *args, **options):
    return f"peft.optimizers:{name}", lambda make, model: make(model, *args, lr=1e-3, **options)


def of_own(cls, **options):
    return "torch.optim:Optimizer", lambda _, model: cls(trained(model), lr=1e-2, **options)


class Descent(torch.optim.Optimizer):
    """Its step is the gradient, over what `scale` makes of that."""

    def __init__(self, params, lr, scale):
        super().__init__(params, {"lr": lr, "scale": scale})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                param -= group["lr"] * param.grad / SCALES[group["scale"]](param.grad)


SCALES = {
    "elementwise": lambda grad: grad.abs() + 1e-2,
    "norm": lambda grad: grad.square().sum().sqrt() + 1e-2,  # a DTensor sums over the ranks
    "number": lambda grad: grad.abs().sum().item() + 1e-2,  # as Prodigy, it gets one rank's part
}


class Dithered(Descent):
    """It draws random numbers, which decide nothing but which elements wait for a step."""

    def step(self):
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            param.grad = param.grad * (torch.rand_like(param.grad) < 0.5)
        super().step()


class OfModel(Descent):
    """Its constructor takes the model, and it reports to a callback."""

    def __init__(self, model, scale, report):
        super().__init__(trained(model), 1e-2, scale)
        self.report, self.counts = report, {"steps": 0}

    def step(self):
        self.counts["steps"] += 1
        self.report(self.counts["steps"])
        super().step()


class ByName(Descent):
    """It steps only the parameters that it knows."""

    def __init__(self, model):
        super().__init__(trained(model), 1e-2, "elementwise")
        self.names = {param: name for name, param in model.named_parameters()}

    def step(self):
        if all(param in self.names for param in self.param_groups[0]["params"]):
            super().step()


class Closed(Descent):
    """It needs a closure, and may scale its step by the loss, which differs between ranks."""

    def step(self, closure):
        loss = closure()
        if self.defaults["lr"] is None:
            self.param_groups[0]["lr"] = 1e-2 * loss.item()
        super().step()


class Scheduled(torch.optim.AdamW):
    """It asks a function for each step's rate, and tells a logger."""

    def __init__(self, params, next_rate, logger):
        super().__init__(params, eps=1e-3, foreach=True)
        self.next_rate, self.logger = next_rate, logger

    def step(self):
        self.logger.debug("step")
        self.param_groups[0]["lr"] = self.next_rate()
        super().step()


class Several(torch.optim.Optimizer):
    """It steps a list of optimizers, as torchtitan's container does."""

    def __init__(self, optimizers):
        super().__init__([p for each in optimizers for p in each.param_groups[0]["params"]], {})
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


class Trusting(torch.optim.Optimizer):
    """Like Lamb, it scales by the weight's norm only in a group with decay, and only a little."""

    def __init__(self, params, weight_decay=0):
        super().__init__(params, {"lr": 1e-2, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                ratio = param.norm() / (param.grad.norm() + param.norm())
                param -= (
                    group["lr"] * param.grad * (1 + 0.1 * ratio if group["weight_decay"] else 1)
                )


class Cautious(torch.optim.SGD):
    """It drops what disagrees with the momentum, and scales up the rest by the share dropped."""

    @torch.no_grad()
    def step(self):
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
            agrees = (momentum.lerp_(param.grad, 0.1) * param.grad > 0).float()
            param -= 1e-2 * momentum * agrees / agrees.mean().clamp(min=1e-3)


class Stable(torch.optim.SGD):
    """Like StableAdamW, it clips only a gradient whose norm is far above the first step's."""

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for param in (param for param in group["params"] if param.grad is not None):
            first = self.state[param].setdefault("first", param.grad.norm())
            clipped = param.grad / (param.grad.norm() / (5 * first + 1e-8)).clamp(min=1)
            param -= group["lr"] * clipped


class Sharp(torch.optim.Optimizer):
    """As SAM does, it steps an inner optimizer with the gradient at a point nearby."""

    def __init__(self, params, inner_class):
        super().__init__(params, {})
        self.inner = inner_class(self.param_groups, 1e-2)

    @torch.no_grad()
    def step(self, closure):
        params = [param for param in self.param_groups[0]["params"] if param.grad is not None]
        norm = torch.stack([param.grad.norm() for param in params]).norm()
        torch._foreach_add_(params, moves := [param.grad * 0.5 / norm for param in params])
        self.zero_grad(), torch.enable_grad()(closure)()
        torch._foreach_sub_(params, moves)
        self.inner.step()


class Configured(torch.optim.SGD):
    """It reads its rate from the user's arguments, and clips the model's gradients."""

    def __init__(self, model, args):
        super().__init__(trained(model), args.lr)
        self.model, self.args = model, args

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.args.most)
        self.param_groups[0]["lr"] = self.args.lr / 2
        super().step()


RATES = []


def next_rate():
    RATES.append(1e-2 / (len(RATES) + 1))
    return RATES[-1]


EIGHT_BIT = {"eps": 1e-3, "min_8bit_size": 32}
OPTIMIZERS = {
    "8-bit": of_parameters("bitsandbytes.optim:AdamW8bit", **EIGHT_BIT),
    "paged": of_parameters("bitsandbytes.optim:PagedAdamW8bit", **EIGHT_BIT),
    "adafactor": of_parameters("torch.optim:Adafactor"),
    "hf-adafactor": of_parameters("transformers.optimization:Adafactor", relative_step=False),
    "muon": of_parameters("torch.optim:Muon"),
    "fused": (
        "torch.optim:AdamW",  # over the frozen shards too
        lambda cls, model: cls(model.parameters(), lr=1e-2, eps=1e-3, fused=True),
    ),
    **{f"own-{scale}": of_own(Descent, scale=scale) for scale in SCALES},
    "lora-fa": of_model("create_lorafa_optimizer"),
    "riemannian": of_model("create_riemannian_optimizer", torch.optim.AdamW, eps=1e-3),
    "lora-plus": of_model("create_loraplus_optimizer", torch.optim.SGD, loraplus_lr_ratio=16),
}
ON_SHARDS = ("muon", "fused", "lora-plus", "own-elementwise", "own-norm")


def maker(name):
    path, make = OPTIMIZERS[name]
    if (name, BACKEND) == ("lora-fa", "sim"):
        pytest.skip("the simulated device has no autocast")
    try:
        return functools.partial(make, pkgutil.resolve_name(path))
    except (ImportError, AttributeError):
        pytest.skip(f"needs {path}")


def build():
    return seeded(lora_llama).to(device())


def train(model, optimizer, ranks, steps):
    for step in steps:
        for rank in ranks:
            (model(**batch(step, rank)).loss / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


def gap(model, twin):
    return (weights(model) - weights(twin)).norm() / (weights(twin) - weights(build())).norm()


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        *((name, "replicated", "replicated") for name in OPTIMIZERS),
        *((name, "sharded", "replicated") for name in ON_SHARDS),
        *((name, "replicated", "sharded") for name in ON_SHARDS),
    ],
)
def test_trains_and_resumes(name, before, after, tmp_path):
    make = maker(name)

    def rank(r):
        twin = build()
        train(twin, make(twin), [0, 1], range(4))
        model = WAYS[before](build())
        train(model, optimizer := make(model), [r], range(2))
        fsdpfix.save_checkpoint(model, optimizer, tmp_path)
        model = WAYS[after](build())
        fsdpfix.load_checkpoint(model, optimizer := make(model), tmp_path)
        train(model, optimizer, [r], range(2, 4))
        assert gap(model, twin) < 1e-4

    run_ranks(rank)


@pytest.mark.parametrize("name", ["8-bit", "hf-adafactor", "lora-fa", "fused"])
def test_resumes_on_another_number_of_ranks(name, tmp_path):
    make = maker(name)

    def save(r):
        model = WAYS["replicated"](build())
        train(model, optimizer := make(model), [r], range(2))
        fsdpfix.save_checkpoint(model, optimizer, tmp_path)

    def resume(r):
        twin, model = build(), WAYS["replicated"](build())
        train(twin, optimizer := make(twin), [0, 1], range(2))
        train(twin, optimizer, [0, 1, 2], [2])
        fsdpfix.load_checkpoint(model, optimizer := make(model), tmp_path)
        train(model, optimizer, [r], [2])
        assert gap(model, twin) < 1e-3

    run_ranks(save)
    run_ranks(resume, 3)


@pytest.mark.parametrize(
    ("name", "way", "remedy"),
    [
        *((n, "sharded", "replicate_adapters=True") for n in OPTIMIZERS if n not in ON_SHARDS),
        *(
            (n, "fsdp1", "apply_fsdp2")
            for n in ("adafactor", "hf-adafactor", "lora-fa", "lora-plus", "own-norm", "own-number")
        ),
    ],
)
def test_is_refused_before_it_changes_anything(name, way, remedy):
    make = maker(name)

    def rank(r):
        model = WAYS[way](build())
        optimizer = make(model)
        assert remedy in refusal(train, model, optimizer, [r], [0])
        assert not optimizer.state and weights(model).equal(weights(build()))

    run_ranks(rank)


@pytest.mark.parametrize("way", ["sharded", "fsdp1"])
def test_a_random_optimizer_is_tried_too(way):
    if (way, BACKEND) == ("sharded", "sim"):
        pytest.skip("DTensor needs a Philox generator, which the simulated device lacks")

    def rank(r):
        model = WAYS[way](build())
        train(model, Dithered(trained(model), 1e-2, "elementwise"), [r], [0])
        wrong = Dithered(trained(model), 1e-2, "number")
        assert "updates a shard differently" in refusal(train, model, wrong, [r], [0])

    run_ranks(rank)


@pytest.mark.parametrize("way", ["sharded", "fsdp1"])
def test_an_optimizer_that_cannot_be_built_again_is_tried_on_a_copy(way):
    def rank(r):
        model, twin = WAYS[way](build()), build()
        for each, ranks in (model, [r]), (twin, [0, 1]):
            optimizer = OfModel(each, "elementwise", (reports := []).append)
            torch.optim.lr_scheduler.ConstantLR(optimizer)
            train(each, optimizer, ranks, range(2))
            assert reports == [1, 2]
        assert gap(model, twin) < 1e-4
        torch.optim.lr_scheduler.ConstantLR(wrong := OfModel(model, "number", print))
        assert "updates a shard differently" in refusal(train, model, wrong, [r], [0])

    run_ranks(rank)


@pytest.mark.parametrize("way", ["sharded", "fsdp1"])
def test_an_optimizer_that_cannot_be_tried_runs_only_on_the_users_word(way):
    def rank(r):
        model, twin = WAYS[way](build()), build()
        optimizer = ByName(model)
        assert "is_elementwise" in refusal(train, model, optimizer, [r], [0])
        optimizer.is_elementwise = True
        optimizer.step(), optimizer.zero_grad()  # the gradients are still there
        train(twin, ByName(twin), [0, 1], [0])
        assert gap(model, twin) < 1e-4

    run_ranks(rank)


def test_the_trial_does_not_advance_a_schedule():
    def rank(r):
        model, twin = build(), build()
        for each in model, twin:  # a scalar stays plain, so the group is mixed
            each.temperature = torch.nn.Parameter(torch.tensor(1.0, device=device()))
        fsdpfix.apply_fsdp2(model)
        for each, ranks in (model, [r]), (twin, [0, 1]):
            RATES.clear()
            train(each, Scheduled(trained(each), next_rate, logging.getLogger()), ranks, range(2))
            assert len(RATES) == 2
        del model.temperature, twin.temperature
        assert gap(model, twin) < 1e-4

    run_ranks(rank)


def test_a_container_is_judged_by_the_optimizers_in_it():
    def make(model, scale):
        first, *others = trained(model)
        return Several([torch.optim.SGD([first], 1e-2), Descent(others, 1e-2, scale)])

    def rank(r):
        model, twin = fsdpfix.apply_fsdp2(build()), build()
        train(model, make(model, "elementwise"), [r], [0])
        train(twin, make(twin, "elementwise"), [0, 1], [0])
        assert gap(model, twin) < 1e-4
        assert "Descent updates a shard" in refusal(train, model, make(model, "number"), [r], [0])

    run_ranks(rank)


class Averaged(torch.optim.Optimizer):
    """It wraps an optimizer, and keeps an average of each weight."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner
        self.averages = {p: p.detach().clone() for p in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for param in self.param_groups[0]["params"]:
            self.averages[param].lerp_(param, 0.1)


def test_a_wrapper_is_tried_around_another_optimizer():
    def rank(r):
        model, twin = WAYS["fsdp1"](build()), build()
        for each, ranks in (model, [r]), (twin, [0, 1]):
            train(each, Averaged(torch.optim.SGD(trained(each), 1e-2)), ranks, [0])
        assert gap(model, twin) < 1e-4

    run_ranks(rank)


def in_two_groups(model):
    first, *others = trained(model)
    return Trusting([{"params": [first]}, {"params": others, "weight_decay": 0.1}])


NEED_A_NORM = {
    "in a later group": in_two_groups,
    "in a spike": lambda model: Stable(trained(model), 1e-2),
    "at the group's rate": lambda model: Descent(
        [{"params": trained(model), "lr": 0.1}], 0, "norm"
    ),
    "of a mask": lambda model: Cautious(trained(model)),
    "around another optimizer": lambda model: Sharp(trained(model), torch.optim.SGD),
    "of the model": lambda model: Configured(model, argparse.Namespace(lr=0.1, most=0.1)),
}


@pytest.mark.parametrize("name", NEED_A_NORM)
def test_a_norm_is_right_on_dtensors_and_refused_on_flat_shards(name):
    def step(model, ranks):
        def backward():
            sum(model(**batch(0, rank)).loss / len(ranks) for rank in ranks).backward()

        optimizer = NEED_A_NORM[name](model)
        backward()
        optimizer.step(*[backward] * isinstance(optimizer, Sharp))
        return model

    def rank(r):
        assert gap(step(WAYS["sharded"](build()), [r]), step(build(), [0, 1])) < 1e-3
        assert "flattened slices" in refusal(step, WAYS["fsdp1"](build()), [r])

    run_ranks(rank)


def test_an_optimizer_may_need_a_closure_but_not_its_loss():
    def step(model, rate, ranks):
        def closure():
            loss = sum(model(**batch(0, rank)).loss for rank in ranks) / len(ranks)
            loss.backward()
            return loss

        Closed(trained(model), rate, "elementwise").step(closure)

    def rank(r):
        model, twin = fsdpfix.apply_fsdp2(build()), build()
        step(model, 1e-2, [r]), step(twin, 1e-2, [0, 1])
        assert gap(model, twin) < 1e-4
        assert "could not be tried" in refusal(step, model, None, [r])

    run_ranks(rank)


def test_plain_fsdp1_gives_every_matrix_of_lora_plus_one_learning_rate():
    make = maker("lora-plus")

    def rank(_):
        wrapper = torch.distributed.fsdp.FullyShardedDataParallel
        model = wrapper(build(), device_id=device(), use_orig_params=True)
        assert make(build()).param_groups[0]["params"] and not make(model).param_groups[0]["params"]

    run_ranks(rank)


def test_plain_fsdp2_steps_by_one_ranks_part_of_a_sum():
    def rank(r):
        model, twin, make = stock.per_block(build()), build(), maker("own-number")
        train(model, make(model), [r], range(2))
        train(twin, make(twin), [0, 1], range(2))
        got, want, start = (Engine().whole(trained(each)[0]) for each in (model, twin, build()))
        assert (got - want).norm() > 0.3 * (want - start).norm()

    run_ranks(rank)


def test_the_trial_of_an_optimizer_leaves_the_model_and_the_random_numbers_alone():
    def rank(r):
        model, twin = WAYS["fsdp1"](build()), build()

        def make(model):
            class Noisy(Descent):
                def step(self):
                    for param in trained(model):  # whichever parameters it was built for
                        param.grad = None if param.grad is None else param.grad * 2
                    draws.append(torch.rand(()).item())
                    super().step()

            return Noisy(trained(model), 1e-2, "elementwise")

        for each, ranks in (model, [r]), (twin, [0, 1]):
            draws = seeded(list)
            train(each, make(each), ranks, range(2))
            assert draws[-2:] == seeded(lambda: torch.rand(2)).tolist()
        assert gap(model, twin) < 1e-4

    run_ranks(rank)


@pytest.mark.parametrize("drops_empty", [False, True])
@pytest.mark.parametrize("originals", [True, False])
def test_fsdp1_refuses_weight_decay_that_was_grouped_by_ndim(originals, drops_empty):
    def make(model, decays):
        groups = [{"params": [], "weight_decay": 0.0}, {"params": [], "weight_decay": 0.1}]
        for param in trained(model):
            groups[decays(param)]["params"].append(param)
        return torch.optim.AdamW([group for group in groups if group["params"] or not drops_empty])

    def rank(r):
        model = fsdpfix.apply_fsdp1(build(), {"use_orig_params": originals})
        train(model, make(model, lambda param: True), [r], [0])  # as Trainer groups LoRA
        if drops_empty:  # no decay, on purpose
            train(model, make(model, lambda param: False), [r], [0])
        by_ndim = make(model, lambda param: param.ndim > 1)
        assert "one dimension" in refusal(train, model, by_ndim, [r], [0]) and not by_ndim.state

    run_ranks(rank)


@pytest.mark.parametrize(
    ("cls", "count"),
    [(torch.optim.Adam, lambda p: len(p.shape)), (torch.optim.SGD, lambda p: len(p.size()))],
)
def test_fsdp1_refuses_that_too_if_the_optimizer_has_no_decay_of_its_own(cls, count):
    def rank(r):
        model = fsdpfix.apply_fsdp1(build())
        if r == 0:  # as in a summary of the model
            assert all(map(count, trained(model)))
        train(model, cls([{"params": trained(model), "weight_decay": 0}], lr=1e-2), [r], [0])
        vectors = [param for param in trained(model) if count(param) < 2]
        train(model, cls(vectors, lr=1e-2), [r], [0])
        by_ndim = cls([{"params": vectors, "weight_decay": 0}], lr=1e-2)
        assert "one dimension" in refusal(train, model, by_ndim, [r], [0])
        assert torch.nn.LazyLinear(2).weight.ndim == 1

    run_ranks(rank)


def test_fsdp1_tells_trainers_two_groups_from_a_group_for_each_layer():
    def rank(r):
        model = build()
        (norm := model.base_model.model.model.norm).requires_grad_()
        model = fsdpfix.apply_fsdp1(model)
        assert all(param.ndim == 1 for param in trained(model))
        first, *others = (param for param in trained(model) if param is not norm.weight)

        def without_decay(*groups):
            return torch.optim.AdamW([{"params": each, "weight_decay": 0} for each in groups])

        train(model, without_decay([first, *others], [norm.weight]), [r], [0])
        by_layer = without_decay([first], others, [norm.weight])
        assert "one dimension" in refusal(train, model, by_layer, [r], [0])

    run_ranks(rank)


@pytest.mark.skipif(BACKEND == "sim", reason="the scaler knows no such device")
def test_fsdp1s_scaler_steps_a_fused_optimizer():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    def step(model, rank):
        scaler, optimizer = ShardedGradScaler(device().type), maker("fused")(model)
        scaler.scale(model(**batch(0, rank)).loss).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        return model

    def rank(r):
        train(twin := build(), maker("fused")(twin), [0, 1], [0])
        assert gap(step(WAYS["fsdp1"](build()), r), twin) < 1e-4

    with pytest.raises(RankError, match=r"output with shape \[\] doesn't match"):
        run_ranks(lambda r: step(LAYOUTS["fsdp1-stock-original"](build()), r))
    run_ranks(rank)


@pytest.mark.skipif(BACKEND != "gloo", reason="a scaler for the CPU")
def test_a_plain_scaler_skips_on_every_rank_under_fsdp1():
    def scale_after_an_overflow_on_one_rank(shard, rank):
        model, scaler = shard(build().requires_grad_()), torch.amp.GradScaler("cpu", init_scale=256)
        optimizer = maker("fused")(model)
        scaler.scale(model(**batch(0, rank)).loss).backward()
        grads = [param.grad for param in model.parameters() if param.grad is not None]
        if rank == 1:
            next(grad for grad in grads if grad.numel())[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    for shard, scales in (LAYOUTS["fsdp1-stock-original"], [256, 128]), (WAYS["fsdp1"], [128, 128]):
        assert run_ranks(functools.partial(scale_after_an_overflow_on_one_rank, shard)) == scales


def test_lbfgs_searches_by_the_mean_loss():
    def step(model, ranks):
        optimizer = torch.optim.LBFGS(trained(model), max_iter=2, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = sum(model(**batch(0, rank)).loss for rank in ranks) / len(ranks)
            loss.backward()
            return loss.detach()

        optimizer.step(closure)
        return model

    def rank(r):
        assert gap(step(WAYS["replicated"](build()), [r]), step(build(), [0, 1])) < 1e-3
        assert "replicate_adapters=True" in refusal(step, WAYS["sharded"](build()), [r])

    run_ranks(rank)


@pytest.mark.parametrize("way", ["sharded", "replicated"])
def test_diffusers_ema(way):
    pytest.importorskip("diffusers")
    ema_model = importlib.import_module("diffusers.training_utils").EMAModel

    def averaged(model, ranks):
        ema, optimizer = ema_model(model.parameters(), foreach=True), maker("fused")(model)
        for step in range(4):
            train(model, optimizer, ranks, [step])
            ema.step(model.parameters())
            ema.store(model.parameters()), ema.copy_to(model.parameters())
            with torch.no_grad():
                logits = model(**batch(9)).logits
            ema.restore(model.parameters())
        return logits, Engine().weights(model)

    def rank(r):
        model = WAYS[way](build(), resident=True)
        torch.testing.assert_close(averaged(model, [r]), averaged(build(), [0, 1]))

    run_ranks(rank)
