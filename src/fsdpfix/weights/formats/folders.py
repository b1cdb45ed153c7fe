"""Writing into a folder so that a failure at any point leaves the previous save intact.

Everything is first written to a hidden staging folder inside the target, flushed, and then renamed
into place. Nothing is deleted but that folder and the files of the previous save.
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


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise FsdpFixError(
            f"The folder {folder} does not exist. Every rank must be able to read it."
        )


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Name `file` in any error that is raised inside."""
    try:
        yield
    except Exception as error:
        fault = "cut off or damaged" if file.exists() else "missing"
        raise FsdpFixError(f"{file} is {fault} ({error}). Restore it.") from error


def staging_path(folder: Path, kind: str) -> Path:
    return folder / f".fsdpfix-partial-{kind}"


def make_empty(staging: Path) -> None:
    """Create a staging folder, without what a killed save left there."""
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)


@contextmanager
def temporary_staging(folder: Path, kind: str, clean_up: bool) -> Iterator[Path]:
    """The path of a staging folder, which the rank that passes `clean_up` removes afterwards."""
    try:
        yield staging_path(folder, kind)
    finally:
        if clean_up:
            shutil.rmtree(staging_path(folder, kind), ignore_errors=True)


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
