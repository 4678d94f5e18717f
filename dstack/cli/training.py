"""From a table to the rows that a stack learns from."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dstack.auto import table_checks as checks
from dstack.auto.table import TypedTable, type_columns
from dstack.cli.console import Mistake, note
from dstack.cli.tables import table as tables
from dstack.cli.tables.table import Table
from dstack.cli.target import Target, choose_target, has_target
from dstack.data.messages import count, place, quoted, warn
from dstack.data.notation import Notation
from dstack.plan.folds import DEFAULT_FOLDS

MAX_COLUMNS = 5_000
MIN_ROWS_PER_FOLD = 4
_CELL_BYTES = 8  # what Arrow keeps for a cell beside its text


class Request(NamedTuple):
    """What `dstack fit` was asked to do."""

    table: str
    target: str
    out: Path
    group: str | None = None
    time: str | None = None
    no_time: bool = False
    weight: str | None = None
    drop: tuple[str, ...] = ()
    category: tuple[str, ...] = ()
    types: tuple[tuple[str, str], ...] = ()
    task: str = "auto"
    models: tuple[str, ...] | None = None
    metric: str | None = None
    budget: float | None = None
    refit: bool | None = None
    slim: bool = False
    keep_rows: bool = False
    folds: int | None = None
    evaluate: bool = False
    time_limit: float | None = None
    cache: Path | None = None
    scheduler: str | None = None
    jobs: int = -1
    seed: int = 0
    report: Path | None = None

    @property
    def columns(self) -> list[str]:
        """The columns that the options name."""
        named = [self.target, self.group, self.time, self.weight, *self.drop, *self.category]
        return [name for name in named if name is not None] + [name for name, _ in self.types]

    @property
    def n_folds(self) -> int:
        """The number of folds that the table must allow."""
        return self.folds or DEFAULT_FOLDS


class Roles(NamedTuple):
    """What each column is for, in the table's own spelling."""

    target: str
    group: str | None
    time: str | None
    weight: str | None
    features: list[str]
    types: dict[str, str]

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self[:4], *self.features])))

    def numeric(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return the columns that may hold numbers."""
        labels = [name for name, kind in self.types.items() if kind != "number"]
        return cells.drop(columns=[*labels, self.group], errors="ignore")


@dataclass
class TrainingTable:
    """What a stack is fitted on: pandas objects, or Dask's for a large table."""

    table: TypedTable
    y: Any
    metadata: dict[str, Any]
    sample_metadata: dict[str, np.ndarray]
    """That of the rows of `table.sample`."""
    roles: Roles
    target: Target
    unlabelled: int


def assign_roles(table: Table, request: Request) -> Roles:
    """Find the columns that the options name."""
    if len(table.names) > MAX_COLUMNS:
        raise Mistake(
            f"{table.source} has {len(table.names):,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Keep fewer, or use the Python library."
        )
    found: dict[str, str] = {}
    for role in ("target", "group", "time", "weight"):
        if (wanted := getattr(request, role)) is not None:
            [name] = table.find([wanted], f"--{role} names")
            if other := next((r for r in found if found[r] == name), None):
                raise Mistake(f"--{other} and --{role} both name {quoted(name)}. Change one.")
            found[role] = name
    # The time stays an input. A weight is unknown at prediction, and groups are new then.
    apart = {*table.find(request.drop, "--drop names"), *(found[r] for r in found if r != "time")}
    features = [name for name in table.names if name not in apart]
    if not features:
        raise Mistake(f"{table.source} has no column left to predict {request.target} from.")
    types: dict[str, str] = {}
    for given, kind in [*((name, "category") for name in request.category), *request.types]:
        [name] = table.find([given], "--category or --type names")
        if name == found["target"] and given not in request.category:
            raise Mistake(f"{quoted(name)} is the target. Set its type with --task, not --type.")
        if types.setdefault(name, kind) != kind:
            raise Mistake(f"{quoted(name)} is given two types, {types[name]} and {kind}. Keep one.")
    return Roles(
        found["target"], found.get("group"), found.get("time"), found.get("weight"),
        features, {name: kind for name, kind in types.items() if name in features},
    )  # fmt: skip


def read_training(
    table: Table, roles: Roles, request: Request, notation: Notation
) -> TrainingTable:
    """Read a whole table into memory, and check it."""
    cells = _read(table, roles.used)
    notation.settle_decimal(roles.numeric(cells))
    if checks.total_labels(cells) or _ends_in_sum(cells[roles.target], notation):
        warn(f"Left out {cells.index.name} {cells.index[-1]}, which looks like a row of totals.")
        cells = cells.iloc[:-1]
    given = cells[roles.target]
    labelled = has_target(given, notation)
    if unlabelled := int((~labelled).sum()):
        checks.note_respellings(given[~labelled], notation)
        cells = cells[labelled]
    check_size(len(cells), roles, request)
    target = choose_target(cells[roles.target], request.task, notation)
    typed, metadata = typed_rows(cells, roles, target, notation)
    check_metadata(metadata, request)
    return TrainingTable(typed, typed.sample_y, metadata, metadata, roles, target, unlabelled)


def typed_rows(
    cells: pd.DataFrame, roles: Roles, target: Target, notation: Notation, whole: Any = None
) -> tuple[TypedTable, dict[str, np.ndarray]]:
    """Return labelled rows as AutoStack takes them. They may be a sample of the `whole` table."""
    table = type_columns(
        cells, roles.features, notation, roles.types,
        y=target.convert(cells[roles.target], notation).to_numpy(),
        classify=target.classes is not None,
        time=roles.time,
        whole=whole,
    )  # fmt: skip
    if roles.time is not None and table.times(roles.time).nunique() < 2:
        raise Mistake(
            f"The folds cannot follow {quoted(roles.time)}: it has too few distinct times. "
            "Use a finer column, or leave --time out."
        )
    return table, {name: v.to_numpy() for name, v in metadata_of(cells, roles, notation).items()}


def _ends_in_sum(cells: pd.Series, notation: Notation) -> bool:
    last_is_number = notation.numbers(cells.iloc[-1:])[0].notna().all()
    return last_is_number and checks.ends_in_sum(notation.numbers(cells)[0])


def check_size(rows: int, roles: Roles, request: Request) -> None:
    """Refuse a table with too few rows for its folds."""
    if rows < (least := max(10, MIN_ROWS_PER_FOLD * request.n_folds)):
        raise Mistake(
            f"{request.table} has {count(rows, 'row')} with a value for {quoted(roles.target)}. "
            f"With {request.n_folds} --folds it needs at least {least}."
        )


def metadata_of(cells: pd.DataFrame, roles: Roles, notation: Notation) -> dict[str, pd.Series]:
    """Return the groups and the weights, under the names by which `fit` takes them."""
    metadata = {}
    if roles.group is not None:
        groups = notation.keys(cells[roles.group])
        _require(groups.notna(), cells[roles.group], "--group needs a value")
        # A hash gives a group the same number in every partition of a large table.
        metadata["groups"] = pd.util.hash_pandas_object(groups, index=False).astype("int64")
    if roles.weight is not None:
        metadata["sample_weight"] = weights_of(cells[roles.weight], notation)
    return metadata


def weights_of(cells: pd.Series, notation: Notation) -> pd.Series:
    """Return the numbers of the `--weight` column."""
    weights, _ = notation.numbers(cells)
    _require(np.isfinite(weights) & (weights >= 0), cells, "--weight needs a number, 0 or more,")
    return weights


def check_metadata(metadata: dict[str, np.ndarray], request: Request) -> None:
    if request.group and (n := len(np.unique(metadata["groups"]))) < 2 * request.n_folds:
        raise Mistake(
            f"--group {request.group} has {count(n, 'group')}, and needs two for each of the "
            f"{request.n_folds} folds. Use fewer --folds, or another column."
        )
    if request.weight and not metadata["sample_weight"].any():
        raise Mistake(f"--weight {request.weight} is 0 in every row. Use another column.")


def _require(valid: pd.Series, cells: pd.Series, rule: str) -> None:
    if not valid.all():
        raise Mistake(f"{place(cells[~valid])}, and {rule} in every row. Fix or delete the row.")


def _read(table: Table, names: list[str]) -> pd.DataFrame:
    too_large = Mistake(
        f"{table.source} is over the limit for a text table: {tables.MAX_TEXT_BYTES >> 30} GB "
        f"unpacked, or {tables.MAX_CELLS:,} cells. Convert it to Parquet, which has no limit."
    )
    if table.is_larger_than(tables.MAX_TEXT_BYTES):
        raise too_large
    batches, cells, text = [], 0, 0
    for batch in table.batches(names):
        batches.append(batch)
        cells += batch.size
        if table.sep is not None:  # A pipe's size is known only as it is read.
            text += int(batch.memory_usage(index=False).sum()) - _CELL_BYTES * batch.size
        if cells > tables.MAX_CELLS or text > tables.MAX_TEXT_BYTES:
            raise too_large
    if not batches:
        raise Mistake(f"{table.source} has a header and no rows.")
    note(f"Read {count(cells // len(names), 'row')} from {table.source}.")
    return tables.joined(batches)
