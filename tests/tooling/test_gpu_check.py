"""`scripts/check-gpu.sh` on the simulated device: it passes, and each of its parts can fail."""

import os
import pkgutil
import subprocess
import sys
import textwrap
from pathlib import Path

import gpu_check.__main__ as command
import pytest
import torch
from gpu_check import launch
from gpu_check.results import FAILED, MEASURED, NOT_RUN, PASSED, CannotRun, Failed, Result
from gpu_check.table import CHECKS, PROBE, Check, Group
from harness import needs_bitsandbytes, needs_simulated, run_alone, run_ranks, simulated
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fsdpfix
from fsdpfix.compat import tensors

BY_NAME = {check.name: check for check in CHECKS}


def on_the_simulated_device(test):
    return pytest.mark.slow(needs_simulated(test))


def run_command(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "gpu_check", *arguments],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), **environment},
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


@on_the_simulated_device
@needs_bitsandbytes
@pytest.mark.extra
def test_every_check_passes():
    simulated.build()
    status, printed = run_command("--device", "sim", "--seconds", "1500")
    verdict = "Verdict: PASS on the simulated device, not on a GPU (7 passed, 1 measured)\n"
    assert (status, printed.endswith(verdict)) == (0, True), printed


@pytest.mark.slow
def test_with_no_gpu_it_says_so(tmp_path):
    status, printed = run_command(CUDA_VISIBLE_DEVICES="", TMPDIR=str(tmp_path))
    assert status == 3 and "no GPU" in printed and "Verdict: INCOMPLETE (1 not run)" in printed


# The verdict.


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """Run the command as if the checks that are named had ended so, and the rest had passed."""

    def run(*arguments, **ends):
        def run_check(check, device, seconds, folder):
            status = ends.get(check.name, PASSED if check.has_limit else MEASURED)
            return status and Result(status, "")

        monkeypatch.setattr(command, "run_check", run_check)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        return command.main(arguments)

    return run


@pytest.mark.parametrize(
    ("arguments", "ends", "status", "verdict"),
    [
        ([], {}, 0, "PASS (7 passed, 1 measured)"),
        ([], {"peak": FAILED}, 1, "FAIL (1 failed, 6 passed, 1 measured)"),
        ([], {"peak": None}, 1, "FAIL (1 failed, 6 passed, 1 measured)"),  # a hang
        ([], {"peak": NOT_RUN}, 3, "INCOMPLETE (1 not run, 6 passed, 1 measured)"),
        ([], {"peak": NOT_RUN, "time": FAILED}, 1, "FAIL (1 not run, 6 passed, 1 failed)"),
        ([], {PROBE.name: NOT_RUN}, 3, "INCOMPLETE (1 not run)"),
        (["--only", "bf16"], {}, 0, "PASS (1 passed, 7 left out)"),
        (["--only", "time"], {}, 3, "INCOMPLETE (1 measured, 7 left out)"),
        (["--seconds", "1e-12"], {}, 3, "INCOMPLETE (1 not run)"),
    ],
)
def test_the_exit_status_follows_the_verdict(pretend, capsys, arguments, ends, status, verdict):
    assert pretend(*arguments, **ends) == status
    assert capsys.readouterr().out.endswith(f"Verdict: {verdict}\n")


# The ranks.

ENDINGS = """
    import os, time
    import torch, torch.distributed as dist
    from gpu_check.results import CannotRun

    def raises(device):
        if dist.get_rank() == 1:
            raise ValueError("the cause")
        time.sleep(600)

    def dies(device):
        os._exit(0)

    def cannot(device):
        raise CannotRun("the reason")

    def races(device):
        tensor = torch.zeros(8, device=device.where)
        with device.api.stream(device.api.Stream()):
            tensor.add_(1)
        return "fine"
"""


@on_the_simulated_device
@pytest.mark.parametrize(
    ("name", "group", "status", "text"),
    [
        ("raises", Group.SHARED, FAILED, "ValueError: the cause"),
        ("dies", Group.NONE, FAILED, "rank 0 died"),
        ("cannot", Group.NONE, NOT_RUN, "the reason"),
        ("races", Group.NONE, FAILED, "hazards on the device"),
    ],
)
def test_a_rank_that_ends_badly(name, group, status, text, tmp_path, monkeypatch):
    simulated.build()
    (tmp_path / "endings.py").write_text(textwrap.dedent(ENDINGS))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = launch.run_check(Check(name, f"endings:{name}", group), "sim", 300, tmp_path / "logs")
    assert result.status == status and text in result.text


@pytest.fixture
def sleepers(monkeypatch):
    """Ranks become processes that sleep. Returns each one, with the environment it was given."""
    started, start = [], subprocess.Popen

    def sleep(arguments, env, **options):
        started.append((start([sys.executable, "-c", "import time; time.sleep(60)"]), env))
        return started[-1][0]

    monkeypatch.setattr(subprocess, "Popen", sleep)
    return started


def test_ranks_that_hang_are_ended(sleepers, tmp_path):
    assert launch.run_check(BY_NAME["bf16"], "cuda", 0.1, tmp_path / "logs") is None
    assert [process.poll() is None for process, _ in sleepers] == [False, False]


@pytest.mark.parametrize(("name", "setting"), [("races", "1"), ("resident", None)])
def test_only_the_race_check_has_the_sanitizer(name, setting, sleepers, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_SANITIZER", "0")
    launch.run_check(BY_NAME[name], "cuda", 0, tmp_path / "logs")
    assert [env.get("TORCH_CUDA_SANITIZER") for _, env in sleepers] == [setting, setting]


# The checks. Each fault takes the place of `apply_fsdp2`, which it is given.


def whole_model_on_the_device(apply, model, kwargs, **options):
    return apply(model.to(simulated.device()), kwargs, **options)


def doubled_gradients(apply, model, kwargs, **options):
    def double(module, inputs, output):
        output.loss.register_hook(lambda grad: 2 * grad)

    apply(model, kwargs, **options).register_forward_hook(double)
    return model


def one_adapter_misses_the_last_step(apply, model, kwargs, **options):
    """Every gradient is right, so only the weights show this."""

    def drop_gradient(optimizer, *args):
        if optimizer.state.get(stuck, {}).get("step") == 2:
            stuck.grad = None

    apply(model, kwargs, **options)
    stuck = next(param for param in model.parameters() if param.requires_grad)
    register_optimizer_step_pre_hook(drop_gradient)
    return model


def not_pinned(apply, model, kwargs, **options):
    return apply(model, kwargs | {"offload_policy": type(kwargs["offload_policy"])(False)})


def nan_words_rewritten(apply, model, kwargs, **options):
    """As CUDA's `_foreach_copy_` does, if it is given the packed words as bf16."""
    send = tensors.all_gather_each

    def rewriting(outputs, *args):
        work = send(outputs, *args)
        for words in (output.view(torch.bfloat16) for output in outputs):
            words.masked_fill_(words.isnan(), torch.nan)
        return work

    apply(model, kwargs, **options)
    block = model.get_base_model().model.layers[1]
    block.register_forward_pre_hook(
        lambda *args: setattr(tensors, "all_gather_each", rewriting), prepend=True
    )
    block.register_forward_hook(lambda *args: setattr(tensors, "all_gather_each", send))
    return model


def never_resident(apply, model, kwargs, resident):
    return apply(model, kwargs)


def edits_unnoticed(apply, model, kwargs, **options):
    torch._C._is_cow_tensor = lambda tensor: True
    return apply(model, kwargs, **options)


def reads_without_waiting(apply, model, kwargs, **options):
    def read_on_another_stream(module, inputs, output):
        with torch.sim.stream(torch.sim.Stream()):
            output.logits.detach().sum()

    apply(model, kwargs, **options).register_forward_hook(read_on_another_stream)
    return model


def complaint_of(name, prepare, expected):
    """Run a check in forked ranks, after `prepare(device)`. Return what the first rank raised."""
    from gpu_check.devices import Simulated

    check = BY_NAME[name]
    function = pkgutil.resolve_name(check.target)

    def rank(rank=0):
        device = Simulated()
        if check.group is Group.FAKE:
            device.join(check.group)
        prepare(device)
        with pytest.raises(expected) as caught:
            function(device)
        simulated.take("race", "reuse")
        return str(caught.value)

    if check.group is Group.FAKE:
        return run_alone(rank, backend="sim")
    return run_ranks(rank, check.group.processes, backend="sim")[0]


@on_the_simulated_device
@pytest.mark.parametrize(
    ("name", "fault", "complaint"),
    [
        ("peak", whole_model_on_the_device, "apply_fsdp2 held 1."),
        ("nccl", doubled_gradients, "gradient norms are"),
        ("nccl", one_adapter_misses_the_last_step, "the adapters are off by"),
        ("offload", not_pinned, "is not in pinned memory"),
        ("bf16", doubled_gradients, "gradient norms are"),
        pytest.param("4-bit", nan_words_rewritten, "changed the bytes", marks=needs_bitsandbytes),
        ("resident", never_resident, "where the adapters need 1"),
        ("resident", edits_unnoticed, "after an edit the loss is"),
        ("races", reads_without_waiting, "streams race under fsdpfix"),
    ],
)
def test_a_check_finds_a_planted_fault(name, fault, complaint):
    def plant(device):
        real = fsdpfix.apply_fsdp2
        fsdpfix.apply_fsdp2 = lambda *args, **options: fault(real, *args, **options)

    assert complaint in complaint_of(name, plant, Failed)


@on_the_simulated_device
@pytest.mark.parametrize(
    ("name", "method", "answer", "reason"),
    [
        ("races", "races_in", False, "missed a planted race"),
        ("races", "races_in", True, "objects to plain FSDP2 too"),
        ("peak", "peak_during", 0, "no yardstick"),
        ("bf16", "has_bf16", False, "no bf16"),
    ],
)
def test_a_check_whose_instrument_is_broken_does_not_pass(name, method, answer, reason):
    def spoil(device):
        setattr(device, method, lambda *args: answer)

    assert reason in complaint_of(name, spoil, CannotRun)
