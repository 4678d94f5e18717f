"""Tell an installed library's modules from the user's own, and name the library's release."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

import xxhash

_STDLIB = os.path.dirname(os.__file__)
_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"

REVISIONS = {
    "dstack.auto.encoders": "0.3.0",
    "dstack.auto.features": "0.3.0",
    "dstack.auto.forest": "0.3.0",
    "dstack.auto.kernel": "0.3.0",
    "dstack.auto.learner": "0.3.0",
    "dstack.auto.network": "0.3.0",
    "dstack.auto.portfolio": "0.3.0",
    "dstack.wrappers.blockwise": "0.3.0",
    "dstack.wrappers.early_stopping": "0.3.0",
    "dstack.wrappers.incremental": "0.3.0",
    "dstack.wrappers.subsample": "0.3.0",
}
"""The modules of dstack whose estimators fit differently than they did, each with its revision.

A cached fit of one of dstack's own estimators is keyed by this, and not by dstack's version, so
that a release keeps the fits that it would repeat exactly. Raise an entry when its answers change.
"""
FIRST_REVISION = "0.1.0"

_thread = threading.local()


@contextmanager
def only_own(modules: Collection[str]) -> Iterator[None]:
    """In this thread, count the packages of these modules as the user's, and others as libraries.

    All libraries then have the same release, so digests can be compared between two machines that
    have installed the same code in different ways.
    """
    _thread.own = {module.partition(".")[0] for module in modules}
    try:
        yield
    finally:
        _thread.own = None


def release(module: str | None) -> str | None:
    """Return what identifies a loaded module's code, or None if only the code itself does."""
    if module is None or module == "__main__" or module not in sys.modules:
        return None
    package = module.partition(".")[0]
    if (own := getattr(_thread, "own", None)) is not None:
        return None if package in own else "library"
    if package == "dstack":
        return REVISIONS.get(module, FIRST_REVISION)
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    version = version if isinstance(version, str) else None
    file = _file(module)
    if package in sys.stdlib_module_names and _is_pythons(file):
        return _PYTHON
    installed = _installation(file, package, version) if file else None
    # The loaded version counts too: the disk may have been upgraded under a running process.
    return installed and f"{installed} {version}"


def release_on_disk(package: str) -> str | None:
    """Like `release` for a top-level package, with the same answer before and after its import."""
    if (own := getattr(_thread, "own", None)) is not None:
        return None if package in own else "library"
    if package == "dstack":
        return FIRST_REVISION
    spec = find_spec(package) if package != "__main__" else None
    file = spec.origin if spec and spec.has_location else None
    if package in sys.stdlib_module_names and _is_pythons(file):
        return _PYTHON
    return _installation(file, package, None) if file else None


def is_compiled(module: str) -> bool:
    """Return whether the loaded module is an extension, whose code cannot be read."""
    return (_file(module) or "").endswith(tuple(EXTENSION_SUFFIXES))


def _file(module: str) -> str | None:
    """Return the module's file or, for one that an extension made, its nearest parent's."""
    while module:
        if file := getattr(sys.modules.get(module), "__dict__", {}).get("__file__"):
            return str(file)
        module = module.rpartition(".")[0]
    return None


def _is_pythons(file: str | None) -> bool:
    return file is None or file.startswith(_STDLIB) or file.endswith(tuple(EXTENSION_SUFFIXES))


@cache
def _installation(file: str, package: str, version: str | None) -> str | None:
    """Name the distribution that installed the file. An editable one lists no source file."""
    path = Path(file)
    root = next((folder for folder in path.parents if _distributions(folder)), None)
    if root is None:
        return None

    def is_unlikely(name: str) -> bool:
        return not (name.lower().startswith(package.lower()) or f"-{version}." in name)

    line = f"\n{path.relative_to(root).as_posix()},"
    for name in sorted(_distributions(root), key=is_unlikely):
        if line in (record := _record(root, name)):
            return name + _local_build(root, name, record)
    # Debian and some conda packages leave the list of files out.
    if root.name in ("site-packages", "dist-packages"):
        unlisted = [name for name in _distributions(root) if not _record(root, name)]
        return " ".join(name for name in unlisted if not is_unlikely(name)) or None
    return None


@cache
def _distributions(folder: Path) -> tuple[str, ...]:
    try:
        names = os.listdir(folder)
    except OSError:
        return ()
    return tuple(sorted(name for name in names if name.endswith((".dist-info", ".egg-info"))))


@cache
def _record(root: Path, name: str) -> str:
    try:
        return "\n" + (root / name / "RECORD").read_text("utf-8")
    except OSError:
        return ""


@cache
def _local_build(root: Path, name: str, record: str) -> str:
    """Digest the files of a package built from a path or a URL: edits rarely raise its version."""
    from_url = (root / name / "direct_url.json").exists()
    return xxhash.xxh3_128_hexdigest(record.encode()) if from_url else ""
