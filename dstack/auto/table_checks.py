"""Data checks on a training table: totals, constants, misread numbers, leaks, bad targets."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.multiclass import check_classification_targets

from dstack.data.cells import as_text, distinct_cells, is_text, key, label, matches
from dstack.data.columns import MISSING_CODE, Column, category_of
from dstack.data.messages import (
    DataError,
    DataNote,
    DataWarning,
    Finding,
    count,
    place,
    quoted,
    report,
    some,
    warn,
)
from dstack.data.notation import Notation
from dstack.data.partitions import header, is_lazy

MAX_CLASSES = 100
MIN_CLASS_ROWS = 3

_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datum|day|when|since|at|on)($|[\W_]))|[a-z]Date")
_TOTAL = r"((grand|sub)[- ]?)?(total[se]?|totaal|sum|summe|gesamt|gesamtergebnis):?"
_SUMMARY = rf"{_TOTAL}|.+ total|zwischensumme|(average|avg|mean):?"
_CODE = re.compile(r"[^\W\d]+[-_]?\d+|([^\W\d]+ )*[^\W\d]{4,} \d+")  # as s12 and "shop 12" are
_PLAINLY = "If it holds numbers or dates, write them like 1234.5 or 2024-01-31."
_SAMPLE = 3_000
_GIVEN_AWAY = 0.97


def total_labels(cells: pd.DataFrame) -> dict[str, str]:
    """Return the columns in which the last row alone is labelled as a total, with that label."""
    return {
        name: str(cell)
        for name, cell in cells.iloc[-1].items()
        if re.fullmatch(_TOTAL, key(str(cell))) and (cells[name] == cell).sum() == 1
    }


def ends_in_sum(numbers: pd.Series, earlier: float = 0) -> bool:
    """Whether the last number is the sum of the others, and of those that came `earlier`."""
    others = numbers.iloc[:-1]
    rest = earlier + others.sum()
    is_sum = np.isclose(rest, numbers.iloc[-1], atol=0) and abs(rest) > others.abs().max()
    # Among a few different values, such as counts, one can be the sum of the others by chance.
    return bool(is_sum and numbers.nunique() > 10)


def warn_of_summaries(cells: pd.DataFrame, columns: Sequence[Column]) -> None:
    """Warn of rows labelled as totals or averages, if there is one, or they have fewer values."""
    measured = {column.name for column in columns if column.type in ("number", "date")}
    for name, column in cells.items():
        if name in measured or not is_text(column):
            continue
        text, codes = distinct_cells(column)
        labelled = matches(text, rf"(?i)\s*({_SUMMARY})\s*").to_numpy()[codes]
        if not 0 < labelled.sum() <= len(cells) / 3:
            continue
        missing: Any = sum(each.isna().astype(int) + each.isin([""]) for _, each in cells.items())
        if labelled.sum() == 1 or missing[labelled].min() > missing.median():
            warn(f"{place(column[labelled])}. Delete such rows if they are summaries.")
            return


def note_respellings(cells: pd.Series, notation: Notation, counts: pd.Series | None = None) -> None:
    """Name the labels of a target that count as missing, and those that count as one.

    If the cells are a sample, `counts` has each value's rows in the table.
    """
    report(respellings(category_of(cells, notation, counts), cells, notation, counts))


def respellings(
    column: Column, cells: pd.Series, notation: Notation, counts: pd.Series | None = None
) -> Iterator[Finding]:
    """Yield notes on the labels that count as missing, and on those that count as one."""
    counts = as_text(cells).value_counts() if counts is None else counts
    texts = as_text(pd.Series(counts.index))
    spellings: dict[int, Counter[str]] = defaultdict(Counter)
    for code, text, n in zip(column.codes_of(texts, notation), texts, counts, strict=True):
        if key(text) and not notation.is_added_mark(text) and code >= MISSING_CODE:
            spellings[code][label(text)] += int(n)
    name = quoted(column.name)
    if marks := spellings.pop(MISSING_CODE, None):
        message = DataNote(
            f"Column {name} has {some(marks)} in {count(marks.total(), 'row')}; treated as "
            "missing.",
            f"To keep it as a label, pass types={{{name}: 'category'}}.",
            f"To keep it as a label, pass --not-missing {quoted(next(iter(marks)))}.",
        )
        yield Finding("marks", column.name, message)
    if merged := [found for found in spellings.values() if len(found) > 1]:
        more = f", and likewise for {count(len(merged) - 1, 'more label')}" * (len(merged) > 1)
        message = DataNote(
            f"In column {name}, {some(merged[0])} are read as one label{more}.",
            f"To keep letter cases apart, pass types={{{name}: 'category'}}.",
            f"To keep letter cases apart in a feature, pass --category {name}.",
        )
        yield Finding("merged", column.name, message)


def misread(column: Column, cells: pd.Series, notation: Notation) -> Iterator[Finding]:
    """Yield a warning if labels may be numbers, or dates in a spelling that is not known."""
    name, sample = quoted(column.name), as_text(cells.iloc[:: max(1, len(cells) // _SAMPLE)])
    if sample.nunique() <= 10:
        return
    numbers, others = notation.numbers(sample)
    labels = {text for text in others.unique() if not _CODE.fullmatch(text)}
    patterns = {re.sub(r"\d+", "0", text) for text in labels}
    mixed = numbers.count() > len(others) / 9 and numbers.nunique() > 10
    if len(others) and (mixed or len(labels) > max(10, 2 * len(patterns))):
        # A model keeps its notes and its labels, but none of its texts.
        said = f"{place(others)}, and is read as labels"
        said = said if column.type == "category" else f"Column {name} is read as text"
        message = DataWarning(
            f"{said}. {_PLAINLY} If not,",
            f"types={{{name}: {column.type!r}}} ends this warning.",
            f"{_type_option(column)} ends this warning.",
        )
        yield Finding("misread", str(cells.name), message)


def is_constant(column: Column, values: pd.Series) -> bool:
    """Whether a converted column is empty, or the same in every row."""
    same = all(part.nunique(dropna=False) == 1 for part in (values.iloc[:50], values))
    return same and len(column.categories) < 2


def constant(column: Column) -> Finding:
    """Say that a column was left out as a constant."""
    text = f"Left out {quoted(column.name)}, which is empty or the same in every row."
    return Finding("constant", column.name, DataNote(text))


def identifier(column: Column) -> Finding:
    """Say that a column was left out as an identifier. No value is quoted: notes are saved."""
    name, plainly = quoted(column.name), f" {_PLAINLY}" * (column.type != "number")
    message = DataNote(
        f"Left out {name}, which looks like an id: each row has its own.{plainly}",
        f"types={{{name}: {column.type!r}}} keeps it.",
        f"{_type_option(column)} keeps it.",
    )
    return Finding("identifier", column.name, message)


def _type_option(column: Column) -> str:
    return f"--type {quoted(f'{column.name}={column.type}')}"


def leaks(
    X: pd.DataFrame, y: Any, columns: Sequence[Column], *, classify: bool
) -> Iterator[Finding]:
    """Yield warnings of day numbers and, given y, of any column that predicts it by itself."""
    rows = np.random.default_rng(0).choice(len(X), min(len(X), _SAMPLE), replace=False)
    truth = None
    if y is not None and len(rows) >= 10:
        some_y = pd.Series(np.asarray(y)[rows])
        # Ranks keep a few huge values from deciding the matter.
        truth = (pd.get_dummies(some_y) if classify else some_y.rank().to_frame()).to_numpy(float)
    for column in columns:
        name, values = quoted(column.name), X[column.name]
        if column.type == "number" and not column.clock and _may_be_day_numbers(values):
            message = DataWarning(
                f"Column {name} may hold a spreadsheet's day numbers, and is read as numbers. "
                "To have it read as dates, format it as dates before saving."
            )
            yield Finding("days", column.name, message)
        if column.type == "date":  # A date explains any target that drifts, and that is no leak.
            values = values.isna()
        if truth is not None and (share := _explained(values.iloc[rows], truth)) >= _GIVEN_AWAY:
            message = DataWarning(
                f"Column {name} may give the target away: alone it explains {share:.0%} of it. If "
                "it is not known at the time of predicting,",
                "leave it out.",
                f"leave it out with --drop {name}.",
            )
            yield Finding("leak", column.name, message)


def _may_be_day_numbers(values: pd.Series) -> bool:
    """Whether numbers could be days since 1900: by the column's name, or as whole recent days."""
    low, high = values.min(), values.max()
    if _DATE_NAME.search(str(values.name)):
        return bool(20_000 < low < high < 60_000)
    return bool(36_526 <= low < high - 30 and high < 49_310 and not (values % 1).any())  # 2000-2034


def _explained(values: pd.Series, truth: np.ndarray) -> float:
    """Return the R² on half of the rows of a tree that was grown on the other half."""
    codes = pd.factorize(values, sort=True)[0].astype(np.float32)[:, None]
    # No tree can explain much where rows with neighbouring values differ as any two rows do.
    steps = np.diff(truth[codes.ravel().argsort(kind="stable")], axis=0)
    if (steps**2).sum() > 1.2 * ((truth - truth.mean(axis=0)) ** 2).sum():
        return 0.0
    half = len(codes) // 2
    tree = DecisionTreeRegressor(max_leaf_nodes=128, random_state=0).fit(codes[:half], truth[:half])
    held = truth[half:]
    spread = ((held - held.mean(axis=0)) ** 2).sum()
    missed = ((held - tree.predict(codes[half:]).reshape(held.shape)) ** 2).sum()
    return float(1 - missed / spread) if spread else 0.0


def check_target_type(y: Any, classify: bool) -> None:
    """Refuse several targets, and times as the target of a regression. No Dask row is read."""
    y = header(y) if is_lazy(y) else y
    values = np.asarray(y, dtype=object if isinstance(y, list) else None)
    if values.ndim == 2 and values.shape[1] > 1:
        raise DataError(
            f"y has {values.shape[1]} columns, and AutoStack predicts one target. Fit one "
            "AutoStack for each column, or give StackingClassifier or StackingRegressor models "
            "that predict several."
        )
    if classify or not values.ndim:
        return
    name = quoted(getattr(y, "name", None) or "y")
    kind = pd.api.types.infer_dtype(values.ravel())
    if kind.startswith("timedelta"):
        raise DataError(
            f"The target {name} holds durations. Give it as a number, such as y.dt.total_seconds()."
        )
    if kind.startswith(("date", "time")):
        raise DataError(
            f"The target {name} holds dates or times. Give it as a number, such as days."
        )


def checked_target(y: Any, rows: int, classify: bool) -> pd.Series | None:
    """Refuse a target that cannot be learnt, and return it; None if its shape is for the stack."""
    values = np.asarray(y, dtype=object if isinstance(y, list) else None)
    if values.shape not in ((rows,), (rows, 1)):
        return None
    name = str(getattr(y, "name", None) or "y")
    target = pd.Series(values.ravel(), name=name).infer_objects()
    if (missing := target.isna() | target.isin([np.inf, -np.inf])).any():
        raise DataError(
            f"{place(target[missing])}. A target must be finite, and y contains NaN or infinity in "
            f"{count(missing.sum(), 'row')}. Leave such rows out."
        )
    if classify:
        if target.dtype.kind == "f":
            check_classification_targets(target)
        sizes = target.value_counts().to_dict()
        check_classes(name, sizes)
        if message := rare_classes(sizes, target):
            warn(*message)
        return target
    numbers = pd.to_numeric(target, errors="coerce")
    if numbers.isna().any():
        raise DataError(
            f"{place(target[numbers.isna()])}, and a target for regression must be a number. "
            "If the values are classes, use AutoStackClassifier."
        )
    if numbers.nunique() == 1:
        warn(f"{place(target)} and in every other: there is nothing to predict.")
    return numbers


def check_classes(name: str, sizes: Mapping[Any, int]) -> None:
    """Refuse a target with too many classes, or with one."""
    if len(sizes) > MAX_CLASSES:
        raise DataError(
            f"The target {quoted(name)} has {len(sizes):,} different values, such as "
            f"{some(sizes, 3)}, and the limit is {MAX_CLASSES} classes. Merge some classes. For "
            "regression,",
            "use AutoStackRegressor.",
            "pass --task regression.",
        )
    if len(sizes) == 1:
        raise DataError(
            f"The target {quoted(name)} has a single class, {some(sizes)}. Nothing can be learnt "
            "from one class: add rows of another."
        )


def rare_classes(sizes: Mapping[Any, int], cells: pd.Series) -> tuple[str, str, str] | None:
    """Return the message for classes with too few rows, if any. `cells` are some of the labels."""
    if not (rare := [each for each, n in sizes.items() if n < MIN_CLASS_ROWS]):
        return None
    example = cells[cells == rare[0]]
    return (
        f"{place(example) if len(example) else quoted(rare[0])}: a class of only "
        f"{count(sizes[rare[0]], 'row')}, and each needs {MIN_CLASS_ROWS}. Correct, merge or "
        f"delete {some(rare)}. For regression,",
        "use AutoStackRegressor.",
        "pass --task regression.",
    )
