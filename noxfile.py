"""The version matrix: the tests marked `stack`, from the oldest supported stack to the newest.

    nox                       build what is missing, then test every stack
    nox -s torch-2.0 -- -x    one stack, with arguments for pytest
    nox --install-only        only build

Most torch builds come from conda-forge and need micromamba; the rest need uv. A stack that
cannot be built is reported as skipped, or as failed if FSDPFIX_STACKS_REQUIRED is set.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import nox
from nox.command import CommandFailed

HOME = Path(os.environ.get("FSDPFIX_STACKS_HOME", ".nox/stacks")).resolve()


@dataclass(frozen=True)
class Stack:
    installer: str  # of torch
    torch: str
    packages: str
    python: str = "3.11"


OF_2023 = "transformers==4.35.0 peft==0.6.2 accelerate==0.24.1"
OF_2024 = "transformers==4.45.2 peft==0.13.2 accelerate==1.0.1"
OF_2025 = "transformers==4.57.6 peft==0.18.1 accelerate==1.12.0 bitsandbytes"
CURRENT = "transformers==5.27.1 peft==0.22.0 accelerate==1.16.0 bitsandbytes"
# For those that uv installs, conda-forge has no CPU build for this Python.
STACKS = {
    "2.0": Stack("micromamba", "2.0.0", "transformers==4.31.0 peft==0.4.0 accelerate==0.21.0"),
    "2.1": Stack("micromamba", "2.1.2", OF_2023),
    "2.2": Stack("uv", "2.2.2", f"{OF_2023} numpy<2"),
    "2.3": Stack("uv", "2.3.1", OF_2024),
    "2.4": Stack("micromamba", "2.4.1", OF_2024, "3.10"),
    "2.5": Stack("micromamba", "2.5.1", OF_2024),
    "2.6": Stack("micromamba", "2.6.0", "transformers==4.53.0 peft==0.13.2 accelerate==1.8.1"),
    "2.7": Stack("micromamba", "2.7.1", OF_2025),
    "2.8": Stack("micromamba", "2.8.0", OF_2025),
    "2.9": Stack("micromamba", "2.9.1", OF_2025),
    "2.10": Stack("micromamba", "2.10.0", OF_2025),
    "2.11": Stack("uv", "2.11.0", CURRENT),
    "2.12": Stack("micromamba", "2.12.1", CURRENT),
    "2.13": Stack("pip", "2.13.0", CURRENT),
    "2.14": Stack("uv", "2.14.1", CURRENT),
    "2.15": Stack("uv", "2.15.0", CURRENT),
    "newest": Stack("uv", "", ""),
}
VERSIONS = (
    "from importlib.metadata import version; "
    "print(*(f'{name} {version(name)}' for name in ('torch', 'transformers', 'peft')), sep=', ')"
)


def commands(stack: Stack, folder: Path) -> list[list[str]]:
    python, packages = str(folder / "bin/python"), [*stack.packages.split(), "-e", ".[test]"]
    if stack.installer == "uv":
        packages += [f"torch=={stack.torch}"] if stack.torch else []
        return [
            ["uv", "venv", "-q", "--python", stack.python, str(folder)],
            ["uv", "pip", "install", "-q", "--python", python, *packages],
        ]
    pip = [python, "-m", "pip", "install", "-q"]
    if stack.installer == "pip":
        create = [f"python{stack.python}", "-m", "venv", str(folder)]
        return [create, [*pip, f"torch=={stack.torch}", *packages]]
    numpy = "numpy<2" if stack.torch.startswith(("2.0.", "2.1.")) else "numpy"
    create = ["micromamba", "create", "-q", "-y", "-p", str(folder), "-c", "conda-forge"]
    create += [f"python={stack.python}", "pip", f"pytorch-cpu={stack.torch}", numpy]
    return [create, [*pip, numpy, *packages]]


def build(session: nox.Session, stack: Stack, folder: Path) -> None:
    """Build the environment, unless it was last built by the same commands for the same project."""
    steps, record = commands(stack, folder), folder / "built-from.txt"
    recipe = f"{steps}\n{Path.cwd()}\n{Path('pyproject.toml').read_text().partition('[tool.')[0]}"
    if record.exists() and record.read_text() == recipe:
        return
    try:
        shutil.rmtree(folder, ignore_errors=True)
        for step in steps:
            session.run_install(*step, external=True)
    except CommandFailed as failure:
        give_up = session.error if os.environ.get("FSDPFIX_STACKS_REQUIRED") else session.skip
        give_up(f"this stack could not be built ({failure.reason})")
    record.write_text(recipe)


def add_session(name: str, stack: Stack) -> None:
    def test(session: nox.Session) -> None:
        folder = HOME / f"torch-{name}"
        build(session, stack, folder)
        python = str(folder / "bin/python")
        session.run(python, "-c", VERSIONS, external=True, log=False)
        session.run(python, "-m", "pytest", "-q", "-m", "stack", *session.posargs, external=True)

    test.__doc__ = f"torch {stack.torch or 'and the rest at their newest'} {stack.packages}"
    nox.session(test, name=f"torch-{name}", venv_backend="none")


for _name, _stack in STACKS.items():
    add_session(_name, _stack)
