"""Imitations of a cluster's disks, at the level of Python's `os`. Each is a `mock.patch`."""

import errno
import os
from unittest import mock


def _unsupported(*args, **kwargs):
    raise OSError(errno.ENOSYS, "Function not implemented")


def _gcsfuse():
    """It has no hard links, and renames files but not folders."""

    def files_only(move):
        return lambda source, *rest: (_unsupported if os.path.isdir(source) else move)(
            source, *rest
        )

    moves = {name: files_only(getattr(os, name)) for name in ("rename", "replace")}
    return mock.patch.multiple(os, link=_unsupported, **moves)


def _mountpoint():
    """Mountpoint for Amazon S3 has no links, and renames nothing."""
    names = "link", "symlink", "rename", "replace"
    return mock.patch.multiple(os, **dict.fromkeys(names, _unsupported))


def _nfs():
    """A client that is not the writer's. It remembers that a path was absent until it makes it."""
    absent, stat, mkdir = set(), os.stat, os.mkdir

    def cached_stat(path, *args, **kwargs):
        if any(f"{path}/".startswith(f"{known}/") for known in absent):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        try:
            return stat(path, *args, **kwargs)
        except FileNotFoundError:
            absent.add(str(path))
            raise

    def asking_mkdir(path, *args, **kwargs):
        absent.discard(str(path))
        return mkdir(path, *args, **kwargs)

    return mock.patch.multiple(os, stat=cached_stat, mkdir=asking_mkdir)


DISKS = {
    "local": lambda: mock.patch.dict({}),
    "gcsfuse": _gcsfuse,
    "mountpoint": _mountpoint,
    "nfs": _nfs,
}
