"""Each fault that is planted on the simulated device fails, and its cure passes."""

import threading

import pytest
import torch
import torch.distributed as dist
from harness import RankError, device, needs_simulated, ranks, run_alone, run_ranks, simulated
from harness.fsdp1 import ByPolicy
from harness.oracle import Fsdp2, assert_equals_oracle
from scenarios import TABLE

pytestmark = needs_simulated


def on_device(function, world=1):
    return run_ranks(function, world, backend="sim")


def ones(count=4):
    return torch.ones(count, device=device())


def side_stream():
    """A stream that follows all that is queued so far."""
    side = torch.sim.Stream()
    side.wait_stream(torch.sim.current_stream())
    return side


def read(tensor):
    return tensor + 1


def write(tensor):
    return tensor.add_(1)


WAITS = {
    "stream": lambda side: torch.sim.current_stream().wait_stream(side),
    "event": lambda side: torch.sim.current_stream().wait_event(side.record_event()),
    "host": lambda side: side.synchronize(),
}


def on_two_streams(first, second, wait=lambda side: None):
    def rank(_):
        tensor, side = ones(), side_stream()
        with torch.sim.stream(side):
            first(tensor)
        wait(side)
        second(tensor)
        return tensor.tolist()

    return on_device(rank)[0]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (write, read, "aten::add on stream 0 is not ordered after the write by .* on stream 1"),
        (read, write, "on stream 0 writes before the read by aten::add on stream 1"),
        (write, torch.Tensor.zero_, "aten::fill_ on stream 0 is not ordered after the write"),
        (dist.all_reduce, read, "not ordered after the write by c10d::allreduce_ on stream 1"),
    ],
    ids=["write-read", "read-write", "write-fill", "collective-read"],
)
def test_a_race_fails(first, second, words):
    with pytest.raises(RankError, match=rf"race: .*{words}.*, at test_simulated_device\.py:"):
        on_two_streams(first, second)


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_cures_the_race(wait):
    assert on_two_streams(write, write, WAITS[wait]) == [3] * 4


def test_two_reads_do_not_race():
    assert on_two_streams(read, read) == [1] * 4


def free_while_in_use(cure):
    def rank(_):
        tensor, side = ones(), side_stream()
        with torch.sim.stream(side):
            read(tensor)
        cure(tensor, side)
        del tensor
        return ones().tolist()

    return on_device(rank)[0]


def test_an_early_reuse_fails():
    with pytest.raises(RankError, match="reuse: stream 0 may reuse memory before aten::add"):
        free_while_in_use(lambda tensor, side: None)


@pytest.mark.parametrize(
    "cure",
    [torch.Tensor.record_stream, lambda tensor, side: WAITS["stream"](side)],
    ids=["record_stream", "wait"],
)
def test_record_stream_or_a_wait_cures_the_reuse(cure):
    assert free_while_in_use(cure) == [1] * 4


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: dist.all_reduce(torch.ones(4)), "No backend type associated with device type cpu"),
        (lambda: dist.all_gather([ones(), ones()], torch.ones(4)), "must be on the device"),
        (lambda: ones() + torch.ones(4), "same device"),
    ],
    ids=["collective", "collective-input", "kernel"],
)
def test_a_cpu_tensor_fails(mistake, words):
    with pytest.raises(RankError, match=words):
        on_device(lambda _: mistake(), world=2)


class Fsdp2WithoutAWait(Fsdp2):
    """The compute stream copies the weights out without waiting for their all-gather."""

    def shard(self, model, scenario):
        from fsdpfix.fsdp2.all_gather import AllGather

        AllGather.wait = lambda self: None
        return super().shard(model, scenario)


class Fsdp1WithoutAWait(ByPolicy):
    """The compute stream never waits for the stream that gathers."""

    def shard(self, model, scenario):
        from torch.distributed.fsdp import _runtime_utils as runtime

        unshard, elsewhere = runtime._unshard, torch.sim.Stream()

        def unawaited(state, handle, stream, *args):
            elsewhere.wait_stream(stream)
            unshard(state, handle, elsewhere, *args)

        runtime._unshard = unawaited
        return super().shard(model, scenario)


@pytest.mark.parametrize(
    ("whole", "broken"), [(Fsdp2, Fsdp2WithoutAWait), (ByPolicy, Fsdp1WithoutAWait)]
)
def test_fsdp_fails_with_one_wait_taken_out(whole, broken):
    """The weights come out right either way, as they often would on a GPU."""
    assert_equals_oracle(TABLE["plain"], whole(), backend="sim")
    with pytest.raises(RankError, match=r"race: .* after the write by c10d::_allgather_base_"):
        assert_equals_oracle(TABLE["plain"], broken(), backend="sim")


def test_bytes_are_counted():
    def rank(_):
        kept, dropped = ones(100), ones(1000)
        del dropped
        return simulated.used() - kept.nbytes, simulated.peak(), simulated.peak()

    assert on_device(rank) == [(0, 4400, 400)]


def test_host_syncs_and_collectives_are_logged():
    def rank(_):
        tensor = torch.ones(4).pin_memory().to(device(), non_blocking=True)
        with torch.sim.stream(side := side_stream()):
            dist.all_reduce(tensor)
        WAITS["stream"](side)
        assert tensor.sum().item() == 8
        with pytest.raises(ValueError, match="races"):
            simulated.take("races")
        return [event[:2] for event in simulated.take("comm", "sync")], simulated.take("sync")

    expected = [("comm", "c10d::allreduce_@1 16"), ("sync", "aten::_local_scalar_dense")]
    assert on_device(rank, world=2) == [(expected, [])] * 2


def test_backward_runs_on_its_own_thread_even_if_one_ran_before_the_device_started():
    def thread_of_backward(where):
        seen, tensor = [], torch.ones(1, device=where, requires_grad=True)
        tensor.register_hook(lambda grad: seen.append(threading.get_ident()))
        tensor.sum().backward()
        return seen[0]

    def check():
        before = thread_of_backward("cpu")
        simulated.start()
        return before, thread_of_backward(simulated.device()), threading.get_ident()

    on_cpu, on_sim, main = run_alone(check, backend="gloo")
    assert on_cpu == main != on_sim


@pytest.mark.parametrize("required", [False, True])
def test_without_a_compiler_tests_skip_unless_the_device_is_required(required, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(ranks, "DEVICE_REQUIRED", required)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="compiler") as caught:
        on_device(lambda rank: rank)
    assert caught.type is (pytest.fail if required else pytest.skip).Exception
