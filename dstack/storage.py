"""Model files: a zip archive of `manifest.json` and `model.pkl`, as docs/model-files.md describes.

The manifest says what the model is without running any of it. Every later release must open what
this one writes: add keys to the manifest freely, but raise `FORMAT_VERSION` only for a change
that an older release would misread.
"""

from __future__ import annotations

import copyreg
import importlib
import inspect
import json
import os
import pickle
import platform
import re
import shutil
import sys
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import cloudpickle

import dstack
from dstack import legacy
from dstack.data.libraries import remedy

__all__ = ["load", "save"]

FORMAT_VERSION = 1
Manifest = dict[str, Any]

_MANIFEST, _MODEL = "manifest.json", "model.pkl"
_MAX_MANIFEST_BYTES = 256 << 20
_REQUIRED = {"libraries": dict, "python": str, "holds_code": bool, "model": str}
_KNOWN_AS = {"sklearn": "scikit-learn"}
_IN_USE = "Cannot write {}: another program has it open. Close it there, or choose another name."


def save(model: Any, path: str | os.PathLike[str], keep_rows: bool | None = None) -> None:
    """Write a fitted model to a file.

    An existing file is replaced only when the new one is complete. Classes and functions
    that cannot be imported, such as those of a script or a notebook, are stored with the
    model.

    Parameters
    ----------
    model : estimator
        A fitted stack, or any other fitted scikit-learn estimator.
    path : str or path-like
        The file to write. By convention, its name ends in `.dstack`.
    keep_rows : bool, default=None
        Whether a stack's file also holds each training row's target, weight, index label
        and out-of-fold predictions, which `predictions()` and `oof_` need. None means
        False, unless the stack was loaded from a file that held them. The default
        leaderboard, `cv_score_`, the contributions, the threshold and the intervals are
        always kept. A base model such as k-NN may hold training rows of its own.

    Returns
    -------
    None
        The model is not changed.

    Raises
    ------
    OSError
        If the folder does not exist, or the file cannot be written.

    See Also
    --------
    load : Reads the file.
    StackingClassifier.slim : Makes a smaller model to save.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> import dstack
    >>> X, y = load_iris(return_X_y=True)
    >>> stack = dstack.StackingClassifier([("bayes", GaussianNB())], n_jobs=1).fit(X, y)
    >>> dstack.save(stack, "iris.dstack", keep_rows=True)
    >>> dstack.load("iris.dstack").oof_.shape
    (150, 3)
    """
    from sklearn.utils.validation import check_is_fitted

    check_is_fitted(model)
    write(model, Path(path), describe(model), keep_rows=keep_rows)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model from a file that `save` or `dstack fit` wrote.

    Loading runs code from the file, as unpickling always does. Load only files that you
    trust.

    Parameters
    ----------
    path : str or path-like
        The model file. It may come from an earlier release of dstack.

    Returns
    -------
    estimator
        The fitted model.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model file, or needs libraries or a version of
        Python that you do not have.

    Warns
    -----
    UserWarning
        If the model's libraries have other versions than when it was saved.

    See Also
    --------
    save : Writes the file.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> import dstack
    >>> dstack.save(LinearRegression().fit([[0], [1]], [2, 4]), "line.dstack")
    >>> dstack.load("line.dstack").predict([[5]]).round()
    array([12.])
    """
    from sklearn.exceptions import InconsistentVersionWarning

    with _archive(path) as archive:
        manifest = _manifest(archive, path)
        _check_python(manifest, path)
        # Reading it whole verifies the checksum before any of it runs.
        pickled = _read(archive, _MODEL)
    if changes := "; ".join(_changed_libraries(manifest)):
        warnings.warn(
            f"{path} was saved with other library versions, so it may predict differently: "
            f"{changes}. Install those versions, or fit the model again.",
            stacklevel=2,
        )
    try:
        with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
            model = pickle.loads(pickled)
    except Exception as error:
        raise ValueError(
            f"The model in {path} cannot be rebuilt here: {error!r}. It needs the libraries and "
            f"modules that it was saved with{f' ({changes})' if changes else ''}."
        ) from error
    legacy.upgrade_file(model, manifest)
    return model


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Return a file's manifest. This runs no code from the file."""
    with _archive(path) as archive:
        return _manifest(archive, path)


def describe(model: Any) -> Manifest:
    """Return the part of a manifest that a fitted model can tell by itself."""
    from dstack.stacking.parameters import is_stack

    names = getattr(model, "feature_names_in_", None)
    classes = getattr(model, "classes_", None)
    return {
        "model": type(model).__name__,
        "columns": None if names is None else [{"name": str(n), "type": None} for n in names],
        "classes": [str(label) for label in model.classes_] if hasattr(classes, "dtype") else None,
        **(_describe_stack(model) if is_stack(model) else {"leaderboard": None, "weights": None}),
        **(schema.to_manifest() if (schema := getattr(model, "schema_", None)) else {}),
    }


def _describe_stack(stack: Any) -> Manifest:
    board, scores, metric = None, None, stack.fitted_.metric()
    # A stack that has no folds, or has a model that its scorer cannot score, is still worth saving.
    with suppress(Exception):
        table = stack.fitted_.leaderboard().rename_axis("model").reset_index()
        board = json.loads(table.to_json(orient="records", double_precision=15))
    with suppress(Exception):
        found = stack.cv_scores().rename({"single model": "single_model"})
        scores = json.loads(found.to_json(double_precision=15))
        scores |= {key: found.attrs[key] for key in ("model", "rows", "scoring")}
    factors = getattr(stack, "class_factors_", None)
    return {
        "leaderboard": board,
        "cv_scores": scores,
        "metric": stack.scoring if isinstance(stack.scoring, str) else None,
        "scoring": metric.name,
        "positive": None if metric.positive is None else str(metric.positive),
        "threshold": getattr(stack, "threshold_", None),
        "class_factors": None if factors is None else [float(factor) for factor in factors],
        "weights": getattr(stack, "weights_", None),
        "contributions": getattr(stack, "contributions_", None),
        "notes": list(getattr(stack, "notes_", ())),
    }


def write(model: Any, path: Path, description: Manifest, keep_rows: bool | None = None) -> None:
    """Write a model file whose manifest holds `description`. `keep_rows` is as for `save`."""
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        with archive.open(_MODEL, "w", force_zip64=True) as member:
            pickler = _Pickler(member, keep_rows)
            pickler.dump(model)
        versions = {name: _version(sys.modules.get(name)) for name in sorted(pickler.packages)}
        manifest = {
            "format": FORMAT_VERSION,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "python": platform.python_version(),
            "libraries": {_KNOWN_AS.get(name, name): v for name, v in versions.items() if v},
            "holds_code": pickler.holds_code,
            "holds_rows": pickler.holds_rows,
            **description,
        }
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` when the block ends without an error."""
    check_writable(path)
    path = path.resolve()
    draft = path.with_name(f".dstack-{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            draft.replace(path)
        except PermissionError as error:
            raise PermissionError(_IN_USE.format(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raise OSError unless `replacing(path)` can work."""
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {folder}. Create it.")
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: it is a folder or a device. Give a file's name.")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"Cannot write {path}: it is read-only. Choose another place.")
    if path.exists():
        try:  # Windows cannot replace a file that another program, such as Excel, has open.
            path.open("r+b").close()
        except PermissionError as error:
            raise PermissionError(_IN_USE.format(path)) from error


class _Pickler(cloudpickle.Pickler):
    """Notes the packages that a model is made of, and whether any code is stored by value.

    It also leaves out, or keeps, the rows of every stack, however deep inside the model that is.
    """

    def __init__(self, file: IO[bytes], keep_rows: bool | None) -> None:
        from dstack.stacking.fitted.held_out import HeldOut
        from dstack.stacking.fitted.stack import FittedStack

        super().__init__(file, protocol=5)
        self.packages = {"dstack"}
        self.holds_code = self.holds_rows = False
        self._keep_rows, self._stack, self._rows = keep_rows, FittedStack, HeldOut

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, self._stack) and obj.held_out is not None:
            keep = obj.held_out.from_file if self._keep_rows is None else self._keep_rows
            kept = obj.with_findings() if keep else obj.without_rows()
            return copyreg.__newobj__, (type(obj),), vars(kept)  # type: ignore[attr-defined]
        if isinstance(obj, self._rows):
            self.holds_rows = True
            state = obj.__getstate__() | {"labels": obj.labels, "from_file": True}
            return copyreg.__newobj__, (type(obj),), state  # type: ignore[attr-defined]
        reduced = super().reducer_override(obj)
        if not isinstance(obj, type | FunctionType):
            return reduced
        if reduced is NotImplemented:
            package = str(obj.__module__).partition(".")[0]
            self.packages |= {package} - sys.stdlib_module_names
        elif isinstance(obj, FunctionType):
            self.holds_code = True
        elif len(reduced) > 2:
            # By this id cloudpickle would find the live class on loading, and overwrite its
            # methods with the stored ones. Without it, the model gets a class of its own.
            make, arguments, *state = reduced
            named = inspect.signature(make).bind(*arguments)
            named.arguments["class_tracker_id"] = None
            return make, named.args, *state
        return reduced


@contextmanager
def _archive(path: str | os.PathLike[str]) -> Iterator[zipfile.ZipFile]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except (
            zipfile.BadZipFile, EOFError, OSError, KeyError, RuntimeError,
            json.JSONDecodeError, UnicodeDecodeError,
        ) as error:  # fmt: skip
            raise ValueError(
                f"{path} is damaged, or is not a dstack model file ({error}). "
                "Copy it again, or fit the model again."
            ) from error


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    try:
        return archive.read(name)
    except MemoryError:
        raise
    except Exception as error:  # Damage can name any decompressor, and each has its own errors.
        raise zipfile.BadZipFile(str(error)) from error


def _manifest(archive: zipfile.ZipFile, path: str | os.PathLike[str]) -> Manifest:
    if archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_BYTES:
        raise zipfile.BadZipFile(f"its manifest is over {_MAX_MANIFEST_BYTES >> 20} MB")
    manifest = json.loads(_read(archive, _MANIFEST))
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise zipfile.BadZipFile("its manifest has no format version")
    if manifest["format"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} is in format {manifest['format']}, and dstack {dstack.__version__} reads "
            f"formats up to {FORMAT_VERSION}. Upgrade dstack."
        )
    for key, kind in _REQUIRED.items():
        if not isinstance(manifest.get(key), kind):
            raise zipfile.BadZipFile(f"its manifest has no {key!r}")
    return manifest


def _check_python(manifest: Manifest, path: str | os.PathLike[str]) -> None:
    # Another version's bytecode does not raise an error: it crashes, or computes something else.
    then, now = manifest["python"], platform.python_version()
    if manifest["holds_code"] and then.split(".")[:2] != now.split(".")[:2]:
        raise ValueError(
            f"{path} holds classes or functions compiled by Python {then}, and this is Python "
            f"{now}. Load it with that Python, or move them to a module and save it again."
        )


def _changed_libraries(manifest: Manifest) -> Iterator[str]:
    modules = {library: module for module, library in _KNOWN_AS.items()}
    for library, then in manifest["libraries"].items():
        try:
            now = _version(importlib.import_module(modules.get(library, library)))
        except ImportError:
            now = "not installed"
        except Exception as error:
            raise ValueError(f"The model needs {library}. {remedy({library: error})}") from error
        # dstack itself promises that the files of its earlier releases predict as they did.
        promised = library == "dstack" and _numbers(then) <= _numbers(now)
        if now != then and not promised:
            yield f"{library} was {then} and is {now}"


def _numbers(version: str | None) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(version))]


def _version(module: Any) -> str | None:
    version = getattr(module, "__version__", None)
    return None if version is None else str(version)
