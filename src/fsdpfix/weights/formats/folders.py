"""Writing into a folder so that a failure at any point leaves the previous save whole.

Everything is first written to a hidden folder inside the target, flushed, and then renamed into
place. Nothing is deleted but that folder and the files of the previous save.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import FsdpFixError

StrPath = str | os.PathLike[str]


def as_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        raise FsdpFixError(f"path is {path!r}. Pass the name of a folder.")
    if "://" in str(path):
        raise FsdpFixError(f"path is the URL {path}. Pass a folder on a mounted file system.")
    folder = Path(path).expanduser()
    if folder.is_file():
        raise FsdpFixError(f"{folder} is a file. Pass a folder.")
    return folder


def stage_of(folder: Path, kind: str) -> Path:
    return folder / f".fsdpfix-partial-{kind}"


def begin(stage: Path) -> None:
    """Make an empty stage, dropping what a killed save left there."""
    discard(stage)
    stage.mkdir(parents=True)


def discard(stage: Path) -> None:
    shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def discarding(stage: Path, mine: bool) -> Iterator[None]:
    """Remove the stage afterwards, if it is this rank's to remove."""
    try:
        yield
    finally:
        if mine:
            discard(stage)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    with suppress(*([OSError] if path.is_dir() else [])):  # not every file system flushes folders
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def publish(source: Path, target: Path) -> None:
    flush(source)
    os.replace(source, target)
    flush(target.parent)
