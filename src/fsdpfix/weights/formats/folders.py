"""Finding, making and flushing folders, on local and network disks.

An NFS client remembers for 30 s or more that a path was absent. So a rank that does not write never
looks at a save's folder, and the others ask the server: `mkdir` and a listing do, `stat` does not.
"""

import os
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
    return Path(path).expanduser()


def make(folder: Path) -> None:
    """`mkdir -p`. It tries every ancestor, so that an NFS client forgets that one was absent."""
    for each in reversed(folder.parents):
        with suppress(OSError):
            each.mkdir()
    folder.mkdir(parents=True, exist_ok=True)


def require_no_file(folder: Path) -> None:
    if folder.is_file():
        raise FsdpFixError(f"{folder} is a file. Pass a folder.")


def exists(folder: Path) -> bool:
    """Whether `folder` exists, after a listing has refreshed what an NFS client remembers."""
    require_no_file(folder)
    with suppress(OSError):
        os.listdir(folder if folder.is_dir() else folder.parent)
    return folder.is_dir()


def require_folder(folder: Path) -> None:
    if not exists(folder):
        raise FsdpFixError(
            f"The folder {folder} does not exist. Every rank must be able to read it."
        )


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn any error that is raised inside into one that says `file` is missing or damaged."""
    try:
        yield
    except FsdpFixError:
        raise
    except Exception as error:
        fault = "cut off or damaged" if file.exists() else "missing"
        raise FsdpFixError(f"{file} is {fault} ({error}). Restore it.") from error


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
    with suppress(*([] if path.is_file() else [OSError])):  # not every file system flushes folders
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
