"""Writes to any fsspec folder, so that a reader never sees half a file and no run overwrites another's."""

from __future__ import annotations

import itertools
import os
import posixpath
import sys
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

if sys.platform != "win32":
    import fcntl


class Folder:
    """A folder, which is made if it is missing. Its methods take the names of files in it."""

    def __init__(self, url: str) -> None:
        self._files, self._path = url_to_fs(url)
        self._files.makedirs(self._path, exist_ok=True)

    def names(self) -> set[str]:
        self._files.invalidate_cache(self._path)
        try:
            return {posixpath.basename(path) for path in self._files.ls(self._path, detail=False)}
        except FileNotFoundError:  # an object store has no empty folders
            return set()

    def read_start(self, name: str, size: int) -> bytes:
        return bytes(self._files.cat_file(f"{self._path}/{name}", start=0, end=size))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make other runs wait, where the file system can lock a folder. Elsewhere two may pick one name at once."""
        with ExitStack() as stack:
            if sys.platform != "win32" and isinstance(self._files, LocalFileSystem):
                with suppress(OSError):
                    stack.callback(os.close, descriptor := os.open(self._path, os.O_RDONLY))
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked worker may share the descriptor
            yield

    def write_text(self, name: str, text: str) -> None:
        with self._draft(name, lambda file: file.write(text.encode(errors="backslashreplace"))) as draft:
            self.rename(draft, name)

    def write_new(self, name: str, write: Callable[[IO[bytes]], object]) -> str:
        """Returns the name that the file got, which has a number if this one was taken."""
        with self._draft(name, write) as draft, self.locked():
            self.rename(draft, name := free_name(name, self.names()))
        return name

    def rename(self, name: str, new_name: str) -> None:
        files = self._files
        source = f"{self._path}/{name}"
        target = f"{self._path}/{new_name}"
        if isinstance(files, LocalFileSystem):  # on Windows its `mv` copies over a file that exists
            os.replace(source, target)
        elif type(files).mv is AbstractFileSystem.mv:  # which takes a `[` in a path for a pattern
            files.cp_file(source, target)
            files.rm_file(source)
        else:
            if files.exists(target):  # SFTP and SMB refuse to rename over a file
                files.rm_file(target)
            files.mv(source, target)

    @contextmanager
    def _draft(self, name: str, write: Callable[[IO[bytes]], object]) -> Iterator[str]:
        draft = f".{name}.{uuid.uuid4().hex}"
        try:
            with self._files.open(f"{self._path}/{draft}", "wb") as file:
                write(file)
            yield draft
        except BaseException:
            with suppress(OSError):
                self._files.rm_file(f"{self._path}/{draft}")
            raise


def free_name(name: str, taken: Collection[str]) -> str:
    return names_aside([name], taken.__contains__).get(name, name)


def names_aside(names: Sequence[str], exists: Callable[[str], bool]) -> dict[str, str]:
    """Choose new names such as `report.1.json` for the files that exist, all with the first number that is free."""
    present = list(filter(exists, names))
    choices = ({name: name.replace(".", f".{number}.") for name in names} for number in itertools.count(1))
    free = next(choice for choice in choices if not present or not any(map(exists, choice.values())))
    return {name: free[name] for name in present}
