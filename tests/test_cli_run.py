"""`fsdpfix run`, and the file that it has every Python process start with."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fsdpfix.cli import main
from fsdpfix.hosts import run

BOOT = run._BOOT
SOURCE = str(Path(BOOT).parents[2])
# A host that is half imported when its own `import torch` ends.
HOST = "import torch\ndef purge_fsdp(model): ...\n"
IS_PATCHED = """
import sys
from audiocraft.optim.fsdp import purge_fsdp
assert purge_fsdp.__module__.startswith("fsdpfix"), "not patched"
assert not sys.modules["torch"].cuda.is_initialized()
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def booted(script, *path, flags=()):
    """Python as under `fsdpfix run`, without the seconds that the command takes to import torch."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([BOOT, *map(str, path)])}
    command = [sys.executable, *flags, "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def start(*arguments, **variables):
    """`main` in a fork, which exec replaces. Return the exit status, or minus the signal."""
    if not (child := os.fork()):
        try:
            for name, value in variables.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})
            os._exit(main(["run", *map(str, arguments)]))
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_the_status_and_the_signals_are_the_commands():
    assert start("--", "sh", "-c", "exit 7") == 7
    assert start("sh", "-c", "kill -TERM $$") == -signal.SIGTERM
    assert start("sh", "-c", "kill -PIPE $$") == -signal.SIGPIPE


def test_arguments_stay_text(tmp_path):
    words = ["--", "--resident", "-h", "", "a b", "$HOME", "*", "1e3", "@x", "--"]
    script = f"import json, sys; json.dump(sys.argv[1:], open({str(tmp_path / 'out')!r}, 'w'))"
    assert start("--resident", "--", sys.executable, "-c", script, *words) == 0
    assert json.loads((tmp_path / "out").read_text()) == words


@pytest.mark.parametrize(
    ("flags", "variables", "want"),
    [
        ([], {"PYTHONPATH": None}, f"{BOOT},,"),
        (["--resident"], {"PYTHONPATH": ""}, f"{BOOT},true,"),
        (
            ["--resident", "8GiB", "--replicate-adapters"],
            {"PYTHONPATH": "a"},
            f"{BOOT}:a,8GiB,true",
        ),
        ([], {"PYTHONPATH": f"a:{BOOT}", "FSDPFIX_RESIDENT": "1GB"}, f"{BOOT}:a,1GB,"),  # nested
    ],
)
def test_the_environment(flags, variables, want):
    script = 'test "$PYTHONPATH,$FSDPFIX_RESIDENT,$FSDPFIX_REPLICATE_ADAPTERS" = "$0"'
    assert start(*flags, "--", "sh", "-c", script, want, **variables) == 0


@pytest.mark.parametrize("mode", [[], ["reduce-overhead"]])
def test_compile(mode):
    script = 'test "$FSDPFIX_COMPILE" = "$0"'
    assert start("--compile", *mode, "--", "sh", "-c", script, *mode or ["true"]) == 0
    assert start("--compile", "touch", "file") == 2


def test_what_cannot_start(tmp_path):
    touch = ["touch", tmp_path / "started"]
    assert start("--resident", "lots", "--", *touch) == start("--resident", *touch) == 2
    assert start("--residnet", "--", *touch) == start("--") == start() == 2
    assert start(*touch, FSDPFIX_REPLICATE_ADAPTERS="some") == 2
    assert not touch[1].exists()
    assert start("--", tmp_path / "missing") == 127 and start("--", tmp_path) == 126


@pytest.mark.parametrize("has_own", [False, True])
def test_a_process_without_torch_is_as_it_would_be(tmp_path, has_own):
    write(tmp_path, {"sitecustomize.py": "print('mine')"} if has_own else {})
    script = "import sys; print(sys.path, sorted(sys.modules), sys.modules.get('sitecustomize'))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    want = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    got = booted(script, tmp_path)
    assert (got.stdout, got.stderr) == (want, "") and want.startswith("mine") == has_own


def test_looking_for_torch_does_not_patch_or_use_up_the_hook(tmp_path):
    write(tmp_path, {"torch.py": "", "fsdpfix.py": "import torch\ndef patch(): print('patch')"})
    script = """
import importlib.util, sys
assert importlib.util.find_spec("torch").loader.get_filename().endswith("torch.py")
assert "fsdpfix" not in sys.modules
import torch, fsdpfix
assert type(torch.__loader__).__name__ == "SourceFileLoader"
"""
    done = booted(script, tmp_path)
    assert (done.stdout, done.stderr) == ("patch\n", "")


def test_a_script_that_sets_its_own_path_is_patched_too(tmp_path, capfd):
    write(tmp_path, {"torch.py": "", "fsdpfix.py": "def patch(): print('patch')"})
    script = f'PYTHONPATH="{tmp_path}" "$0" -c "import torch"'
    assert start("--", "sh", "-c", script, sys.executable) == 0
    assert capfd.readouterr() == ("patch\n", "")


def test_a_python_without_the_start_up_file_says_so(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [SOURCE])
    monkeypatch.setattr(os, "execvpe", lambda *unused: None)
    main(["run", "--", "true"])
    assert "its own PYTHONPATH goes without the patch" in capsys.readouterr().err


def test_a_python_without_fsdpfix_says_so_and_goes_on(tmp_path):
    write(tmp_path, {"torch.py": ""})
    script = "import sys; sys.modules['fsdpfix'] = None; import torch; print('on')"
    done = booted(script, tmp_path)
    assert done.stdout == "on\n" and done.stderr.count("goes on without the patch") == 1


@pytest.mark.parametrize(
    "first",
    [
        pytest.param("", marks=pytest.mark.slow, id="the host"),
        *(
            pytest.param(line, marks=pytest.mark.extra)
            for line in (
                "import fsdpfix",
                "import torch",
                "from torch.distributed.fsdp import FullyShardedDataParallel",
                "from fsdpfix.hosts import patch",
                "import fsdpfix.auto",
            )
        ),
    ],
)
def test_the_patch_is_on_whatever_is_imported_first(tmp_path, first):
    write(tmp_path, {"audiocraft/__init__.py": "", "audiocraft/optim/fsdp.py": HOST})
    done = booted(first + IS_PATCHED, tmp_path, SOURCE)
    assert done.returncode == 0 and "fsdpfix" not in done.stderr, done.stderr


@pytest.mark.extra
@pytest.mark.parametrize("first", ["accelerate", "peft", "transformers.trainer"])
def test_real_hosts_are_patched_and_the_script_has_the_last_word(first):
    if not all(map(importlib.util.find_spec, ["accelerate", "peft", "transformers"])):
        pytest.skip("needs the hosts")
    script = f"""
import {first}, peft.utils.other as other, sys
assert other.fsdp_auto_wrap_policy.__module__.startswith("fsdpfix")
from fsdpfix.hosts import patching, settings
report = patching._report(["accelerate", "peft"])
assert not (report.failed or report.pending or report.overridden), report
patching.patch(resident="1GiB")
assert settings.resident() == "1GiB"
patching.unpatch()
import torch.distributed.fsdp, transformers.trainer
assert other.fsdp_auto_wrap_policy.__module__.startswith("peft")
"""
    done = booted(script, SOURCE)
    assert done.returncode == 0 and "fsdpfix" not in done.stderr, done.stderr


@pytest.mark.extra
def test_grandchildren_are_patched_under_a_nested_run(tmp_path):
    spawn = """
import multiprocessing, subprocess, sys
def check():
    import audiocraft.optim.fsdp as host
    assert host.purge_fsdp.__module__.startswith("fsdpfix")
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=check)
    child.start(), child.join()
    assert "torch" not in sys.modules
    sys.exit(child.exitcode)
"""
    files = {"audiocraft/__init__.py": "", "audiocraft/optim/fsdp.py": HOST, "spawn.py": spawn}
    write(tmp_path, files)
    inner = [sys.executable, "-m", "fsdpfix", "run", "--", sys.executable, tmp_path / "spawn.py"]
    assert start("--", *inner, PYTHONPATH=SOURCE) == 0
