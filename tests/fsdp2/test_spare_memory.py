"""`resident="auto"`, and the weights that `generate` keeps, on a device of limited memory."""

import collections
import contextlib
import gc
import os
import time

import pytest
import torch
import torch.distributed as dist
from harness import count_collectives, device, needs_fsdp2, needs_simulated, run_ranks, simulated
from harness.layouts import seeded
from harness.oracle import Engine
from scenarios import models as m

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

pytestmark = needs_fsdp2
BLOCKS = 6
SLACK = 2**14  # a sixteenth of a block
SHARDED = 2 * BLOCKS + 3  # all-gathers in a step with nothing resident


def build():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "max_position_embeddings": 512}
    return seeded(lambda: m.lora(m.llama(num_hidden_layers=BLOCKS, **sizes))).to(device())


def block_bytes(model):
    return sum(param.nbytes for param in model.get_base_model().model.layers[0].parameters())


def ids(length, rank=None, rows=1):
    seed = dist.get_rank() if rank is None else rank
    values = torch.randint(1, 16, (rows, length), generator=torch.Generator().manual_seed(seed))
    return values.to(device())


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


class Job:
    def __init__(self, resident="auto", kwargs=None, **options):
        self.model = fsdpfix.apply_fsdp2(build(), kwargs, resident=resident, **options)
        self.optimizer = torch.optim.SGD(trained(self.model), 0.1)

    def step(self, *lengths):
        """One backward pass for a forward pass on each length. Return its all-gathers."""
        with count_collectives() as counts:
            sum(self.model(input_ids=ids(n), labels=ids(n)).loss for n in lengths).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return counts.calls["allgather"]


def least_memory(run):
    """What `run` needs of the device, on the rank that needs most."""
    before = simulated.used()
    simulated.peak()
    run()
    most = torch.tensor([simulated.peak()], device=device())
    dist.all_reduce(most, dist.ReduceOp.MAX)
    most = most.item()
    # Autograd's thread lets go of the last pass, and so of the model, a moment after it has ended.
    for _ in range(500):
        gc.collect()
        if simulated.used() <= before:
            return most
        time.sleep(0.01)
    raise AssertionError("the memory was not given back")


def assert_equals_one_process(job, steps):
    """`steps` has, for each step, the lengths of each rank's forward passes."""
    if simulated.is_started():
        simulated.limit(2**40)
    reference = build()
    optimizer = torch.optim.SGD(trained(reference), 0.1)
    for by_rank in steps:
        for rank, lengths in enumerate(by_rank):
            losses = (reference(input_ids=ids(n, rank), labels=ids(n, rank)).loss for n in lengths)
            (sum(losses) / len(by_rank)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for got, want in zip(trained(job.model), trained(reference), strict=True):
        torch.testing.assert_close(Engine().whole(got).cpu(), want.cpu())


@pytest.mark.stack
def test_everything_stays_where_there_is_room():
    def rank(_):
        job = Job()
        gathers = [job.step(length) for length in (8, 8, 8, 6, 9, 9, 9)]
        assert gathers[0] == gathers[4] == SHARDED  # each batch that is the largest so far
        assert gathers[2] == gathers[3] == gathers[6] == 1
        assert_equals_one_process(job, [[[n]] * 2 for n in (8, 8, 8, 6, 9, 9, 9)])

    run_ranks(rank, backend="gloo")


SHORT, LONG = [[4], [4]], [[4], [80]]
GROWTH = {
    "a longer batch on one rank": [SHORT] * 3 + [LONG] * 2 + [SHORT],
    "more forward passes": [SHORT] * 3 + [[[4] * 16] * 2] * 2 + [SHORT],
}


@needs_simulated
@pytest.mark.slow
@pytest.mark.parametrize(
    "growth", [next(iter(GROWTH)), pytest.param("more forward passes", marks=pytest.mark.extra)]
)
def test_a_job_that_only_just_fits_without_it_fits_with_it(growth):
    def run(resident):
        job = Job(resident)
        return job, [job.step(*step[dist.get_rank()]) for step in GROWTH[growth]]

    def rank(_):
        simulated.limit(least_memory(lambda: run(False)) + SLACK)
        job, gathers = run("auto")
        assert gathers[2] < gathers[0] == SHARDED
        assert_equals_one_process(job, GROWTH[growth])

    def rank_with_a_fixed_budget(_):
        simulated.limit(least_memory(lambda: run(False)) + SLACK)
        job = Job(True)
        with pytest.raises(torch.OutOfMemoryError):
            job.step(*GROWTH[growth][3][1])

    run_ranks(rank, backend="sim")
    run_ranks(rank_with_a_fixed_budget, backend="sim")


@needs_simulated
@pytest.mark.extra
def test_the_ranks_keep_what_the_fullest_has_room_for_and_give_it_back():
    def rank(index):
        needed = least_memory(lambda: Job(False).step(4))
        job = Job()
        size = block_bytes(job.model)
        simulated.limit((needed + 5.5 * size) / 0.9 if index else 2**40)
        first = [job.step(4) for _ in range(4)][-1]
        assert 1 < first < SHARDED
        others = []
        for _ in range(12):  # in all, more than the margin
            others.append(torch.empty(size // 2, dtype=torch.uint8, device=device()))
            last = job.step(4)
        assert last > first
        return first, last

    one, other = run_ranks(rank, backend="sim")
    assert one == other


@needs_simulated
@pytest.mark.extra
@pytest.mark.parametrize("between", ["purge", "reset", "failure"])
def test_what_hides_a_peak_does_not_fool_it(between):
    def run(resident):
        job = Job(resident)
        for length in 4, 4, 4, 80, 80, 80:
            if between == "purge":
                fsdpfix.purge_fsdp(job.model)
            elif between == "reset" and resident:  # as a loop that logs each step's peak does
                torch.sim.reset_peak_memory_stats()
            elif between == "failure":
                with pytest.raises(ValueError, match="exactly one"):
                    job.model(input_ids=ids(80), inputs_embeds=ids(80))
            job.step(length)

    def rank(_):
        simulated.limit(least_memory(lambda: run(False)) + SLACK)
        run("auto")

    run_ranks(rank, backend="sim")


@needs_simulated
@pytest.mark.extra
def test_another_models_larger_batch_frees_this_ones_weights():
    def run(resident):
        teacher, student = Job(resident), Job(resident)
        gathers = []
        for length in 4, 4, 4, 80, 80:
            with torch.no_grad(), count_collectives() as counts:
                teacher.model(input_ids=ids(4))
            gathers.append(counts.calls["allgather"])
            student.step(length)
        return gathers

    def rank(_):
        simulated.limit(least_memory(lambda: run(False)) + SLACK)
        gathers = run("auto")
        assert gathers[2] < gathers[0]

    run_ranks(rank, backend="sim")


class TakesBatch(torch.nn.Module):
    """Its one argument is a mapping of text and images."""

    def __init__(self):
        super().__init__()
        self.lm = build()

    def forward(self, batch):
        return self.lm(input_ids=batch["text"], labels=batch["text"]).loss + batch["images"].mean()


def longer_text_with_fewer_images(resident):
    model = fsdpfix.apply_fsdp2(TakesBatch(), resident=resident)
    for length, count in (4, 2), (4, 2), (4, 2), (80, 1):
        images = torch.ones(count, 3, 16, 16, device=device())
        model(collections.UserDict(text=ids(length), images=images)).backward()


def one_loss_from_two_models(resident):
    first, second = Job(resident).model, Job(resident).model
    for length in 4, 4, 4, 96:
        loss = first(input_ids=ids(4), labels=ids(4)).loss
        (loss + second(input_ids=ids(length), labels=ids(length)).loss).backward()


@needs_simulated
@pytest.mark.extra
@pytest.mark.parametrize("run", [longer_text_with_fewer_images, one_loss_from_two_models])
def test_growth_is_noticed_in_any_input_of_any_model(run):
    def rank(_):
        simulated.limit(least_memory(lambda: run(False)) + SLACK)
        run("auto")

    run_ranks(rank, backend="sim")


@pytest.mark.extra
def test_all_ranks_give_weights_up_between_two_backward_passes():
    def run(resident):
        first, second = Job(resident).model, Job(resident).model
        for length in 4, 4, 4, 4 + 5 * dist.get_rank():
            losses = [first(input_ids=ids(n), labels=ids(n)).loss for n in (3, 4)]
            losses[0].backward()
            with torch.no_grad():
                second(input_ids=ids(length))
            losses[1].backward()
        return [tensors.local(param.grad) for param in trained(first)]

    run_ranks(lambda _: torch.testing.assert_close(run("auto"), run(False)), backend="gloo")


@needs_simulated
@pytest.mark.extra
def test_a_batch_that_ran_out_of_memory_does_not_lower_the_budget():
    def rank(_):
        simulated.limit(4 * least_memory(lambda: Job(False).step(4)))
        job = Job()
        assert [job.step(4) for _ in range(3)][-1] == 1
        with pytest.raises(torch.OutOfMemoryError):
            job.step(500)
        gc.collect()
        assert [job.step(4) for _ in range(3)][-1] == 1

    run_ranks(rank, backend="sim")


OPTIONS = {
    "offloaded": lambda: {"kwargs": {"offload_policy": fsdp2.api().CPUOffloadPolicy()}},
    "replicated": lambda: {"replicate_adapters": True},
    "compiled": lambda: {"compile": True},
    "checkpointed": dict,
}


@needs_simulated
@pytest.mark.extra
@pytest.mark.parametrize("option", OPTIONS)
def test_it_works_with_other_options(option):
    steps = [SHORT] * 3 + [[[4, 9], [4, 4]]] + [SHORT] * 2

    def rank(index):
        simulated.limit(2**30)
        job = Job(**OPTIONS[option]())
        if option == "checkpointed":
            job.model.gradient_checkpointing_enable({"use_reentrant": False})
        for at, step in enumerate(steps):
            gathers = job.step(*step[index])
            if at == 2:
                generate(job.model, 3)
                with fsdpfix.gathered(job.model):
                    generate(job.model, 3)
        assert gathers <= 1
        assert_equals_one_process(job, steps)

    run_ranks(rank, backend="sim")


# generate


def generate(model, tokens, rows=1, prompt=4, **options):
    """The tokens, and the all-gathers that they took."""
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    with count_collectives() as counts:
        output = model.generate(
            input_ids=ids(prompt, rows=rows), do_sample=False, **lengths, **options
        )
    return output.tolist(), counts.calls["allgather"]


@contextlib.contextmanager
def generating_sharded():
    os.environ["FSDPFIX_GENERATE_SHARDED"] = "1"
    yield
    del os.environ["FSDPFIX_GENERATE_SHARDED"]


@pytest.mark.stack
@pytest.mark.parametrize("registered", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_generate_gathers_each_unit_once(registered):
    def rank(index):
        job, tokens = Job(), 3 + 2 * index
        model = job.model
        if registered:  # as Trainer does
            fsdp2.api().register_fsdp_forward_method(model, "generate")
        job.optimizer.param_groups[0]["lr"] = 0
        assert [job.step(4) for _ in range(3)][-1] == 1
        expected, _ = generate(build(), tokens)
        assert generate(model, tokens) == (expected, BLOCKS + 3)
        assert all(map(tensors.is_dtensor, model.parameters()))
        with generating_sharded() if index else contextlib.nullcontext():
            output, gathers = generate(model, tokens)
        assert output == expected and gathers > 3 * BLOCKS
        output, gathers = generate(model, tokens, synced_gpus=False)  # ranks that are not in step
        assert output == expected and gathers > 3 * BLOCKS

    run_ranks(rank, backend="gloo")


@pytest.mark.extra
def test_ranks_that_never_reshard_may_call_the_model_unequally_often():
    def rank(index):  # a rank that has finished skips the guidance's own call
        model = fsdpfix.apply_fsdp2(build(), {"reshard_after_forward": False})
        got, want = (generate(each, 3 + 2 * index, guidance_scale=2.0) for each in (model, build()))
        assert got[0] == want[0]

    run_ranks(rank, backend="gloo")


@needs_simulated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "prompt", "tokens", "options"),
    [
        (64, 1, 24, {}),
        pytest.param(64, 16, 4, {}, marks=pytest.mark.extra),
        pytest.param(1, 16, 4, {"num_beams": 24}, marks=pytest.mark.extra),
    ],
)
def test_a_call_that_only_just_fits_sharded_still_fits(rows, prompt, tokens, options):
    """The peak is the cache's at the last token, or else the prompt's."""

    def run(model):
        return generate(model, tokens, rows, prompt, **options)

    def rank(index):
        model, sharded = fsdpfix.apply_fsdp2(build()), []
        with generating_sharded():
            generate(model, 1)  # it allocates the buffers, which stay
            needed = least_memory(lambda: sharded.extend(run(model)))
        before = simulated.used()
        simulated.limit(needed + SLACK if index else 2**40)
        output, gathers = run(model)
        assert output == sharded[0] and BLOCKS + 3 < gathers < sharded[1]
        assert simulated.used() == before

    run_ranks(rank, backend="sim")
