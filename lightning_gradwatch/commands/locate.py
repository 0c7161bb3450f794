"""Finds the report that a path on the command line stands for."""

from __future__ import annotations

import os
import posixpath

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ..core.naming import listing

_NAME, _USUAL_FOLDER = "report.json", "gradwatch"
_DEEPEST = 8
_MOST_BYTES = 128 << 20


class NotOneReport(Exception):
    """The text completes a sentence that begins with the path."""


def load(run: str) -> tuple[str, bytes]:
    """The file's path, as the user would write it, and its content."""
    files, root = url_to_fs(run) if "://" in run else (LocalFileSystem(), os.path.expanduser(run))
    if not run or not files.exists(root):
        raise NotOneReport("does not exist")
    if not files.isdir(root):
        beside = run.removesuffix(".html") + ".json"
        if run.endswith(".html") and files.exists(root.removesuffix(".html") + ".json"):
            return load(beside)
        with files.open(root, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise NotOneReport(f"is not a GradWatch report: it is larger than {_MOST_BYTES >> 20} MB")
        return run, content
    paths = [os.path.join(run, below) for below in _reports_below(files, root)]
    if not paths:
        raise NotOneReport(f"has no {_NAME} in or below it")
    if len(paths) > 1:
        raise NotOneReport(f"holds {len(paths)} runs; name one of {listing(paths)}")
    return load(paths[0])


def _reports_below(files: AbstractFileSystem, root: str) -> list[str]:
    """Relative to `root`. Other tools write a `report.json` too, so those in GradWatch's own folder come first."""
    for near in (f"{_USUAL_FOLDER}/{_NAME}", _NAME):
        if files.isfile(f"{root}/{near}"):
            return [near]
    paths = (path for path in files.find(root, maxdepth=_DEEPEST) if posixpath.basename(path) == _NAME)
    found = [path for path in (posixpath.relpath(path, root) for path in paths) if "/." not in f"/{path}"]
    return sorted([path for path in found if path.endswith(f"{_USUAL_FOLDER}/{_NAME}")] or found)
