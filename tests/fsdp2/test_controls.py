"""`FSDPModule`'s public methods, against plain `fully_shard` on the same blocks."""

import functools

import pytest
import torch
import torch.distributed as dist
from harness import count_collectives, device, needs_fsdp2, run_ranks, stock
from harness.layouts import batch, seeded
from harness.oracle import Engine
from scenarios import models as m
from scenarios.autograd import adapted, trained
from torch import nn

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

pytestmark = [needs_fsdp2, pytest.mark.device(extra="if slow")]
REPLICATED = functools.partial(fsdpfix.apply_fsdp2, replicate_adapters=True)
WAYS = {
    "sharded": (adapted, fsdpfix.apply_fsdp2),
    "replicated": (adapted, REPLICATED),
    "every-weight": (m.Plain, fsdpfix.apply_fsdp2),
}
# Each method, and the test below that judges it.
JUDGED = {
    "test_results_equal_plain_fsdp2s": """set_gradient_divide_factor set_all_reduce_hook
        set_reduce_scatter_divide_factor set_force_sum_reduction_for_comms set_is_last_backward
        set_modules_to_forward_prefetch set_modules_to_backward_prefetch set_post_optim_event
        set_reduce_scatter_max_input_buffers set_separate_reduce_scatter_group
        set_unshard_in_current_stream set_reduce_scatter_input_fn get_all_gather_copy_in_stream
        set_manual_backward_finalization finalize_backward reset_iter_state""",
    "test_all_gathers": """unshard reshard set_reshard_after_forward set_reshard_after_backward""",
    "test_a_unit_may_stay_sharded_in_backward": "set_unshard_in_backward",
    "test_reductions": "set_requires_gradient_sync set_requires_all_reduce",
    "test_custom_collectives_carry_everything_that_is_sharded": """set_custom_all_gather
        set_custom_reduce_scatter set_custom_all_reduce""",
    "test_unused_parameters_get_zeros_on_request": "set_reduce_scatter_unused_params",
    "test_kept_storage_stays_where_it_is": "set_keep_unsharded_storage",
    "test_the_roots_allocator_reaches_the_embedding_and_head": """set_symm_mem_for_comm
        set_allocate_memory_from_process_group_for_comm""",
}


def has(name):
    return pytest.mark.skipif(
        not hasattr(getattr(fsdp2.api(), "FSDPModule", None), name), reason=f"torch has no {name}"
    )


@pytest.mark.stack
def test_every_public_method_has_been_judged():
    public = {name for name in vars(fsdp2.api().FSDPModule) if not name.startswith("_")}
    assert public - set(" ".join(JUDGED.values()).split()) == set()
    assert JUDGED.keys() <= globals().keys()


def built(build, shard, replicas=1, **kwargs):
    from torch.distributed.device_mesh import init_device_mesh

    shape = (replicas, dist.get_world_size() // replicas)[replicas == 1 :]
    names = ("replicate", "shard")[replicas == 1 :]
    kwargs["mesh"] = init_device_mesh(device().type, shape, mesh_dim_names=names)
    return shard(seeded(build).to(device()), kwargs)


def loss(model, step=0):
    return model(**batch(step, dist.get_rank()))


def grads(model):
    return [None if p.grad is None else Engine().whole(p.grad) for p in trained(model)]


def units(model):
    """Those that a user of plain FSDP2 has made."""
    return [model, *model.blocks]


def on(which, name, *args):
    def call(model):
        for unit in which(model):
            getattr(unit, name)(*args)

    return call


def divide(which, name="set_gradient_divide_factor"):
    def call(model):
        on(which, "set_force_sum_reduction_for_comms", True)(model)  # gloo cannot pre-multiply
        for factor, unit in enumerate(which(model), 3):
            getattr(unit, name)(factor)

    return call


def prefetch(model):
    first, second, third = model.blocks
    first.set_modules_to_forward_prefetch([second, third])
    third.set_modules_to_backward_prefetch([second, first])


def not_the_last(model):
    model.set_is_last_backward(False)
    loss(model, 7).backward()
    model.set_is_last_backward(True)


def finalized(model):
    model.set_manual_backward_finalization(True)
    model.set_requires_gradient_sync(False)
    loss(model, 7).backward(), loss(model, 8).backward()
    model.set_requires_gradient_sync(True)
    model.finalize_backward(async_op=True).wait()
    getattr(model, "get_all_gather_copy_in_stream", list)()  # from torch 2.16
    return grads(model)


def after_the_optimizer(model):
    loss(model, 7).backward()
    model.set_post_optim_event(getattr(torch, device().type).current_stream().record_event())


def reset(model):
    loss(model, 7)
    model.reset_iter_state()


def case(name, prepare, needs=None):
    return pytest.param(prepare, id=name, marks=has(needs or name))


def setter(name, *args):
    return case(name, on(lambda model: [model], name, *args))


SUMS = "set_force_sum_reduction_for_comms"
RESULTS = [
    case("factor-on-all", divide(units), SUMS),
    case("factor-on-a-block", divide(lambda model: model.blocks[1:2]), SUMS),
    case("factor-by-its-old-name", divide(units, "set_reduce_scatter_divide_factor"), SUMS),
    case("set_all_reduce_hook", on(units, "set_all_reduce_hook", lambda flat: flat.mul_(3))),
    case(
        "hook-on-blocks",
        on(lambda model: model.blocks, "set_all_reduce_hook", lambda flat: flat.neg_()),
        "set_all_reduce_hook",
    ),
    case("set_modules_to_backward_prefetch", prefetch),
    case("set_is_last_backward", not_the_last),
    case("finalize_backward", finalized),
    case("set_post_optim_event", after_the_optimizer, SUMS),
    case("reset_iter_state", reset),
    setter("set_reduce_scatter_max_input_buffers", 2),
    setter("set_separate_reduce_scatter_group"),
    setter("set_unshard_in_current_stream", True),
    setter("set_reduce_scatter_input_fn", None),
]


@pytest.mark.slow
@pytest.mark.stack
@pytest.mark.skipif(torch.__version__ < "2.9", reason="plain FSDP2 does not average on gloo")
@pytest.mark.parametrize("prepare", RESULTS)
def test_results_equal_plain_fsdp2s(prepare):
    def result(build, shard):
        model = built(build, shard)
        if found := prepare(model):
            return found
        loss(model).backward()
        return grads(model)

    def rank(_):
        for build, shard in WAYS.values():
            torch.testing.assert_close(result(build, shard), result(build, stock.per_block))

    run_ranks(rank)


def counted(action, kind="allgather"):
    with count_collectives() as seen:
        action()
    return seen.calls[kind]


@pytest.mark.stack
@pytest.mark.parametrize("way", WAYS)
def test_all_gathers(way):
    def rank(_):
        model = built(*WAYS[way])
        blocks, ends = 3, 2 + (way == "sharded")  # the root has only adapters

        def step():
            loss(model).backward()

        def evaluate():
            with torch.no_grad():
                return loss(model)

        step(), step()
        assert counted(step) == 2 * blocks + ends

        assert counted(lambda: on(units, "unshard")(model)) == blocks + ends
        assert not any(map(tensors.is_dtensor, model.parameters()))
        assert counted(evaluate) == 0
        model.blocks[0].unshard()
        assert not any(map(tensors.is_dtensor, model.blocks[0].parameters()))
        model.blocks[0].reshard()
        assert tensors.is_dtensor(model.head.weight) and counted(evaluate) == blocks + ends

        pending = loss(model)
        model.reshard()
        assert counted(pending.backward) == blocks + ends - 1  # the embedding needs no weights

        model.set_reshard_after_backward(False)
        step()
        assert counted(step) == blocks  # only because they reshard after forward
        model.set_reshard_after_backward(True)
        step()
        assert counted(step) == 2 * blocks + ends

        if hasattr(model, "set_reshard_after_forward"):
            model.set_reshard_after_forward(False)
            assert [counted(step), counted(evaluate), counted(evaluate)] == [blocks + ends] * 2 + [
                0
            ]
            step()
            model.set_reshard_after_forward(True)
            assert counted(step) == 2 * (blocks + ends) - 1

    run_ranks(rank)


class Shift(nn.Module):
    """Its backward pass needs no weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(1, m.WIDTH), nn.Embedding(1, m.WIDTH)

    def forward(self, x, expert=None):
        return x + self.first.weight + self.second.weight


@pytest.mark.stack
@has("set_unshard_in_backward")
def test_a_unit_may_stay_sharded_in_backward():
    def rank(_):
        shard = functools.partial(
            fsdpfix.apply_fsdp2, config={"transformer_layer_cls_to_wrap": ["Shift"]}
        )
        model, expected = (built(lambda: m.Plain(Shift), shard) for _ in range(2))
        on(lambda model: model.blocks, "set_unshard_in_backward", False)(model)
        assert [counted(loss(each).backward) for each in (model, expected)] == [0, 3]
        torch.testing.assert_close(grads(model), grads(expected))

    run_ranks(rank)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_what_stays_unsharded_follows_every_edit(way):
    def run(keep):
        model = built(*WAYS[way])
        optimizer = torch.optim.SGD(trained(model), 0.5, foreach=True)
        for step in range(4):
            keep(model)
            if step == 2:
                model.blocks[1].norm.weight.data.mul_(2)
            loss(model, step).backward()
            keep(model) if step == 1 else None
            optimizer.step(), optimizer.zero_grad()
        return Engine().weights(model)

    def rank(_):
        expected = run(lambda model: None)
        torch.testing.assert_close(run(lambda m: m.set_reshard_after_backward(False)), expected)
        torch.testing.assert_close(run(lambda model: model.unshard()), expected)

    run_ranks(rank)


def test_unsharding_the_root_leaves_the_blocks_adapters_as_they_are():
    def rank(_):
        model = built(*WAYS["sharded"])
        loss(model).backward()
        model.unshard(async_op=True).wait()
        assert not tensors.is_dtensor(model.head.weight)
        model.zero_grad()
        model.reshard()
        assert grads(model) == [None] * len(trained(model))

    run_ranks(rank)


@pytest.mark.slow
def test_a_kept_unit_may_reshard_to_fewer_ranks_after_forward():
    def rank(_):
        model, expected = (built(*WAYS["sharded"], reshard_after_forward=n) for n in (2, True))
        model.set_reshard_after_backward(False)
        for each in (model, expected) * 2:
            loss(each).backward()
        torch.testing.assert_close(grads(model), grads(expected))

    run_ranks(rank, 4)


@pytest.mark.stack
@pytest.mark.parametrize("way", WAYS)
def test_no_sync_accumulates_as_in_ddp(way):
    def rank(_):
        model, expected = built(*WAYS[way]), built(*WAYS[way])
        for each in model, expected:
            loss(each).backward()
        with count_collectives() as seen, model.no_sync():
            with model.no_sync():  # leaving this one must not turn sync on
                loss(model, 1).backward()
            loss(model, 2).backward()
        assert set(seen.calls) == {"allgather"}
        with pytest.raises(ZeroDivisionError), model.no_sync():
            raise ZeroDivisionError
        loss(model, 3).backward()
        for step in 1, 2, 3:
            loss(expected, step).backward()
        torch.testing.assert_close(grads(model), grads(expected))
        with model.no_sync():  # a last micro-batch, which the optimizer's step reduces
            loss(model, 4).backward()
        loss(expected, 4).backward()
        torch.optim.SGD(trained(model), 0).step()
        torch.testing.assert_close(grads(model), grads(expected))

    run_ranks(rank)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_reductions(way):
    def accumulated(replicas, turn_off, abandon=False, last=True):
        model = built(*WAYS[way], replicas)
        with torch.no_grad():
            loss(model)  # the first pass compares the replicated parameters
        turn_off(model, False)
        if abandon:
            loss(model, 9).backward()
            torch.optim.SGD(trained(model), 1, foreach=True).zero_grad(set_to_none=False)
        with count_collectives() as seen:
            loss(model, 1).backward()
        turn_off(model, last)
        loss(model, 2).backward()
        torch.optim.SGD(trained(model), 0).step()
        return grads(model), seen.calls

    def sync(model, value):
        model.set_requires_gradient_sync(value)

    def blocks_sync(model, value):
        on(lambda model: model.blocks, "set_requires_gradient_sync", value)(model)

    def all_reduce(model, value):
        model.set_requires_all_reduce(value)

    def rank(_):
        expected, calls = accumulated(2, lambda model, value: None)
        for options in {}, {"abandon": True}, {"last": False}:
            got, halved = accumulated(2, all_reduce, **options)
            torch.testing.assert_close(got, expected)
            assert (halved["reducescatter"], halved["allreduce"]) == (calls["reducescatter"], 0)
        got, without_replicas = accumulated(1, all_reduce)
        torch.testing.assert_close(got, expected)
        assert without_replicas["reducescatter"] == calls["reducescatter"]
        for turn_off in (sync, blocks_sync)[: 1 if way == "every-weight" else 2]:
            got, none = accumulated(2, turn_off, abandon=True)
            torch.testing.assert_close(got, expected)
            assert set(none) == {"allgather"}

    run_ranks(rank, 4)


class Collective:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, *args, output_tensor=None, input_tensor=None, **kwargs):
        self.calls += 1
        tensors = [each for each in (output_tensor, input_tensor) if each is not None]
        return self.function(*tensors, *args, **kwargs)


@pytest.mark.slow
@pytest.mark.stack
@has("set_custom_all_gather")
@pytest.mark.parametrize("way", ["sharded", "every-weight"])
def test_custom_collectives_carry_everything_that_is_sharded(way):
    def rank(_):
        model = built(*WAYS[way], 2)
        gather = Collective(dist.all_gather_into_tensor)
        scatter, reduce = Collective(dist.reduce_scatter_tensor), Collective(dist.all_reduce)
        on(units, "set_custom_all_gather", gather)(model)
        trains = units if way == "every-weight" else lambda model: model.blocks
        on(trains, "set_custom_reduce_scatter", scatter)(model)
        if can_reduce := hasattr(model, "set_custom_all_reduce"):
            on(units, "set_custom_all_reduce", reduce)(model)
        with count_collectives() as seen:
            loss(model).backward()
        assert (gather.calls, scatter.calls) == (
            seen.calls["allgather"],
            seen.calls["reducescatter"],
        )
        assert reduce.calls == scatter.calls * can_reduce

    run_ranks(rank, 4)


@pytest.mark.stack
@has("set_reduce_scatter_unused_params")
@pytest.mark.parametrize("shard", [fsdpfix.apply_fsdp2, REPLICATED])
def test_unused_parameters_get_zeros_on_request(shard):
    def rank(r):
        model = built(lambda: m.lora(m.Plain(m.ExpertBlock), ["experts.0", "experts.3"]), shard)
        for wanted, count in (False, 6), (True, 12):
            model.set_reduce_scatter_unused_params(wanted)
            model(**batch(0, r), experts=[0] * 3).backward()
            assert sum(grad is not None for grad in grads(model)) == count

    run_ranks(rank)


@pytest.mark.stack
@has("set_keep_unsharded_storage")
def test_kept_storage_stays_where_it_is():
    def rank(_):
        model, expected = (built(adapted, fsdpfix.apply_fsdp2) for _ in range(2))
        model.set_keep_unsharded_storage(True)
        seen = []
        model.blocks[0].norm.register_forward_hook(lambda layer, *_: seen.append(layer.weight))
        places = set()
        for step in range(3):
            for each in model, expected:
                loss(each, step).backward()
                torch.optim.SGD(trained(each), 0.5).step()
                with fsdpfix.gathered(each):
                    pass
            places.add((seen[-1].data_ptr(), seen[-1].untyped_storage().size() > 0))
        assert [kept for _, kept in places] == [True]
        torch.testing.assert_close(grads(model), grads(expected))

    run_ranks(rank)


@pytest.mark.stack
@has("set_custom_all_gather")  # before, the allocator was only a flag
def test_the_roots_allocator_reaches_the_embedding_and_head():
    """Only NCCL can run with it, or even accept `set_symm_mem_for_comm`."""

    def kind(unit):
        return type(fsdp2.groups_of(unit)[0]._all_gather_comm)

    def rank(_):
        model = built(adapted, fsdpfix.apply_fsdp2)
        model.set_allocate_memory_from_process_group_for_comm(True)
        assert kind(model) is kind(model.embed) is kind(model.head) is not kind(model.blocks[0])

    run_ranks(rank)


class Encoder(m.Plain):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(m.WIDTH))

    def encode(self, input_ids, fail=False):
        hidden = self.hidden(input_ids) * self.scale
        if fail:
            raise MemoryError
        return hidden.pow(2).mean()


@pytest.mark.stack
@pytest.mark.parametrize("shard", [fsdpfix.apply_fsdp2, REPLICATED])
def test_a_registered_forward_method_runs_a_pass_and_may_fail(shard):
    def rank(_):
        model, twin = built(lambda: adapted(Encoder), shard), seeded(lambda: adapted(Encoder))
        fsdp2.api().register_fsdp_forward_method(model, "encode")
        ids = batch(0)["input_ids"]
        with pytest.raises(MemoryError):
            model.encode(ids, fail=True)
        for each in model, twin.to(device()):
            for _ in range(2):
                each.encode(ids).backward()
                torch.optim.SGD(trained(each), 0.5).step()
        torch.testing.assert_close(Engine().weights(model), Engine().weights(twin))

    run_ranks(rank)


@pytest.mark.stack
@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch 2.16")
@pytest.mark.parametrize("shard", [fsdpfix.apply_fsdp2, REPLICATED])
def test_the_dtype_override_is_given_the_users_own_parameters(shard):
    def rank(_):
        model, seen = seeded(adapted).to(device()), {}
        first, second = (block.up.lora_A["default"] for block in model.blocks[:2])
        exact = {first.weight, model.blocks[0].up.lora_B["default"].weight}
        for layer in first, second:
            layer.register_forward_hook(lambda layer, *_: seen.update({layer: layer.weight.dtype}))
        policy = fsdp2.api().MixedPrecisionPolicy(
            torch.bfloat16, param_dtype_override_fn=lambda p: p.dtype if p in exact else None
        )
        loss(shard(model, {"mp_policy": policy})).backward()
        assert seen == {first: torch.float32, second: torch.bfloat16}
        assert {grad.dtype for grad in grads(model)} == {torch.float32}

    run_ranks(rank)
